"""Carries one call's standard output and error to the host."""

import asyncio
import fcntl
import os
import struct
import termios
from contextlib import suppress
from typing import Self

from agent_sandbox._channel.frames import Kind
from agent_sandbox._channel.stream import ChannelBroken, Stream, StreamClosed

from .pipes import READ_BYTES, OutputPipe
from .transcripts import Transcript

# After this many reads of one pipe in a row, small writes are left to gather: waking up for each
# would make a loop of prints twenty times slower.
_STREAK = 8
_GATHER_SECONDS = 0.005


class Output:
    def __init__(self, stream: Stream, transcript: Transcript | None) -> None:
        self.stdout, self.stderr = OutputPipe(), OutputPipe()
        self._kinds = {self.stdout: Kind.DATA, self.stderr: Kind.STDERR}
        self._stream, self._transcript = stream, transcript
        self._loop = asyncio.get_running_loop()
        self._resuming: asyncio.Task[None] | None = None
        self._streak = 0
        self._last_read: OutputPipe | None = None

    def __enter__(self) -> Self:
        self._watch()
        return self

    def __exit__(self, *_: object) -> None:
        """Send what the pipes hold now. Whatever comes later is a background process's."""
        if self._resuming is not None:
            self._resuming.cancel()
        self._unwatch()
        for pipe in self._kinds:
            os.close(pipe.write_end)
            if data := pipe.read():
                self._send(pipe, data)
                waiting = struct.unpack("i", fcntl.ioctl(pipe.fd, termios.FIONREAD, bytes(4)))[0]
                self._send(pipe, pipe.read(waiting or 1))
            pipe.release()

    def _watch(self) -> None:
        for pipe in self._kinds:
            self._loop.add_reader(pipe.fd, self._forward, pipe)

    def _unwatch(self) -> None:
        for pipe in self._kinds:
            self._loop.remove_reader(pipe.fd)

    def _forward(self, pipe: OutputPipe) -> None:
        self._send(pipe, data := pipe.read())
        self._streak = self._streak + 1 if pipe is self._last_read else 0
        self._last_read = pipe
        dribbling = self._streak >= _STREAK and len(data) < READ_BYTES // 4
        if dribbling or self._stream.congested:
            self._unwatch()
            self._resuming = self._loop.create_task(self._resume(_GATHER_SECONDS * dribbling))

    async def _resume(self, delay: float) -> None:
        await asyncio.sleep(delay)
        with suppress(StreamClosed, ChannelBroken):
            await self._stream.drain()
        self._watch()

    def _send(self, pipe: OutputPipe, data: bytes) -> None:
        if data:
            self._stream.write(self._kinds[pipe], data)
            if self._transcript is not None:
                self._transcript.add(data)
