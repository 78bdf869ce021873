"""Runs commands: `exec`, which is waited for, and `spawn`, which runs in the background."""

import asyncio
import errno
import os
from contextlib import ExitStack, suppress

from agent_sandbox._protocol.frames import Kind, Note
from agent_sandbox._protocol.stream import ChannelBroken, Stream, StreamClosed

from .calls import Outcome, Reporter, shell_status, why_not_started
from .layout import PRIVATE, USER_ID, WORKSPACE
from .output import Output
from .pipes import write_all
from .processes import Child, Processes, new_mark
from .terminals import Terminal
from .transcripts import Transcript

# The kernel refuses a single argument of 128 KiB.
_LONGEST_INLINE_SCRIPT = 100_000


class Commands:
    def __init__(self, processes: Processes, reporter: Reporter) -> None:
        self._processes, self._reporter = processes, reporter
        self._marks: dict[int, int] = {}

    async def exec(self, stream: Stream, request: Note) -> None:
        transcript = self._reporter.transcripts.begin()
        self._reporter.report(stream, await self._run(stream, request, transcript), transcript)

    async def spawn(self, stream: Stream, request: Note) -> None:
        if "terminal" in request:
            outcome = await self._run_in_terminal(stream, request)
        else:
            outcome = await self._run(stream, request, None)
        stream.write_note({"exit_code": outcome.exit_code})

    async def kill(self, stream: Stream, request: Note) -> None:
        if (mark := self._marks.get(request["stream"])) is not None:
            await self._processes.kill_marked(mark)
        stream.write_note({})

    async def _run(self, stream: Stream, request: Note, transcript: Transcript | None) -> Outcome:
        mark = self._marks[stream.id] = new_mark()
        with ExitStack() as stack:
            stack.callback(self._marks.pop, stream.id, None)
            stack.callback((output := Output()).close)
            stack.enter_context(output.sent_to(stream, transcript))
            try:
                child, stdin = self._start(request, mark, output, stack)
            except OSError as error:
                stream.write(Kind.STDERR, why_not_started(error))
                return Outcome(exit_code=127 if error.errno == errno.ENOENT else 126)
            feeding = asyncio.create_task(_feed(stream, stdin))
            feeding.add_done_callback(lambda _: os.close(stdin))
            stack.callback(feeding.cancel)
            try:
                await asyncio.wait([child.exited], timeout=request.get("timeout"))
            finally:
                # In a clone, a background process lives on without its stream.
                cloned = transcript is None and stream.broken
                if (unfinished := not child.exited.done()) and not cloned:
                    await self._processes.kill_marked(mark)
            if unfinished:
                return Outcome(timed_out=True)
            return Outcome(exit_code=shell_status(child.exited.result()))

    async def _run_in_terminal(self, stream: Stream, request: Note) -> Outcome:
        terminal = Terminal(stream, request["terminal"])
        mark = self._marks[stream.id] = new_mark()
        try:
            child = self._processes.start(
                request["command"],
                cwd=WORKSPACE,
                mark=mark,
                env=request["env"],
                stdio=(terminal.device,) * 3,
                takes_terminal=True,
            )
            terminal.session = child.pid
            await asyncio.wait([child.exited])
            return Outcome(exit_code=shell_status(child.exited.result()))
        except OSError as error:
            stream.write(Kind.DATA, why_not_started(error))
            return Outcome(exit_code=127 if error.errno == errno.ENOENT else 126)
        finally:
            del self._marks[stream.id]
            await terminal.close()  # which hangs up on whatever still runs in it

    def _start(
        self, request: Note, mark: int, output: Output, stack: ExitStack
    ) -> tuple[Child, int]:
        command = request["command"]
        argv = _bash_argv(command, mark, stack) if isinstance(command, str) else command
        cwd = os.path.join(WORKSPACE, request["cwd"] or "")
        stdin, feed = os.pipe()
        os.fchown(stdin, USER_ID, USER_ID)  # or the command could not open /dev/stdin
        os.set_blocking(feed, False)
        stdio = (stdin, output.stdout.write_end, output.stderr.write_end)
        try:
            child = self._processes.start(
                argv,
                cwd=cwd,
                mark=mark,
                env=request["env"],
                stdio=stdio,
                is_interpreter=isinstance(command, str),
            )
        except OSError:
            os.close(feed)
            raise
        finally:
            os.close(stdin)
        return child, feed


def _bash_argv(script: str, mark: int, stack: ExitStack) -> list[str]:
    if len(encoded := os.fsencode(script)) <= _LONGEST_INLINE_SCRIPT:
        return ["/bin/bash", "-c", script]
    with open(path := f"{PRIVATE}/script-{mark}", "wb") as file:
        stack.callback(os.unlink, path)
        file.write(encoded)
    return ["/bin/bash", path]


async def _feed(stream: Stream, stdin: int) -> None:
    with suppress(StreamClosed, ChannelBroken):
        while data := await stream.receive_data():
            with suppress(BrokenPipeError):  # keep taking it, or the host's writer would block
                await write_all(stdin, data)
