"""The terminals of one of the SDK's sessions. Each goes by its process's id in the guest."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from agents.sandbox.errors import PtySessionNotFoundError
from agents.sandbox.session import pty_types
from agents.sandbox.session.pty_types import PtyExecUpdate

from agent_sandbox._agents import operations
from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._bridge import arun
from agent_sandbox._gate import Approved, Ask, GateRequest
from agent_sandbox._policy import MIB
from agent_sandbox._sandbox.process import Process

_SIZE = (120, 40)
_DEFAULT_WAIT_SECONDS = 10


class Terminals:
    def __init__(self) -> None:
        self._processes: dict[int, Process] = {}
        self._unfinished_lines: dict[int, str] = {}

    async def start(
        self,
        context: CallContext,
        command: list[str],
        env: Mapping[str, str],
        seconds: float | None,
        *,
        approved: bool,
    ) -> PtyExecUpdate:
        request = replace(operations.exec_request(command, context.path, env), kind="spawn")
        if refusal := await _refusal(context, request, approved):
            return PtyExecUpdate(None, refusal.encode(), 1, None)
        sandbox = await arun(context.lend())
        process = await sandbox.aspawn(command, env=env, pty=_SIZE)
        return await self._update(process, _DEFAULT_WAIT_SECONDS if seconds is None else seconds)

    async def write(
        self, context: CallContext, pid: int, text: str, seconds: float | None
    ) -> PtyExecUpdate:
        """What is typed may be a command, so the gate sees it as one, from its line's start."""
        line = self._unfinished_lines.get(pid, "") + text
        request = GateRequest("exec", line, "bash", scope=context.path)
        if text and (refusal := await _refusal(context, request, approved=False)):
            return PtyExecUpdate(pid, refusal.encode(), None, None)
        sandbox = await arun(context.lend())
        # After a restore, only the guest knows of the process.
        running = {process.pid: process for process in await sandbox.aprocesses()}
        process = running.get(pid) or self._processes.get(pid)
        if process is None:
            raise PtySessionNotFoundError(session_id=pid)
        self._unfinished_lines[pid] = line.rpartition("\n")[2]

        async def type_and_read(_: object) -> PtyExecUpdate:
            # A process that reads nothing would hold this up for ever.
            with suppress(TimeoutError):
                async with asyncio.timeout(context.provisions.policy.timeout):
                    await process.stdin.awrite(text)
            return await self._update(process, seconds or 0)

        return await arun(context.perform(type_and_read, "type in a terminal"))

    async def _update(self, process: Process, seconds: float) -> PtyExecUpdate:
        output = bytearray()
        pid = await arun(process._relay.wait_for_pid())
        with suppress(TimeoutError):
            async with asyncio.timeout(
                pty_types.clamp_pty_yield_time_ms(int(seconds * 1000)) / 1000
            ):
                while len(output) < MIB:
                    data = await process.stdout.aread(MIB)
                    if not data:
                        exit_code = await process.await_()
                        self._processes.pop(pid or 0, None)
                        return PtyExecUpdate(None, bytes(output), exit_code, None)
                    output += data
        self._processes[pid or 0] = process
        return PtyExecUpdate(pid, bytes(output), None, None)


def within_budget(update: PtyExecUpdate, max_tokens: int | None) -> PtyExecUpdate:
    text = update.output.decode(errors="replace")
    text, original_count = pty_types.truncate_text_by_tokens(text, max_tokens)
    return replace(update, output=text.encode(), original_token_count=original_count)


async def _refusal(context: CallContext, request: GateRequest, approved: bool) -> str | None:
    decision = await context.adecide(request)
    if approved and isinstance(decision, Ask):
        decision = Approved()
    return await arun(context.enforce(request, decision))
