"""A program that stands still while a person decides about its call of a tool.

A framework asks by ending the tool's call, and makes that call again once it has the answer. So
the program runs apart from both of those callers, and each in turn lends it a thread or a loop.
"""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from contextvars import Context
from dataclasses import dataclass
from typing import Any

from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.runs import new_id
from agent_sandbox._bridge import (
    WaitingCaller,
    after_fork,
    caller_present,
    first_of,
    in_background,
    with_changing_caller,
)
from agent_sandbox._rendering.cleaning import label
from agent_sandbox._result import ErrorInfo, Result
from agent_sandbox._sandbox.provisions import NobodyToAsk, Question
from agent_sandbox._sandbox.session import Session

_MAX_CALLS_MADE_LENGTH = 1000
_OTHERS_ARE_WAITING = "the code cannot pause while other calls wait for its sandbox. Run it alone"
_GONE = (
    "This code had paused for a person's answer, and is no longer waiting: its worker was lost, or "
    "the sandbox has been used or closed since. The answer ran nothing."
)


@dataclass(frozen=True)
class Paused:
    """What a call gives in place of a reply.

    An adapter keeps `token` and `calls_made` in its framework's own state. A worker that
    does not have the program then still tells the model what had been done.

    Attributes:
        token: An unguessable name for this one question. It can be answered once.
        calls_made: Words on the calls of tools that came before it.
    """

    token: str
    question: Question
    calls_made: str


_paused: dict[str, "Program"] = {}
after_fork(_paused.clear)


class Program:
    """All of it runs on the core."""

    _task: asyncio.Task[Result]

    def __init__(self, context: CallContext) -> None:
        self._context = context
        self._caller: WaitingCaller | None = None
        self._has_caller = asyncio.Event()
        self._users = 0
        self._is_unused = asyncio.Event()
        self._asking = asyncio.Lock()
        self._asked: asyncio.Future[Paused] = _new_future()
        self._answer: asyncio.Future[object] = _new_future()
        self._token: str | None = None
        self._expiry: asyncio.TimerHandle | None = None
        self._notice: str | None = None
        context.provisions.ask = self._ask

    async def start(self, work: Coroutine[Any, Any, Result]) -> Result | Paused:
        self._task = with_changing_caller(work, self._caller_present)
        return await self._wait()

    async def abandon(self) -> None:
        self._stop_waiting()
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _resume(self, context: CallContext, answer: object) -> Result | Paused:
        self._stop_waiting()
        self._context.continue_as(context)
        lease = self._context.lease
        if lease is not None and self._notice in lease.session.notices:
            # The model gets the result itself after all.
            lease.session.notices.remove(self._notice)
        self._asked = _new_future()
        if not self._answer.done():
            self._answer.set_result(answer)
        return await self._wait()

    async def _wait(self) -> Result | Paused:
        async with caller_present() as caller:
            self._set_caller(caller)
            try:
                await first_of(self._task, self._asked)
            except asyncio.CancelledError:
                self._stop_waiting()
                self._task.cancel()
                raise
        return self._asked.result() if self._asked.done() else self._task.result()

    @asynccontextmanager
    async def _caller_present(self) -> AsyncIterator[WaitingCaller]:
        caller = await self._next_caller()
        self._users += 1
        self._is_unused.clear()
        try:
            yield caller
        finally:
            self._users -= 1
            if not self._users:
                self._is_unused.set()

    async def _next_caller(self) -> WaitingCaller:
        while self._caller is None:
            await self._has_caller.wait()
        return self._caller

    def _set_caller(self, caller: WaitingCaller | None) -> None:
        self._caller = caller
        if caller is None:
            self._has_caller.clear()
        else:
            self._has_caller.set()

    async def _ask(self, question: Question) -> object:
        lease = self._context.lease
        assert lease is not None
        async with self._asking:
            caller = await self._next_caller()
            self._set_caller(None)
            try:
                # The caller's loop may close once it has the question, so nothing may run there.
                if self._users:
                    await self._is_unused.wait()
                # The framework would wait for those calls before it showed the question.
                if lease.borrowers > 1:
                    raise NobodyToAsk(_OTHERS_ARE_WAITING)
            except BaseException:
                self._set_caller(caller)
                raise
            try:
                return await self._pause(lease.session, question)
            except asyncio.CancelledError:
                if self._token in _paused:
                    self._end_unattended(lease.session, caller, question)
                raise

    def _end_unattended(self, session: Session, caller: WaitingCaller, question: Question) -> None:
        """The code ended while it waited. Its call must end too, or it would block later ones."""
        self._set_caller(caller._replace(submit=_discard, loop=None))

        def tell_next_call(_: object) -> None:
            if self._token in _paused and (made := question.calls_made()):
                self._notice = f"An earlier call ended while it waited for a person. {made}"
                session.notices.append(self._notice)

        self._task.add_done_callback(tell_next_call)

    async def _pause(self, session: Session, question: Question) -> object:
        self._token = new_id()
        _paused[self._token] = self
        self._expiry = asyncio.get_running_loop().call_later(
            self._context.tool.pool._leases.idle_timeout,
            lambda: in_background(self.abandon()),
            context=Context(),
        )
        self._answer = _new_future()
        session.interpreter_lock.paused_program = self
        self._asked.set_result(Paused(self._token, question, question.calls_made()))
        try:
            async with session.while_paused():
                return await self._answer
        finally:
            session.interpreter_lock.paused_program = None

    def _stop_waiting(self) -> None:
        _paused.pop(self._token or "", None)
        if self._expiry is not None:
            self._expiry.cancel()


async def resume(
    context: CallContext, token: object, answer: object, calls_made: object
) -> Result | Paused:
    """`token` and `calls_made` may have passed through a client, which may have forged them."""
    program = _paused.get(token) if isinstance(token, str) else None
    if program is not None and program._context.is_continued_by(context):
        return await program._resume(context, answer)
    made = label(calls_made, _MAX_CALLS_MADE_LENGTH) if isinstance(calls_made, str) else ""
    result = Result(
        status="lost",
        error=ErrorInfo(name="SandboxLost", message=_GONE),
        exit_code=None,
        scope=context.path,
        notes=[made or "It had not called any tool before that."],
    )
    return context.record(result)


async def _discard(job: object) -> None:
    """Nobody listens to the rest of the output. The result has it."""


def _new_future() -> asyncio.Future[Any]:
    return asyncio.get_running_loop().create_future()
