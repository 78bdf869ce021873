"""A pseudo-terminal for one command. The host's data is typed into it, and its notes resize it."""

import asyncio
import os
import signal
import termios
from contextlib import suppress

from agent_sandbox._protocol.frames import Kind
from agent_sandbox._protocol.stream import WINDOW, ChannelBroken, Stream, StreamClosed

from .layout import USER_ID
from .pipes import READ_BYTES, write_all
from .processes import signal_session

_IUTF8 = 0o40000


class Terminal:
    def __init__(self, stream: Stream, size: list[int]) -> None:
        self._stream = stream
        self.session: int | None = None
        # We hold the command's end too, so that ours never reads as hung up.
        self._ours, self.device = os.openpty()
        os.set_blocking(self._ours, False)
        with suppress(OSError):
            os.fchown(self.device, USER_ID, USER_ID)
        modes = termios.tcgetattr(self.device)
        modes[0] |= _IUTF8
        termios.tcsetattr(self.device, termios.TCSANOW, modes)
        termios.tcsetwinsize(self._ours, (size[0], size[1]))
        self._tasks = [asyncio.create_task(work) for work in (self._type(), self._show())]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        sent = 0
        while sent < WINDOW and (data := self._read()):  # a background job may write for ever
            self._stream.write(Kind.DATA, data)
            sent += len(data)
        os.close(self._ours)
        os.close(self.device)

    async def _type(self) -> None:
        with suppress(StreamClosed, ChannelBroken):
            while (item := await self._stream.receive()) is not None:
                if isinstance(item, dict):
                    self._resize(*item["size"])
                else:
                    await write_all(self._ours, item[1])

    def _resize(self, rows: int, columns: int) -> None:
        termios.tcsetwinsize(self._ours, (rows, columns))
        try:
            os.tcgetpgrp(self._ours)
        except OSError:  # gVisor neither tells the foreground job of it, nor says which that is
            signal_session(self.session, signal.SIGWINCH)

    async def _show(self) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        with suppress(StreamClosed, ChannelBroken):
            while True:
                loop.add_reader(self._ours, readable.set)
                try:
                    await readable.wait()
                finally:
                    loop.remove_reader(self._ours)
                readable.clear()
                if data := self._read():
                    await self._stream.send(data)

    def _read(self) -> bytes:
        try:
            return os.read(self._ours, READ_BYTES)
        except OSError:
            return b""
