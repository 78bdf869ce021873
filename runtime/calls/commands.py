"""Runs commands: `exec`, which is waited for, and `spawn`, which runs in the background."""

import asyncio

from agent_sandbox._protocol.frames import Kind
from agent_sandbox._protocol.messages import (
    MAX_PROCESSES,
    Attach,
    Done,
    Exec,
    Kill,
    ListProcesses,
    ProcessExited,
    ProcessId,
    ProcessList,
    Spawn,
)
from agent_sandbox._protocol.stream import Stream

from ..processes import Processes
from .reports import Outcome, Reporter, shell_status, why_not_started
from .starting import Started, exit_code_for, start
from .terminals import Terminal
from .tools import Tools
from .transcripts import Transcript


class Commands:
    def __init__(self, processes: Processes, reporter: Reporter, tools: Tools) -> None:
        self._tools = tools
        self._processes = processes
        self._reporter = reporter
        self._attached: dict[Stream, Started] = {}
        self._detached: dict[int, Started] = {}
        """The spawned processes whose streams were dropped when this guest was cloned."""

    async def exec(self, stream: Stream, request: Exec) -> None:
        transcript = self._reporter.transcripts.begin()
        try:
            command = start(self._processes, request.command, is_waited_for=True)
        except OSError as error:
            stream.write(Kind.STDERR, why_not_started(error))
            exit_code: int | None = exit_code_for(error)
        else:
            exit_code = await self._wait_for(command, stream, request, transcript)
        outcome = Outcome(exit_code=exit_code, timed_out=exit_code is None)
        self._reporter.report(stream, request, outcome, transcript)

    async def spawn(self, stream: Stream, request: Spawn) -> None:
        try:
            command = start(self._processes, request.command, request.terminal)
        except OSError as error:
            kind = Kind.STDERR if request.terminal is None else Kind.DATA
            stream.write(kind, why_not_started(error))
            exit_code = exit_code_for(error)
        else:
            exit_code = await self._follow(command, stream)
        stream.write_reply(request, ProcessExited(exit_code=exit_code))

    async def list_processes(self, stream: Stream, request: ListProcesses) -> None:
        running = [
            (pid, isinstance(command.streams, Terminal))
            for pid, command in self._detached.items()
            if not command.child.exited.done()
        ]
        stream.write_reply(request, ProcessList(processes=running[:MAX_PROCESSES]))

    async def attach(self, stream: Stream, request: Attach) -> None:
        command = self._detached.pop(request.pid)
        if command.child.exited.done():
            command.resources.close()
            exit_code = shell_status(command.child.exited.result())
        else:
            exit_code = await self._follow(command, stream)
        stream.write_reply(request, ProcessExited(exit_code=exit_code))

    async def kill(self, stream: Stream, request: Kill) -> None:
        for own_stream, command in list(self._attached.items()):
            if own_stream.id == request.stream:
                await self._processes.kill_marked(command.mark)
        stream.write_reply(request, Done())

    async def _wait_for(
        self, command: Started, stream: Stream, request: Exec, transcript: Transcript
    ) -> int | None:
        """Returns the exit code, or None if the time ran out."""
        exited = command.child.exited
        with command.resources, command.streams.attached_to(stream, transcript):
            try:
                with self._tools.in_call(request.tools, command.mark) as tools:
                    if tools is None:
                        await asyncio.wait([exited], timeout=request.timeout)
                    else:
                        await tools.wait(exited, request.timeout)
            finally:
                is_running = not exited.done()
                if is_running:
                    await self._processes.kill_marked(command.mark)
        return None if is_running else shell_status(exited.result())

    async def _follow(self, command: Started, stream: Stream) -> int:
        """Relay a background process until it ends, and return its exit code."""
        child = command.child
        stream.write_message(ProcessId(pid=child.pid))
        self._attached[stream] = command
        try:
            with command.streams.attached_to(stream):
                await asyncio.wait([child.exited])
            return shell_status(child.exited.result())
        finally:
            del self._attached[stream]
            if child.exited.done():
                command.resources.close()
            elif stream.broken:
                self._detach(command)
            else:
                with command.resources:
                    await self._processes.kill_marked(command.mark)

    def _detach(self, command: Started) -> None:
        """In a clone, a background process lives on without its stream."""
        pid = command.child.pid
        self._detached[pid] = command

        def release(_: object) -> None:
            # Its entry stays, since the host may have listed it and be about to attach.
            if pid in self._detached:
                command.resources.close()

        command.child.exited.add_done_callback(release)
