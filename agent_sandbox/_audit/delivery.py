"""Takes events to their sinks, and finds out whether they arrived."""

import asyncio
import logging
from concurrent import futures
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial

from agent_sandbox._audit import lanes, sinks
from agent_sandbox._audit.events import Event
from agent_sandbox._audit.sinks import Sink
from agent_sandbox._errors import FileError

logger = logging.getLogger("agent_sandbox")

WRITE_SECONDS = 30.0


@dataclass
class Delivery:
    """An event on its way."""

    sink: Sink | None
    written: futures.Future[FileError | None] | None = None
    traced: futures.Future[None] | None = None


class Courier:
    """One audit_log's. The next event that arrives says how many did not."""

    def __init__(self) -> None:
        self._latest: Delivery | None = None
        self._missed = 0

    def send(self, sink: Sink | None, event: Event, is_past: bool) -> Delivery:
        delivery = self._latest = Delivery(sink)
        if sink is not None:
            job = partial(copy_context().run, self._write, sink, event, is_past)
            delivery.written = lanes.submit(sinks.lane_of(sink), job)
        return delivery

    async def flush(self) -> None:
        if (latest := self._latest) is not None:
            await _arrival(latest)

    async def confirm(self, delivery: Delivery) -> None:
        await _arrival(delivery)
        if delivery.sink is None or (written := delivery.written) is None:
            return
        if not written.done():
            self._missed += written.cancel()
            remedy = "See what holds it up; an audit function must not wait for a sandbox."
            raise sinks.failure(delivery.sink, f"it took over {WRITE_SECONDS:g} s", remedy)
        if error := written.result():
            raise error

    def _write(self, sink: Sink, event: Event, is_past: bool) -> FileError | None:
        try:
            sinks.write(sink, event | {"missed": self._missed} if self._missed else event)
        except FileError as error:
            self._missed += 1
            if is_past:
                logger.error("The event %r was lost. %s", event["event"], error.strerror)
            return error
        self._missed = 0
        return None


async def _arrival(delivery: Delivery) -> None:
    """A caller who gives up leaves the event on its way."""
    parts = [part for part in (delivery.written, delivery.traced) if part and not part.done()]
    if parts:
        await asyncio.wait([asyncio.wrap_future(part) for part in parts], timeout=WRITE_SECONDS)
