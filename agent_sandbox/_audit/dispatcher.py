"""Dispatches events to their sinks, and confirms that they were written."""

import asyncio
import logging
from concurrent import futures
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial

from agent_sandbox._audit import sink_workers, sinks
from agent_sandbox._audit.events import Event
from agent_sandbox._audit.sinks import Sink
from agent_sandbox._errors import FileError

logger = logging.getLogger("agent_sandbox")

WRITE_SECONDS = 30.0


@dataclass
class Delivery:
    """The progress of one event to its sink and to its span."""

    sink: Sink | None
    written: futures.Future[FileError | None] | None = None
    traced: futures.Future[None] | None = None


class Dispatcher:
    """Delivers one audit log's events. The next event that is written counts any that were lost."""

    def __init__(self) -> None:
        self._latest: Delivery | None = None
        self._missed = 0

    def send(self, sink: Sink | None, event: Event, is_after_action: bool) -> Delivery:
        """Queue the event. After the action nobody will confirm it, so a failure is logged."""
        delivery = Delivery(sink)
        self._latest = delivery
        if sink is not None:
            job = partial(copy_context().run, self._write, sink, event, is_after_action)
            delivery.written = sink_workers.submit(sinks.worker_key(sink), job)
        return delivery

    async def flush(self) -> None:
        if self._latest is not None:
            await _wait_for(self._latest)

    async def confirm(self, delivery: Delivery) -> None:
        """Wait for the event, and raise FileError if it was not written in time."""
        await _wait_for(delivery)
        written = delivery.written
        if delivery.sink is None or written is None:
            return
        if not written.done():
            if written.cancel():
                self._missed += 1
            remedy = "See what holds it up; an audit function must not wait for a sandbox."
            raise sinks.failure(delivery.sink, f"it took over {WRITE_SECONDS:g} s", remedy)
        error = written.result()
        if error is not None:
            raise error

    def _write(self, sink: Sink, event: Event, is_after_action: bool) -> FileError | None:
        if self._missed:
            event = event | {"missed": self._missed}
        try:
            sinks.write(sink, event)
        except FileError as error:
            self._missed += 1
            if is_after_action:
                logger.error("The event %r was lost. %s", event["event"], error.strerror)
            return error
        self._missed = 0
        return None


async def _wait_for(delivery: Delivery) -> None:
    """Cancelling this wait does not cancel the delivery."""
    parts = [part for part in (delivery.written, delivery.traced) if part and not part.done()]
    if parts:
        await asyncio.wait([asyncio.wrap_future(part) for part in parts], timeout=WRITE_SECONDS)
