"""The host's clock for one call. It stands still while a tool runs, or a person decides."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from agent_sandbox._backends.outages import Outages
from agent_sandbox._client.deadlines import deadline


class Clock:
    def __init__(self) -> None:
        self._timer: asyncio.Timeout | None = None
        self._seconds_left = 0.0
        """What was left of the deadline when the clock stopped."""
        self._stops = 0
        self._stopped_at = 0.0
        self._earlier_stops_seconds = 0.0

    @property
    def stopped_seconds(self) -> float:
        present_stop = _now() - self._stopped_at if self._stops else 0.0
        return self._earlier_stops_seconds + present_stop

    @asynccontextmanager
    async def deadline(self, seconds: float, outages: Outages | None = None) -> AsyncIterator[None]:
        """Raises DeadlineMissed once the clock has run for this long."""
        self._seconds_left = seconds
        try:
            async with deadline(seconds, outages) as self._timer:
                yield
        finally:
            self._timer = None

    @contextmanager
    def stopped(self) -> Iterator[None]:
        if not self._stops:
            self._stopped_at = _now()
            # An outage may have moved the deadline, so it is read from the timer.
            when = None if self._timer is None else self._timer.when()
            if when is not None:
                self._seconds_left = when - self._stopped_at
            self._set_timer(None)
        self._stops += 1
        try:
            yield
        finally:
            if self._stops == 1:
                self._earlier_stops_seconds = self.stopped_seconds
                self._set_timer(_now() + self._seconds_left)
            self._stops -= 1

    def _set_timer(self, when: float | None) -> None:
        if self._timer is not None and not self._timer.expired():
            self._timer.reschedule(when)


def _now() -> float:
    return asyncio.get_running_loop().time()
