"""Limits the rate of a sandbox's bytes in one direction, or of its audit events."""

import asyncio

from agent_sandbox._protocol.frames import MAX_PAYLOAD

_STEP_SECONDS = 0.02
_MIN_STEP = 16


class RateLimiter:
    """A token bucket. `rate` is in units a second, and None means no limit."""

    def __init__(self, rate: float | None, burst_seconds: float = 2 * _STEP_SECONDS) -> None:
        """The default burst is just enough to make up for sleeps that end late."""
        self._rate = rate
        self._burst_seconds = burst_seconds
        self._free_at = 0.0
        self.step = MAX_PAYLOAD
        """The most that a caller should pass at once."""
        if rate:
            self.step = min(MAX_PAYLOAD, max(_MIN_STEP, int(rate * _STEP_SECONDS)))

    async def admit(self, amount: int) -> None:
        """Wait until that much may pass. This always yields, so that other sandboxes can run."""
        delay = 0.0
        if self._rate is not None:
            now = asyncio.get_running_loop().time()
            self._free_at = max(self._free_at, now - self._burst_seconds) + amount / self._rate
            delay = self._free_at - now
        await asyncio.sleep(delay)
