"""The lock on a sandbox's interpreters. It raises where waiting for it could never end."""

import asyncio
import inspect
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, Token
from typing import Protocol

from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._gate import Decision, Gate, GateRequest

_enclosing_calls: ContextVar[tuple[object, ...]]
_enclosing_calls = ContextVar("agent_sandbox.enclosing_calls", default=())


class PausedProgram(Protocol):
    async def abandon(self) -> None:
        """Stop it, and return once it has let go of the sandbox."""


class InterpreterLock:
    """Held by each `run_code`, and by whatever must come between two of them."""

    def __init__(self) -> None:
        self.paused_program: PausedProgram | None = None
        """A call that waits for a person's answer, and whose caller has gone meanwhile."""
        self._lock = asyncio.Lock()
        self._calls_with_tools: set[object] = set()

    async def __aenter__(self) -> None:
        self.refuse_own_tool()
        if self.paused_program is not None:
            raise InvalidArgumentError(
                "This sandbox's code is waiting for a person's answer. Resume its agent first."
            )
        await self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()

    def is_wanted_by_own_tool(self) -> bool:
        """Whether the caller is a tool that this sandbox's code is waiting for."""
        return not self._calls_with_tools.isdisjoint(_enclosing_calls.get())

    def is_held_for_caller(self) -> bool:
        """Whether the call under way may be waiting for whoever asks, who so must not wait."""
        return self.paused_program is not None or self.is_wanted_by_own_tool()

    def refuse_own_tool(self) -> None:
        if self.is_wanted_by_own_tool():
            raise InvalidArgumentError(
                "A tool cannot use the interpreter that called it, since that is waiting for the "
                "tool. Return the value, or use the sandbox's `files`."
            )

    @contextmanager
    def serving_tools(self, call: object) -> Iterator[None]:
        self._calls_with_tools.add(call)
        try:
            yield
        finally:
            self._calls_with_tools.remove(call)


def _enter(call: object) -> Token[tuple[object, ...]]:
    return _enclosing_calls.set((*_enclosing_calls.get(), call))


def context_for_tool(callers: Context, call: object) -> Context:
    """A copy of the caller's context, which shows that it is inside a tool of this call."""
    context = callers.copy()
    context.run(_enter, call)
    return context


def as_part_of(call: object, gate: Gate) -> Gate:
    """The code waits for a gate as it does for a tool, and its clock stands still meanwhile."""

    async def await_inside(decision: Awaitable[Decision]) -> Decision:
        _enter(call)
        return await decision

    def ask(request: GateRequest) -> Decision | Awaitable[Decision]:
        token = _enter(call)
        try:
            decision = gate(request)
        finally:
            _enclosing_calls.reset(token)
        return await_inside(decision) if inspect.isawaitable(decision) else decision

    return ask
