"""One call of a host tool by a guest: check it, have it allowed, run it, and record it."""

import asyncio
import inspect
import logging
import time
from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from typing import Any

from agent_sandbox._audit.events import request_fields
from agent_sandbox._bridge import NoMoreThreads, caller_present, schedule
from agent_sandbox._client.tool_requests import Answer
from agent_sandbox._errors import ToolError
from agent_sandbox._gate import Allow, Approved, Ask, Decision, Deny, GateRequest
from agent_sandbox._host_tools import arguments, results
from agent_sandbox._host_tools.definition import (
    Arguments,
    EndsTheCall,
    HostTool,
    Invocation,
    NeedsAnswer,
)
from agent_sandbox._host_tools.running import Raised, Running
from agent_sandbox._host_tools.signatures import signature
from agent_sandbox._policy import MIB
from agent_sandbox._rendering.values import recorded
from agent_sandbox._result import ToolCall
from agent_sandbox._sandbox.gatekeeper import Gatekeeper
from agent_sandbox._sandbox.interpreter_lock import as_part_of, context_for_tool
from agent_sandbox._sandbox.provisions import NobodyToAsk, Provisions, Question
from agent_sandbox._sandbox.session import Session

logger = logging.getLogger("agent_sandbox")

MAX_OVERDUE = 32
_MAX_MESSAGE_LENGTH = 4000
_NO_SUCH_TOOL = "there is no such tool in this call"


class _Refused(Exception):
    """The code gets a ToolError with these words."""

    def __init__(self, status: str, words: str) -> None:
        self.status = status
        self.words = words


class HostCall:
    """It runs on the core, and nothing of the application's does.

    Attributes:
        has_started: Whether the tool itself has been called, and so may have had an effect.
        is_running: Whether it has been called, and is not waiting for a person.
        is_awaited: False once the code has ended without its result.
    """

    def __init__(
        self,
        session: Session,
        provisions: Provisions,
        enclosing: object,
        calls_made: Callable[[], str],
        name: str,
        encoded: bytes,
    ) -> None:
        self.has_started = False
        self.is_running = False
        self.is_awaited = True
        self._session = session
        self._provisions = provisions
        self._enclosing = enclosing
        self._calls_made = calls_made
        self._name = name
        self._encoded = encoded
        self._tool_name = name
        self._recorded_arguments: Arguments = {}
        self._invocation: Invocation | None = None
        self._status = "denied"
        self._duration = 0.0
        self._latest: Running | None = None

    @property
    def is_overdue(self) -> bool:
        """Whether the tool still runs, though nothing waits for it."""
        return self._latest in self._session.overdue_tools

    def record(self) -> ToolCall:
        return ToolCall(
            name=self._tool_name,
            arguments=self._recorded_arguments,
            status=self._status,
            duration=self._duration,
        )

    async def answer(self) -> Answer:
        try:
            return Answer(await self._carry_out())
        except _Refused as refusal:
            self._status = refusal.status
            if not self.has_started and refusal.status != "denied":
                await self._record_denial(refusal.words)
            words = f"{self._name}: {refusal.words}"[:_MAX_MESSAGE_LENGTH]
            return Answer(words.encode(errors="replace"), has_failed=True)
        finally:
            # A call keeps each of its records to its end, and these may be large.
            self._encoded = b""
            self._invocation = None
            vars(self).pop("_request", None)

    async def _carry_out(self) -> bytes:
        tool = await self._allowed_tool()
        is_overseen = self._provisions.gates or tool.needs_approval or self._session.audit_log.is_on
        # Otherwise the arguments are checked on the tool's own thread, which saves a hand-over.
        if is_overseen or tool.acall is not None:
            await self._run(partial(self._checked, tool))
        if not is_overseen:
            return await self._invoke()
        await self._have_allowed(tool)
        fields = {"tool": tool.name, "arguments": self._recorded_arguments}
        async with self._session.audit_log.operation("tool", **fields) as outcome:
            try:
                return await self._invoke()
            except _Refused as refusal:
                outcome["status"] = refusal.status
                failure = refusal
        raise failure

    async def _allowed_tool(self) -> HostTool:
        """This is asked again after each pause, since a later turn may allow less."""
        given = self._provisions.tools.get(self._name)
        if given is not None:
            self._tool_name = given.name
        if given is None or self._name not in self._provisions.allowed_tools():
            await self._record_denial(_NO_SUCH_TOOL)
            raise _Refused("denied", _NO_SUCH_TOOL)
        if len(self._session.overdue_tools) >= MAX_OVERDUE:
            raise _Refused("error", "too many earlier calls are still running. Try again later")
        return given

    def _checked(self, tool: HostTool) -> Invocation:
        """This runs the application's validators, so not on the core."""
        if self._invocation is None:
            try:
                given = arguments.parse(tool, self._encoded)
                self._recorded_arguments = recorded(given)
                checked = tool.check(given)
            except ToolError as error:
                usage = signature(self._name, tool)
                raise ToolError(f"{str(error).rstrip('.')}. Call it as {usage}") from None
            self._invocation = Invocation(checked)
        return self._invocation

    @cached_property
    def _request(self) -> GateRequest:
        assert self._invocation is not None
        # The gate sees the values that the tool gets, in a copy that it cannot change them by.
        shown = arguments.as_data(self._invocation.arguments)
        scope = self._session.audit_log.current_scope
        return GateRequest("tool", tool=self._tool_name, arguments=shown, scope=scope)

    async def _have_allowed(self, tool: HostTool) -> None:
        request = await self._run(lambda: self._request)
        audit_log = self._session.audit_log
        decision: Decision = Allow()
        for gate in self._provisions.gates:
            verdict = await Gatekeeper(as_part_of(self._enclosing, gate), audit_log).decide(request)
            if not isinstance(verdict, Allow) and not isinstance(decision, Deny):
                decision = verdict
        if isinstance(decision, Allow) and tool.needs_approval is not None:
            wants_approval = partial(tool.needs_approval, self._checked(tool))
            if await self._run(None, wants_approval):
                decision = Ask(f"{tool.name} needs approval")
        if isinstance(decision, Ask):
            decision = await self._persons_decision(request, decision)
        refusal = await Gatekeeper(None, audit_log).enforce(request, decision)
        if refusal is not None:
            raise _Refused("denied", refusal)

    async def _persons_decision(self, request: GateRequest, asking: Ask) -> Decision:
        try:
            answer = await self._ask(Question(request, asking.reason, self._calls_made))
        except NobodyToAsk as obstacle:
            return Deny(f"it needs approval, and {obstacle}") if obstacle.args else asking
        return answer if isinstance(answer, Approved | Deny) else Deny()

    async def _invoke(self) -> bytes:
        while True:
            tool = await self._allowed_tool()
            try:
                encoded = await self._invoke_once(tool)
            except NeedsAnswer as needed:
                await self._answer_own_question(tool, needed.question)
            else:
                self._status = "ok"
                return encoded

    async def _invoke_once(self, tool: HostTool) -> bytes:
        call = None if tool.call is None else partial(self._call, tool)
        acall = None if tool.acall is None else partial(self._acall, tool)
        began = time.perf_counter()
        try:
            outcome = await self._run(call, acall, is_the_tool=True)
            # An async tool's result is written on a thread, so that no loop waits for that.
            return outcome if isinstance(outcome, bytes) else await self._encoded_result(outcome)
        finally:
            self._duration += time.perf_counter() - began
            self.is_running = False

    def _call(self, tool: HostTool) -> object:
        assert tool.call is not None
        invocation = self._checked(tool)
        self._start()
        result = tool.call(invocation)
        return _in_list(result) if inspect.isawaitable(result) else self._encode(result)

    async def _acall(self, tool: HostTool) -> object:
        assert tool.acall is not None
        self._start()
        return await _in_list(tool.acall(self._checked(tool)))

    def _start(self) -> None:
        self.has_started = True
        # This stands if the call is cut short, and what came of the tool is never known.
        self._status = "timeout"
        # In this order, a cancellation either stops the tool or finds that it has started.
        assert self._latest is not None
        self._latest.check_not_cancelled()

    async def _encoded_result(self, in_list: list[object]) -> bytes:
        encoded: bytes = await self._run(partial(self._encode, in_list[0]))
        return encoded

    def _encode(self, result: object) -> bytes:
        return results.encode(result, self._session.config.policy.memory_mb * MIB // 2)

    async def _answer_own_question(self, tool: HostTool, content: object) -> None:
        request = await self._run(lambda: self._request)
        self._status = "denied"
        question = Question(request, "", self._calls_made, is_tools_own=True, content=content)
        try:
            answer = await self._ask(question)
        except NobodyToAsk:
            raise _Refused("denied", "It needs an answer, and there is nobody to ask.") from None
        await self._session.audit_log.record("answer", **request_fields(request))
        self._checked(tool).answers.append(answer)

    async def _ask(self, question: Question) -> object:
        if self._provisions.ask is None or not self.is_awaited:
            raise NobodyToAsk
        return await self._provisions.ask(question)

    async def _run(
        self,
        call: Callable[[], object] | None,
        acall: Callable[[], Awaitable[object]] | None = None,
        *,
        is_the_tool: bool = False,
    ) -> Any:
        """Run the form that suits the caller, in its context, and within the policy's time."""
        seconds = self._provisions.policy.tool_timeout
        async with caller_present() as caller:
            context = context_for_tool(caller.context, self._enclosing)
            running = self._latest = Running()
            self.is_running = self.is_running or is_the_tool
            try:
                if acall is not None and (call is None or caller.loop is not None):
                    running.start_async(acall, context, caller.loop)
                elif call is not None:
                    running.start_blocking(call, context, caller.loop)
                async with asyncio.timeout(seconds):
                    return await asyncio.wrap_future(running.ended)
            except NoMoreThreads:
                raise _Refused("error", "the host is too busy to run it. Try again") from None
            except Raised as raised:
                raise self._outcome_of(raised.error) from None
            except TimeoutError:
                self._give_up(running)
                self._session.audit_log.emit_limit("tool_timeout", seconds)
                words = f"it took more than {seconds:g} s. It may still have its effect."
                raise _Refused("timeout", words) from None
            except asyncio.CancelledError:
                self._give_up(running)
                raise

    def _outcome_of(self, error: BaseException) -> Exception:
        if isinstance(error, NeedsAnswer | EndsTheCall):
            return error
        if isinstance(error, ToolError):
            return _Refused("error", str(error))
        # The traceback stays on the host.
        logger.info("The tool %s raised.", self._tool_name, exc_info=error)
        message = str(error)
        name = type(error).__name__
        return _Refused("error", f"{name}: {message}" if message else name)

    def _give_up(self, running: Running) -> None:
        """Stop it if that can be done. Its real end is recorded either way."""
        running.cancel()
        if running.ended.done():
            return
        session = self._session
        name = self._tool_name
        session.overdue_tools.add(running)
        if self.has_started:
            logger.warning("The tool %s is still running, and its result will not be used.", name)

        async def note_end() -> None:
            session.overdue_tools.discard(running)
            status = "ok" if running.ended.exception() is None else "error"
            session.audit_log.emit("late_end", tool=name, status=status)

        running.ended.add_done_callback(lambda _: schedule(note_end))

    async def _record_denial(self, reason: str) -> None:
        await self._session.audit_log.record(
            "denial",
            kind="tool",
            tool=self._tool_name,
            arguments=self._recorded_arguments,
            reason=reason,
        )


async def _in_list(result: Awaitable[object]) -> list[object]:
    """The list tells a tool's own bytes from a result that has been written for the guest."""
    return [await result]
