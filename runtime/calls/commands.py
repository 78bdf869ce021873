"""Runs commands: `exec`, which is waited for, and `spawn`, which runs in the background."""

import asyncio
import errno
import os
from contextlib import ExitStack, suppress

from agent_sandbox._protocol.frames import Kind
from agent_sandbox._protocol.messages import (
    Command,
    Done,
    Exec,
    Kill,
    ProcessExited,
    Spawn,
    TerminalSize,
)
from agent_sandbox._protocol.stream import ChannelBroken, Stream, StreamClosed

from ..layout import PRIVATE, USER_ID, WORKSPACE
from ..pipes import write_all
from ..processes import Child, Processes, new_mark
from .output import Output
from .reports import CANNOT_EXECUTE, NOT_FOUND, Outcome, Reporter, shell_status, why_not_started
from .terminals import Terminal
from .tools import Tools
from .transcripts import Transcript

# The kernel refuses a single argument of 128 KiB.
_MAX_INLINE_SCRIPT_BYTES = 100_000


class Commands:
    def __init__(self, processes: Processes, reporter: Reporter, tools: Tools) -> None:
        self._tools = tools
        self._processes = processes
        self._reporter = reporter
        self._marks_by_stream: dict[int, int] = {}

    async def exec(self, stream: Stream, request: Exec) -> None:
        transcript = self._reporter.transcripts.begin()
        exit_code = await self._run(stream, request, transcript)
        outcome = Outcome(exit_code=exit_code, timed_out=exit_code is None)
        self._reporter.report(stream, request, outcome, transcript)

    async def spawn(self, stream: Stream, request: Spawn) -> None:
        if request.terminal is None:
            exit_code = await self._run(stream, request, transcript=None)
            assert exit_code is not None  # It has no timeout.
        else:
            exit_code = await self._run_in_terminal(stream, request.command, request.terminal)
        stream.write_reply(request, ProcessExited(exit_code=exit_code))

    async def kill(self, stream: Stream, request: Kill) -> None:
        mark = self._marks_by_stream.get(request.stream)
        if mark is not None:
            await self._processes.kill_marked(mark)
        stream.write_reply(request, Done())

    async def _run(
        self, stream: Stream, request: Exec | Spawn, transcript: Transcript | None
    ) -> int | None:
        """Returns the exit code, or None if the time ran out."""
        mark = new_mark()
        self._marks_by_stream[stream.id] = mark
        with ExitStack() as stack:
            stack.callback(self._marks_by_stream.pop, stream.id, None)
            output = Output()
            stack.callback(output.close)
            stack.enter_context(output.sent_to(stream, transcript))
            try:
                child, stdin = self._start(request.command, mark, output, stack)
            except OSError as error:
                stream.write(Kind.STDERR, why_not_started(error))
                return _exit_code_for(error)
            copying = asyncio.create_task(_copy_stdin(stream, stdin))
            copying.add_done_callback(lambda _: os.close(stdin))
            stack.callback(copying.cancel)
            try:
                await self._wait(child, request, mark)
            finally:
                is_running = not child.exited.done()
                # In a clone, a background process lives on without its stream.
                was_cloned = transcript is None and stream.broken
                if is_running and not was_cloned:
                    await self._processes.kill_marked(mark)
            return None if is_running else shell_status(child.exited.result())

    async def _wait(self, child: Child, request: Exec | Spawn, mark: int) -> None:
        if isinstance(request, Spawn):
            await asyncio.wait([child.exited])
            return
        with self._tools.in_call(request.tools, mark) as tools:
            if tools is None:
                await asyncio.wait([child.exited], timeout=request.timeout)
            else:
                await tools.wait(child.exited, request.timeout)

    async def _run_in_terminal(self, stream: Stream, command: Command, size: TerminalSize) -> int:
        terminal = Terminal(stream, size)
        mark = new_mark()
        self._marks_by_stream[stream.id] = mark
        try:
            with ExitStack() as stack:
                child = self._processes.start(
                    _argv(command, mark, stack),
                    cwd=_working_folder(command),
                    mark=mark,
                    env=command.env,
                    stdio=(terminal.device,) * 3,
                    takes_terminal=True,
                )
                terminal.session_id = child.pid
                await asyncio.wait([child.exited])
            return shell_status(child.exited.result())
        except OSError as error:
            stream.write(Kind.DATA, why_not_started(error))
            return _exit_code_for(error)
        finally:
            del self._marks_by_stream[stream.id]
            await terminal.close()  # This hangs up on whatever still runs in it.

    def _start(
        self, command: Command, mark: int, output: Output, stack: ExitStack
    ) -> tuple[Child, int]:
        """Returns the process, and the descriptor that writes to its standard input."""
        argv = _argv(command, mark, stack)
        read_end, write_end = os.pipe()
        os.fchown(read_end, USER_ID, USER_ID)  # Otherwise the command could not open /dev/stdin.
        os.set_blocking(write_end, False)
        try:
            child = self._processes.start(
                argv,
                cwd=_working_folder(command),
                mark=mark,
                env=command.env,
                stdio=(read_end, output.stdout.write_end, output.stderr.write_end),
                is_interpreter=isinstance(command.args, str),
            )
        except OSError:
            os.close(write_end)
            raise
        finally:
            os.close(read_end)
        return child, write_end


def _argv(command: Command, mark: int, stack: ExitStack) -> list[str]:
    """A long script is put in a file, which `stack` removes."""
    if not isinstance(command.args, str):
        return command.args
    script = os.fsencode(command.args)
    if len(script) <= _MAX_INLINE_SCRIPT_BYTES:
        return ["/bin/bash", "-c", command.args]
    path = f"{PRIVATE}/script-{mark}"
    with open(path, "wb") as file:
        stack.callback(os.unlink, path)
        file.write(script)
    return ["/bin/bash", path]


def _working_folder(command: Command) -> str:
    return os.path.join(WORKSPACE, command.cwd or "")


def _exit_code_for(error: OSError) -> int:
    return NOT_FOUND if error.errno == errno.ENOENT else CANNOT_EXECUTE


async def _copy_stdin(stream: Stream, stdin: int) -> None:
    with suppress(StreamClosed, ChannelBroken):
        while data := await stream.receive_data():
            # Keep reading after the command has closed its input, or the host's writer would block.
            with suppress(BrokenPipeError):
                await write_all(stdin, data)
