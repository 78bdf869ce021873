"""Holds something to a rate: a sandbox's bytes in one direction, or its audit events."""

import asyncio

from agent_sandbox._protocol.frames import MAX_PAYLOAD

_STEP_SECONDS = 0.02


class Pace:
    def __init__(self, rate: float | None, burst_seconds: float = 2 * _STEP_SECONDS) -> None:
        """The least burst makes up for sleeps that end late."""
        self._rate, self._burst_seconds = rate, burst_seconds
        self._free_at = 0.0
        self.step = min(MAX_PAYLOAD, max(16, int((rate or 1e12) * _STEP_SECONDS)))
        """The most to pass at once."""

    async def admit(self, amount: int) -> None:
        """Wait until that much may pass. It always lets other sandboxes have a turn."""
        delay = 0.0
        if self._rate is not None:
            now = asyncio.get_running_loop().time()
            self._free_at = max(self._free_at, now - self._burst_seconds) + amount / self._rate
            delay = self._free_at - now
        await asyncio.sleep(delay)
