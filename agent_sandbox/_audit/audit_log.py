"""A sandbox's audit log. It attributes each event to an agent, and writes it before the action."""

import asyncio
import atexit
import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial, reduce

from agent_sandbox._audit import sink_workers, spans
from agent_sandbox._audit.dispatcher import Delivery, Dispatcher
from agent_sandbox._audit.events import Actor, Event, new_event, request_fields
from agent_sandbox._audit.sinks import Sink
from agent_sandbox._bridge import after_fork
from agent_sandbox._errors import FileError
from agent_sandbox._gate import Allow, Ask, Decision, GateRequest

_EXIT_SECONDS = 5.0


@dataclass(frozen=True)
class _Client:
    """An agent that is using a sandbox. Tools that share a sandbox may each have their own sink."""

    audit_log: "AuditLog"
    actor: Actor
    sink: Sink | None


@dataclass(eq=False)
class Operation:
    """An action, such as a call or a transfer, with one event before it and a `result` after it."""

    client: _Client
    id: str = field(default_factory=lambda: os.urandom(8).hex())
    began: float = field(default_factory=time.perf_counter)
    slot: spans.SpanSlot = field(default_factory=spans.SpanSlot)


_client: ContextVar[_Client | None] = ContextVar("agent_sandbox.client", default=None)
_operation: ContextVar[Operation | None] = ContextVar("agent_sandbox.operation", default=None)
_logs_with_guest: dict["AuditLog", bool] = {}
after_fork(_logs_with_guest.clear)


class AuditLog:
    """Records one sandbox's events, from any event loop.

    Sinks and span processors may block, so they run on worker threads.
    """

    def __init__(self, sandbox: str | None, sink: Sink | None, actor: Actor | None = None) -> None:
        self._sandbox = sandbox
        self._sink = sink
        self._common_actor = actor
        """The part of the path that all agents who have used the sandbox have in common."""
        self._calls: list[Operation] = []
        self._callers_span: object = None
        self._dispatcher = Dispatcher()

    @property
    def is_on(self) -> bool:
        """Whether events go anywhere: to a sink, or to OpenTelemetry."""
        return self._sink is not None or spans.are_enabled()

    @property
    def has_guest(self) -> bool:
        """Whether a `start` was recorded that has no `end` yet."""
        return self in _logs_with_guest

    @property
    def current_scope(self) -> tuple[str, ...]:
        """The path of scopes and agents that this task's events are attributed to."""
        return (self._current_client() or self._background_client()).actor.scope

    async def record(self, event: str, **fields: object) -> None:
        """Write an event and wait for it. After a FileError, the action must not go ahead."""
        if self.is_on:
            await self._dispatcher.confirm(self._send(event, fields, self._current_operation()))

    def emit(self, event: str, **fields: object) -> None:
        """Queue an event about something that has already happened. A failure is only logged."""
        if self.is_on:
            self._send(event, fields, self._current_operation(), is_after_action=True)

    def emit_limit(self, limit: str, value: float) -> None:
        """Emit that a limit was reached, with the name of its setting and that setting's value."""
        self.emit("limit", limit=limit, value=value)

    async def flush(self) -> None:
        """Wait for the events that have been emitted so far."""
        await self._dispatcher.flush()

    async def record_decision(self, request: GateRequest, decision: Decision) -> None:
        """Record the gate's answer to a request."""
        if isinstance(decision, Allow):
            answer = "allow"
        elif isinstance(decision, Ask):
            answer = "ask"
        else:
            answer = "deny"
        reason = getattr(decision, "reason", None) or None
        await self.record("gate", decision=answer, reason=reason, **request_fields(request))

    @asynccontextmanager
    async def operation(self, event: str, **fields: object) -> AsyncIterator[Event]:
        """Record what is about to be done, then its result, to which the body may add fields."""
        operation = await self.begin(event, **fields)
        result: Event = {}
        if operation is None:
            yield result
            return
        token = _operation.set(operation)
        if event == "call":
            self._calls.append(operation)
        try:
            yield result
        except BaseException as error:
            result |= failure_fields(error)
            raise
        finally:
            with suppress(ValueError):
                self._calls.remove(operation)
            _operation.reset(token)
            self.finish(operation, **result)
            if result.get("status") != "cancelled":
                await self.flush()

    async def begin(self, event: str, **fields: object) -> Operation | None:
        """Record the start of an operation, and return it for `finish`. None if auditing is off."""
        if not self.is_on:
            return None
        self.note_caller()
        operation = Operation(self._current_client() or self._background_client())
        if event == "tool" and (call := self._current_operation()) is not None:
            operation.slot.parent = call.slot
            fields["call"] = call.id
        try:
            await self._dispatcher.confirm(self._send(event, fields, operation, opens_span=True))
        except BaseException as error:
            if isinstance(error, FileError):
                # The sink never got the first event, so the result only closes the span.
                operation.client = _Client(self, operation.client.actor, None)
            self.finish(operation, **failure_fields(error))
            raise
        return operation

    def finish(self, operation: Operation | None, **fields: object) -> None:
        """Emit the `result` of an operation that `begin` returned."""
        if operation is not None:
            duration = round(time.perf_counter() - operation.began, 6)
            fields = {"status": "ok", "duration": duration} | fields
            self._send("result", fields, operation, is_after_action=True)

    async def record_start(self, **fields: object) -> None:
        """Record that a guest has started. If the process exits first, its `end` is emitted."""
        _logs_with_guest[self] = True
        try:
            await self.record("start", **fields)
        except FileError:
            _logs_with_guest.pop(self, None)
            raise

    def emit_end(self, reason: str, *, lost: bool) -> None:
        """Emit that the guest has ended, at most once for each `start`."""
        if _logs_with_guest.pop(self, False):
            self.emit("end", reason=reason, lost=lost)

    @contextmanager
    def used_by(self, actor: Actor, sink: Sink | None) -> Iterator[None]:
        """Attribute this task's events to `actor`. Without a sink, the previous one is kept."""
        if sink is not None:
            self._sink = sink
        if actor != self._common_actor:
            self._common_actor = actor.common_prefix(self._common_actor or actor)
        token = _client.set(_Client(self, actor, self._sink))
        try:
            yield
        finally:
            _client.reset(token)

    def note_caller(self, *, only_if_traced: bool = False) -> None:
        """Make the caller's span the parent of later background events.

        With `only_if_traced`, a caller that has no span leaves the previous parent in place.
        """
        if not spans.are_enabled():
            return
        span = spans.current()
        if span or not only_if_traced:
            self._callers_span = span

    def _current_client(self) -> _Client | None:
        client = _client.get()
        return client if client is not None and client.audit_log is self else None

    def _current_operation(self) -> Operation | None:
        operation = _operation.get()
        if operation is not None and operation.client.audit_log is self:
            return operation
        # A background task has no caller. If only one call is running, its events belong to that.
        if len(self._calls) == 1 and self._current_client() is None:
            return self._calls[0]
        return None

    def _background_client(self) -> _Client:
        """Attribute an event without a caller to what the possible callers have in common."""
        actors = [call.client.actor for call in self._calls] or [self._common_actor or Actor()]
        return _Client(self, reduce(Actor.common_prefix, actors), self._sink)

    def _send(
        self,
        kind: str,
        fields: Event,
        operation: Operation | None,
        *,
        opens_span: bool = False,
        is_after_action: bool = False,
    ) -> Delivery:
        _register_exit_hook()
        if operation is None:
            client = self._current_client() or self._background_client()
            operation_id = None
            slot = None
        else:
            client = operation.client
            operation_id = operation.id
            slot = operation.slot
        event = new_event(kind, self._sandbox, client.actor, operation_id, fields)
        delivery = self._dispatcher.send(client.sink, event, is_after_action)
        if spans.are_enabled():
            parent = spans.current() or self._callers_span
            trace = partial(spans.emit, event, parent, slot, opens_span=opens_span)
            delivery.traced = sink_workers.submit(spans.WORKER_KEY, trace)
        return delivery


def failure_fields(error: BaseException) -> Event:
    """Return the `result` fields of an operation that raised `error`."""
    if isinstance(error, asyncio.CancelledError):
        return {"status": "cancelled"}
    return {"status": "failed", "problem": getattr(error, "strerror", None) or str(error)}


@cache
def _register_exit_hook() -> None:
    """Register on first use, so that the hook runs before logging and tracing shut down."""
    atexit.register(_flush_at_exit)


def _flush_at_exit() -> None:
    for audit_log in list(_logs_with_guest):
        audit_log.emit_end("its process exited", lost=False)
    sink_workers.drain(_EXIT_SECONDS)
