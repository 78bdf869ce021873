"""Carries standard output and error to the host, for one call at a time."""

import asyncio
import fcntl
import select
import struct
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from agent_sandbox._protocol.frames import Kind
from agent_sandbox._protocol.stream import ChannelBroken, Stream, StreamClosed

from .pipes import READ_BYTES, OutputPipe
from .transcripts import Transcript

# After this many reads of one pipe in a row, small writes are left to gather: waking up for each
# would make a loop of prints twenty times slower.
_STREAK = 8
_GATHER_SECONDS = 0.005


class Output:
    """A pair of pipes. What is written to them between calls is dropped."""

    def __init__(self) -> None:
        self.stdout, self.stderr = OutputPipe(), OutputPipe()
        self._kinds = {self.stdout: Kind.DATA, self.stderr: Kind.STDERR}
        self._pipes = {pipe.fd: pipe for pipe in self._kinds}
        self._unread = select.poll()
        for fd in self._pipes:
            self._unread.register(fd, select.POLLIN)
        self._loop = asyncio.get_running_loop()
        self._stream: Stream | None = None
        self._transcript: Transcript | None = None
        self._resuming: asyncio.Task[None] | None = None
        self._streak = 0
        self._last_read: OutputPipe | None = None
        self._watch()

    @contextmanager
    def sent_to(self, stream: Stream, transcript: Transcript | None) -> Iterator[None]:
        self._stream, self._transcript, self._last_read = stream, transcript, None
        try:
            yield
        finally:
            # Send what the pipes hold now. Whatever comes later is a background process's.
            for fd, _ in self._unread.poll(0):
                if data := (pipe := self._pipes[fd]).read():
                    self._send(pipe, data)
                    if len(data) == READ_BYTES:
                        waiting = fcntl.ioctl(pipe.fd, termios.FIONREAD, bytes(4))
                        self._send(pipe, pipe.read(struct.unpack("i", waiting)[0] or 1))
            self._stream = self._transcript = None
            if self._resuming is not None:
                self._resuming.cancel()
                self._watch()

    def close(self) -> None:
        self._unwatch()
        for pipe in self._kinds:
            pipe.release()

    def _watch(self) -> None:
        self._resuming = None
        for pipe in self._kinds:
            self._loop.add_reader(pipe.fd, self._forward, pipe)

    def _unwatch(self) -> None:
        for pipe in self._kinds:
            self._loop.remove_reader(pipe.fd)

    def _forward(self, pipe: OutputPipe) -> None:
        self._send(pipe, data := pipe.read())
        if (stream := self._stream) is None:
            return
        self._streak = self._streak + 1 if pipe is self._last_read else 0
        self._last_read = pipe
        dribbling = self._streak >= _STREAK and len(data) < READ_BYTES // 4
        if dribbling or stream.congested:
            self._unwatch()
            delay = _GATHER_SECONDS if dribbling else 0
            self._resuming = self._loop.create_task(self._resume(stream, delay))

    async def _resume(self, stream: Stream, delay: float) -> None:
        await asyncio.sleep(delay)
        with suppress(StreamClosed, ChannelBroken):
            await stream.drain()
        self._watch()

    def _send(self, pipe: OutputPipe, data: bytes) -> None:
        if data and self._stream is not None:
            self._stream.write(self._kinds[pipe], data)
            if self._transcript is not None:
                self._transcript.add(data)
