"""One sandbox's events: whose each is, and seeing that it is written before the deed."""

import asyncio
import atexit
import os
import time
from collections.abc import AsyncIterator, Iterator
from concurrent import futures
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial, reduce

from agent_sandbox._audit import lanes, spans
from agent_sandbox._audit.delivery import Courier, Delivery
from agent_sandbox._audit.events import Actor, Event, new_event, request_fields
from agent_sandbox._audit.sinks import Sink
from agent_sandbox._bridge import after_fork
from agent_sandbox._errors import FileError
from agent_sandbox._gate import Allow, Ask, Decision, GateRequest

_EXIT_SECONDS = 5.0


@dataclass(frozen=True)
class _Client:
    """Who uses a sandbox. Tools that share one may each have a sink of their own."""

    audit_log: "AuditLog"
    actor: Actor
    sink: Sink | None


@dataclass(eq=False)
class Operation:
    """A call or a transfer: one event before it, and a `result` after it."""

    client: _Client
    id: str = field(default_factory=lambda: os.urandom(8).hex())
    began: float = field(default_factory=time.perf_counter)
    slot: spans.Slot = field(default_factory=spans.Slot)


_client: ContextVar[_Client | None] = ContextVar("agent_sandbox.client", default=None)
_operation: ContextVar[Operation | None] = ContextVar("agent_sandbox.operation", default=None)
_with_a_guest: dict["AuditLog", bool] = {}
after_fork(_with_a_guest.clear)


class AuditLog:
    """Works on any event loop. Sinks and span processors run on threads of their own."""

    def __init__(self, sandbox: str | None, sink: Sink | None, actor: Actor | None = None) -> None:
        self._sandbox, self._sink = sandbox, sink
        self._users = actor
        """What is true of everyone who has used the sandbox."""
        self._calls: list[Operation] = []
        self.operations_under_way = 0
        self._callers_span: object = None
        self._courier = Courier()

    @property
    def is_on(self) -> bool:
        return self._sink is not None or spans.are_on()

    @property
    def has_a_guest(self) -> bool:
        return self in _with_a_guest

    async def record(self, event: str, **fields: object) -> None:
        """Returns once the event is written. After a FileError, the deed must not happen."""
        if self.is_on:
            await self._courier.confirm(self._send(event, fields, self._operation_here()))

    def emit(self, event: str, **fields: object) -> None:
        """For what has happened already. Does not wait, and a failure is only logged."""
        if self.is_on:
            self._send(event, fields, self._operation_here(), is_past=True)

    def emit_limit(self, limit: str, value: float) -> None:
        """`limit` is the name of the setting, and `value` what it was set to."""
        self.emit("limit", limit=limit, value=value)

    async def flush(self) -> None:
        """Wait for what was mentioned."""
        await self._courier.flush()

    async def record_decision(self, request: GateRequest, decision: Decision) -> None:
        word = {Allow: "allow", Ask: "ask"}
        said = next((word[kind] for kind in word if isinstance(decision, kind)), "deny")
        reason = getattr(decision, "reason", None) or None
        await self.record("gate", decision=said, reason=reason, **request_fields(request))

    @asynccontextmanager
    async def operation(self, event: str, **fields: object) -> AsyncIterator[Event]:
        """Record what is about to be done, then its result, to which the body may add fields."""
        operation, result = await self.begin(event, **fields), Event()
        if operation is None:
            yield result
            return
        token = _operation.set(operation)
        if event == "call":
            self._calls.append(operation)
        try:
            yield result
        except BaseException as error:
            result |= fields_of_failure(error)
            raise
        finally:
            with suppress(ValueError):
                self._calls.remove(operation)
            _operation.reset(token)
            self.finish(operation, **result)
            if result.get("status") != "cancelled":
                await self.flush()

    async def begin(self, event: str, **fields: object) -> Operation | None:
        if not self.is_on:
            return None
        self.note_caller()
        operation = Operation(self._client_here() or self._bystander())
        self.operations_under_way += 1
        try:
            await self._courier.confirm(self._send(event, fields, operation, opens=True))
        except BaseException as error:
            if isinstance(error, FileError):  # only its span was opened
                operation.client = _Client(self, operation.client.actor, None)
            self.finish(operation, **fields_of_failure(error))
            raise
        return operation

    def finish(self, operation: Operation | None, **fields: object) -> None:
        if operation is not None:
            self.operations_under_way -= 1
            duration = round(time.perf_counter() - operation.began, 6)
            fields = {"status": "ok", "duration": duration} | fields
            self._send("result", fields, operation, is_past=True)

    async def record_start(self, **fields: object) -> None:
        _with_a_guest[self] = True
        try:
            await self.record("start", **fields)
        except FileError:
            _with_a_guest.pop(self, None)
            raise

    def emit_end(self, reason: str, *, lost: bool) -> None:
        """Once for each start."""
        if _with_a_guest.pop(self, False):
            self.emit("end", reason=reason, lost=lost)

    @contextmanager
    def used_by(self, actor: Actor, sink: Sink | None) -> Iterator[None]:
        """What this task does meanwhile is that agent's. A sandbox once audited stays so."""
        self._sink = self._sink if sink is None else sink
        if actor != self._users:
            self._users = actor.shared_with(self._users or actor)
        token = _client.set(_Client(self, actor, self._sink))
        try:
            yield
        finally:
            _client.reset(token)

    def note_caller(self, *, only_if_traced: bool = False) -> None:
        """What happens in the background from now on goes under the caller's span."""
        if spans.are_on() and ((span := spans.current()) or not only_if_traced):
            self._callers_span = span

    def _client_here(self) -> _Client | None:
        return client if (client := _client.get()) and client.audit_log is self else None

    def _operation_here(self) -> Operation | None:
        """A background task belongs to no caller, so its events go to the one call under way."""
        if (operation := _operation.get()) and operation.client.audit_log is self:
            return operation
        return self._calls[0] if len(self._calls) == 1 and not self._client_here() else None

    def _bystander(self) -> _Client:
        actors = [call.client.actor for call in self._calls] or [self._users or Actor()]
        return _Client(self, reduce(Actor.shared_with, actors), self._sink)

    def _send(
        self,
        kind: str,
        fields: Event,
        operation: Operation | None,
        *,
        opens: bool = False,
        is_past: bool = False,
    ) -> Delivery:
        _finish_at_exit()
        client = operation.client if operation else self._client_here() or self._bystander()
        name, slot = (operation.id, operation.slot) if operation else (None, None)
        event = new_event(kind, self._sandbox, client.actor, name, fields)
        delivery = self._courier.send(client.sink, event, is_past)
        if spans.are_on():
            parent = spans.current() or self._callers_span
            trace = partial(spans.emit, event, parent, slot, opens=opens)
            delivery.traced = lanes.submit(spans.LANE, trace)
        return delivery


def fields_of_failure(error: BaseException) -> Event:
    if isinstance(error, asyncio.CancelledError):
        return {"status": "cancelled"}
    return {"status": "failed", "problem": getattr(error, "strerror", None) or str(error)}


@cache
def _finish_at_exit() -> None:
    """Registered late, so that it runs before the application's logging and tracing shut down."""
    atexit.register(_finish)


def _finish() -> None:
    for audit_log in list(_with_a_guest):
        audit_log.emit_end("its process exited", lost=False)
    futures.wait([lanes.submit(lane, lambda: None) for lane in lanes.in_use()], _EXIT_SECONDS)
