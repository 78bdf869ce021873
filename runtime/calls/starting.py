"""Starts a command, with pipes or with a terminal."""

import asyncio
import errno
import os
import pwd
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from agent_sandbox._protocol.messages import Command, TerminalSize
from agent_sandbox._protocol.stream import ChannelBroken, Stream, StreamClosed

from .. import builtins
from ..layout import PRIVATE, USER_ID, WORKSPACE
from ..pipes import write_all
from ..processes import Child, Processes, new_mark
from .output import Output
from .reports import CANNOT_EXECUTE, NOT_FOUND
from .terminals import Terminal
from .transcripts import Transcript

# The kernel refuses a single argument of 128 KiB.
_MAX_INLINE_SCRIPT_BYTES = 100_000


class Pipes:
    """A command's three standard streams."""

    def __init__(self) -> None:
        self._output = Output()
        self._read_end, write_end = os.pipe()
        # Otherwise the command could not open /dev/stdin.
        os.fchown(self._read_end, USER_ID, USER_ID)
        os.set_blocking(write_end, False)
        self._stdin: int | None = write_end
        self._copying: asyncio.Task[None] | None = None
        self.stdio = (self._read_end, self._output.stdout.write_end, self._output.stderr.write_end)

    def started(self, pid: int | None) -> None:
        os.close(self._read_end)

    @contextmanager
    def attached_to(self, stream: Stream, transcript: Transcript | None = None) -> Iterator[None]:
        self._copying = asyncio.create_task(self._copy_stdin(stream))
        try:
            with self._output.sent_to(stream, transcript):
                yield
        finally:
            self._copying.cancel()

    def close(self) -> None:
        self._output.close()
        # A task that is still watching the pipe must let go of it first.
        if self._copying is None or self._copying.done():
            self._close_stdin()
        else:
            self._copying.add_done_callback(lambda _: self._close_stdin())

    async def _copy_stdin(self, stream: Stream) -> None:
        with suppress(StreamClosed, ChannelBroken):
            while data := await stream.receive_data():
                # Keep reading after the command has closed its input, or the host would block.
                if self._stdin is not None:
                    with suppress(BrokenPipeError):
                        await write_all(self._stdin, data)
            self._close_stdin()

    def _close_stdin(self) -> None:
        if self._stdin is not None:
            os.close(self._stdin)
            self._stdin = None


class Started(NamedTuple):
    """`resources` is to be closed once the process has ended."""

    child: Child
    mark: int
    streams: Pipes | Terminal
    resources: ExitStack


def start(
    processes: Processes,
    command: Command,
    size: TerminalSize | None = None,
    *,
    is_waited_for: bool = False,
) -> Started:
    """With `size`, it gets a terminal. Raises OSError."""
    mark = new_mark()
    with ExitStack() as resources:
        argv = _argv(command, mark, resources)
        streams = Pipes() if size is None else Terminal(size)
        resources.callback(streams.close)
        try:
            if command.is_builtin:
                child = builtins.start(processes, argv[0], mark, streams.stdio)
            else:
                child = processes.start(
                    argv,
                    cwd=os.path.join(WORKSPACE, command.cwd or ""),
                    mark=mark,
                    env=command.env,
                    stdio=streams.stdio,
                    is_interpreter=isinstance(command.args, str),
                    takes_terminal=size is not None,
                    user=pwd.getpwuid(0) if command.as_root else None,
                    is_waited_for=is_waited_for,
                )
        except OSError:
            streams.started(None)
            raise
        streams.started(child.pid)
        return Started(child, mark, streams, resources.pop_all())


def exit_code_for(error: OSError) -> int:
    return NOT_FOUND if error.errno == errno.ENOENT else CANNOT_EXECUTE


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
