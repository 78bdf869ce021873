"""Serves the application's tools to a guest, for as long as one call lasts."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress

from agent_sandbox._bridge import first_of, run_to_completion
from agent_sandbox._client.clock import Clock
from agent_sandbox._client.guest import Guest
from agent_sandbox._client.tool_requests import Answer, ToolRequests
from agent_sandbox._errors import SandboxLostError
from agent_sandbox._host_tools.definition import EndsTheCall
from agent_sandbox._protocol.codec import ProtocolError
from agent_sandbox._protocol.messages import ServeTools
from agent_sandbox._rendering.cleaning import label
from agent_sandbox._result import Result, ToolCall
from agent_sandbox._sandbox.provisions import Provisions
from agent_sandbox._sandbox.session import Session
from agent_sandbox._sandbox.tool_call import HostCall

_MAX_CALLS_SHOWN = 5
_MAX_TOOLS_COUNTED = 5
_MAX_ARGUMENTS_LENGTH = 100


class ToolServer:
    def __init__(self, session: Session, provisions: Provisions, clock: Clock) -> None:
        self._session = session
        self._provisions = provisions
        self._clock = clock
        self._calls: list[HostCall] = []
        self._by_task: dict[asyncio.Task[object] | None, HostCall] = {}
        self._is_over_limit = False

    async def serve_during(
        self, guest: Guest, run_call: Callable[[int | None], Awaitable[None]]
    ) -> None:
        """`run_call` gets the id of the stream for tools. None of them is running on return."""
        async with AsyncExitStack() as stack:
            stack.enter_context(self._session.interpreter_lock.serving_tools(self))
            on_channel = await stack.enter_async_context(AsyncExitStack())
            try:
                stream = await on_channel.enter_async_context(guest.request(ServeTools()))
            except SandboxLostError:
                await run_call(None)
                return
            requests = ToolRequests(stream, self._clock, self._answer)
            serving = asyncio.create_task(_serve(guest, requests))
            running = asyncio.ensure_future(run_call(stream.id))
            try:
                await first_of(running, requests.fault)
                serving.cancel()
                # A tool may be waiting for the guest to have no call, as it does to close it.
                await on_channel.aclose()
                if not requests.fault.done():
                    running.result()
                    await self._let_running_tools_end(requests)
                if requests.fault.done():
                    fault = requests.fault.result()
                    raise fault.error if isinstance(fault, EndsTheCall) else fault
            except BaseException:
                await run_to_completion(_cancel([serving, running, *requests.under_way]))
                raise

    def tell_next_call(self) -> None:
        """For a call that gives no result."""
        if made := self._calls_made():
            self._session.notices.append(f"An earlier call was cut short. {made}")

    def add_to(self, result: Result) -> None:
        result.tool_calls.extend(call.record() for call in self._calls)
        if not result.ok and (made := self._calls_made()):
            result.notes.append(made)
        if overdue := sorted({call.record().name for call in self._calls if call.is_overdue}):
            names = ", ".join(overdue)
            result.notes.append(f"These tools ran out of time, and may yet take effect: {names}.")

    async def _answer(self, name: str, arguments: bytes) -> Answer:
        limit = self._provisions.policy.max_tool_calls
        if len(self._calls) >= limit:
            if not self._is_over_limit:
                self._is_over_limit = True
                self._session.audit_log.emit_limit("max_tool_calls", limit)
            words = f"This code has reached its limit of {limit} calls of tools (max_tool_calls)."
            return Answer(words.encode(), has_failed=True)
        call = HostCall(self._session, self._provisions, self, self._calls_made, name, arguments)
        self._calls.append(call)
        task = asyncio.current_task()
        self._by_task[task] = call
        try:
            with self._clock.stopped():
                return await call.answer()
        finally:
            del self._by_task[task]

    async def _let_running_tools_end(self, requests: ToolRequests) -> None:
        """The code has ended without waiting. The result must still say what came of each tool."""
        for call in self._by_task.values():
            call.is_awaited = False
        running = [task for task, call in self._by_task.items() if task and call.is_running]
        await _cancel([task for task in requests.under_way if task not in running])
        if running:
            await asyncio.wait(running)

    def _calls_made(self) -> str:
        """Words on the calls that may have had an effect, so that a retry does not repeat them."""
        made = [call.record() for call in self._calls if call.has_started]
        if not made:
            return ""
        words = "; ".join(map(_describe, made[-_MAX_CALLS_SHOWN:]))
        if earlier := Counter(call.name for call in made[:-_MAX_CALLS_SHOWN]):
            counts = [f"{n} of {name}" for name, n in earlier.most_common(_MAX_TOOLS_COUNTED)]
            others = ["others"] if len(earlier) > _MAX_TOOLS_COUNTED else []
            words = f"{', '.join(counts + others)}, and then {words}"
        return f"These calls of tools had been made, and are not undone: {words}."


async def _serve(guest: Guest, requests: ToolRequests) -> None:
    try:
        await requests.serve()
    except ProtocolError as error:
        await run_to_completion(guest.lose(f"it broke the protocol with {error}"))


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    with suppress(ValueError):  # There are none.
        await asyncio.wait(tasks)


def _describe(call: ToolCall) -> str:
    arguments = ", ".join(f"{name}={value!r}" for name, value in call.arguments.items())
    outcome = {"ok": "", "timeout": " (outcome unknown)"}.get(call.status, f" ({call.status})")
    return f"{call.name}({label(arguments, _MAX_ARGUMENTS_LENGTH)}){outcome}"
