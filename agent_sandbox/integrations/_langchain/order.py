"""Makes the calls of one message run in its order, though LangGraph starts them side by side."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from langgraph.errors import GraphInterrupt

# Nothing announces that a graph has left a call out, or that middleware holds it behind a lock
# which the waiting call has. So a call that stays away from the sandbox this long loses its place.
PATIENCE_SECONDS = 3.0


class Pause(NamedTuple):
    """An interrupt that ended a call, and the namespace of that call's step."""

    interrupt: GraphInterrupt
    step: str | None

    def for_step(self, step: str | None) -> GraphInterrupt:
        """What a later call raises, to run again when the graph is resumed. It asks nothing new."""
        # A step reports only one of its calls' exceptions, so each must hold the question.
        return GraphInterrupt(*self.interrupt.args) if step == self.step else GraphInterrupt()


class _Place:
    def __init__(self) -> None:
        self.ended: concurrent.futures.Future[Pause | None] = concurrent.futures.Future()
        # A running future cannot be cancelled by a waiter that gives up.
        self.ended.set_running_or_notify_cancel()
        self.arrivals = 0
        self.departures = 0
        self.is_given_up = False


class CallOrder:
    """The tool calls of one superstep, by their ids. It is safe on any thread or loop."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._places: dict[str, _Place] = {}

    def end(self, call_id: str, pause: Pause | None = None) -> None:
        place = self._place(call_id)
        with self._lock:
            if not place.ended.done():
                place.ended.set_result(pause)

    @contextmanager
    def at_sandbox(self, call_id: str) -> Iterator[None]:
        """Inside this block, later calls wait for this one without a limit."""
        place = self._place(call_id)
        with self._lock:
            place.arrivals += 1
            place.is_given_up = False
        try:
            yield
        finally:
            with self._lock:
                place.departures += 1

    def wait_for(self, call_ids: Sequence[str], *, briefly: bool) -> Pause | None:
        """Wait until these calls have ended. Returns the pause that ended one, if any did."""
        for pending in islice(self._rounds(call_ids), 1 if briefly else None):
            concurrent.futures.wait(pending, PATIENCE_SECONDS)
        return self._pause_of(call_ids)

    async def await_for(self, call_ids: Sequence[str], *, briefly: bool) -> Pause | None:
        for pending in islice(self._rounds(call_ids), 1 if briefly else None):
            await asyncio.wait(map(asyncio.wrap_future, pending), timeout=PATIENCE_SECONDS)
        return self._pause_of(call_ids)

    def _rounds(
        self, call_ids: Iterable[str]
    ) -> Iterator[list[concurrent.futures.Future[Pause | None]]]:
        """What to wait for next, until nothing is left."""
        places = list(map(self._place, call_ids))
        while places := [p for p in places if not (p.ended.done() or p.is_given_up)]:
            departures = [place.departures for place in places]
            yield [place.ended for place in places]
            with self._lock:
                for place, before in zip(places, departures, strict=True):
                    place.is_given_up = place.arrivals == before

    def _pause_of(self, call_ids: Iterable[str]) -> Pause | None:
        endings = (self._place(call_id).ended for call_id in call_ids)
        return next(filter(None, (ended.result() for ended in endings if ended.done())), None)

    def _place(self, call_id: str) -> _Place:
        return self._places.get(call_id) or self._places.setdefault(call_id, _Place())
