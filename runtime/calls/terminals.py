"""A pseudo-terminal for one command. The host sends it input and new sizes."""

import asyncio
import os
import signal
import termios
from contextlib import suppress

from agent_sandbox._protocol.frames import Kind
from agent_sandbox._protocol.messages import TerminalSize
from agent_sandbox._protocol.stream import WINDOW, ChannelBroken, Chunk, Stream, StreamClosed

from ..layout import USER_ID
from ..pipes import READ_BYTES, wait_until_readable, write_all
from ..processes import signal_session

_IUTF8 = 0o40000


class Terminal:
    def __init__(self, stream: Stream, size: TerminalSize) -> None:
        self._stream = stream
        self.session_id: int | None = None
        # We hold the command's end too, so that ours never reads as hung up.
        self._master, self.device = os.openpty()
        os.set_blocking(self._master, False)
        with suppress(OSError):
            os.fchown(self.device, USER_ID, USER_ID)
        modes = termios.tcgetattr(self.device)
        modes[0] |= _IUTF8
        termios.tcsetattr(self.device, termios.TCSANOW, modes)
        termios.tcsetwinsize(self._master, (size.rows, size.columns))
        self._tasks = [
            asyncio.create_task(self._copy_input()),
            asyncio.create_task(self._copy_output()),
        ]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        sent = 0
        while sent < WINDOW:  # A background job may never stop writing.
            data = self._read()
            if not data:
                break
            self._stream.write(Kind.DATA, data)
            sent += len(data)
        os.close(self._master)
        os.close(self.device)

    async def _copy_input(self) -> None:
        with suppress(StreamClosed, ChannelBroken):
            while item := await self._stream.receive():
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
            signal_session(self.session_id, signal.SIGWINCH)

    async def _copy_output(self) -> None:
        with suppress(StreamClosed, ChannelBroken):
            while True:
                await wait_until_readable(self._master)
                data = self._read()
                if data:
                    await self._stream.send(data)

    def _read(self) -> bytes:
        try:
            return os.read(self._master, READ_BYTES)
        except OSError:
            return b""
