"""A pseudo-terminal for one command. The host sends it input and new sizes."""

import asyncio
import os
import signal
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from agent_sandbox._protocol.frames import Kind
from agent_sandbox._protocol.messages import TerminalSize
from agent_sandbox._protocol.stream import WINDOW, ChannelBroken, Chunk, Stream, StreamClosed

from ..layout import USER_ID
from ..pipes import READ_BYTES, wait_until_readable, write_all
from ..processes import signal_session
from .transcripts import Transcript

_IUTF8 = 0o40000


class Terminal:
    def __init__(self, size: TerminalSize) -> None:
        self._session_id: int | None = None
        # We hold the command's end too, so that ours never reads as hung up.
        self._master, self._device = os.openpty()
        self.stdio = (self._device,) * 3
        os.set_blocking(self._master, False)
        with suppress(OSError):
            os.fchown(self._device, USER_ID, USER_ID)
        modes = termios.tcgetattr(self._device)
        modes[0] |= _IUTF8
        termios.tcsetattr(self._device, termios.TCSANOW, modes)
        termios.tcsetwinsize(self._master, (size.rows, size.columns))
        self._stream: Stream | None = None
        self._tasks = [asyncio.create_task(self._copy_output())]

    def started(self, pid: int | None) -> None:
        self._session_id = pid

    @contextmanager
    def attached_to(self, stream: Stream, transcript: Transcript | None = None) -> Iterator[None]:
        """What the command writes at other times is dropped."""
        self._stream = stream
        copying = asyncio.create_task(self._copy_input(stream))
        self._tasks.append(copying)
        try:
            yield
        finally:
            copying.cancel()
            self._stream = None
            sent = 0
            # A background job may never stop writing.
            while sent < WINDOW and (data := self._read()):
                stream.write(Kind.DATA, data)
                sent += len(data)

    def close(self) -> None:
        """This hangs up on whatever still runs in it, once no task is watching it."""
        for task in self._tasks:
            task.cancel()
        asyncio.gather(*self._tasks, return_exceptions=True).add_done_callback(self._hang_up)

    def _hang_up(self, _: object) -> None:
        os.close(self._master)
        os.close(self._device)

    async def _copy_input(self, stream: Stream) -> None:
        with suppress(StreamClosed, ChannelBroken):
            while item := await stream.receive():
                if isinstance(item, Chunk):
                    await write_all(self._master, item.data)
                elif isinstance(item, TerminalSize):
                    self._resize(item)

    def _resize(self, size: TerminalSize) -> None:
        termios.tcsetwinsize(self._master, (size.rows, size.columns))
        try:
            os.tcgetpgrp(self._master)
        except OSError:
            # gVisor neither signals the foreground job nor says which job that is.
            signal_session(self._session_id, signal.SIGWINCH)

    async def _copy_output(self) -> None:
        while True:
            await wait_until_readable(self._master)
            data = self._read()
            if data and self._stream is not None:
                with suppress(StreamClosed, ChannelBroken):
                    await self._stream.send(data)

    def _read(self) -> bytes:
        try:
            return os.read(self._master, READ_BYTES)
        except OSError:
            return b""
