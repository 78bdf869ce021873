"""Keeps the time for which a remote guest was out of reach from counting against it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager


class Outages:
    def __init__(self, max_seconds: float) -> None:
        """A guest may feign an outage, so no deadline moves by more than `max_seconds` in all."""
        self._max_seconds = max_seconds
        self._seconds_left: dict[asyncio.Timeout, float] = {}

    @contextmanager
    def postponing(self, timer: asyncio.Timeout) -> Iterator[None]:
        self._seconds_left[timer] = self._max_seconds
        try:
            yield
        finally:
            del self._seconds_left[timer]

    def record(self, seconds: float) -> None:
        for timer, seconds_left in self._seconds_left.items():
            when = timer.when()
            if when is not None and not timer.expired():
                delay = min(seconds, seconds_left)
                self._seconds_left[timer] -= delay
                timer.reschedule(when + delay)
