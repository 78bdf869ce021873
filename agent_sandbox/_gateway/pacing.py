"""Holds all of a sandbox's connections, in one direction, to one rate."""

import asyncio

from agent_sandbox._channel.frames import MAX_PAYLOAD

_STEP_SECONDS = 0.02


class Pace:
    def __init__(self, kilobits_a_second: float | None) -> None:
        self._rate = None if kilobits_a_second is None else kilobits_a_second * 1000 / 8
        self._free_at = 0.0
        self.step = min(MAX_PAYLOAD, max(16, int((self._rate or 1e12) * _STEP_SECONDS)))
        """The most bytes to pass at once."""

    async def admit(self, size: int) -> None:
        """Wait until that many bytes may pass. It always lets other sandboxes have a turn."""
        delay = 0.0
        if self._rate is not None:
            now = asyncio.get_running_loop().time()
            # A little credit makes up for sleeps that end late.
            self._free_at = max(self._free_at, now - 2 * _STEP_SECONDS) + size / self._rate
            delay = self._free_at - now
        await asyncio.sleep(delay)
