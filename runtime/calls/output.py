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

from ..pipes import READ_BYTES, OutputPipe
from .transcripts import Transcript

# After this many reads of one pipe in a row, small writes are left to accumulate. Waking up for
# each would make a loop of prints twenty times slower.
_READS_BEFORE_BATCHING = 8
_BATCHING_SECONDS = 0.005


class Output:
    """A pair of pipes. What is written to them between calls is dropped."""

    def __init__(self) -> None:
        self.stdout = OutputPipe()
        self.stderr = OutputPipe()
        self._kinds = {self.stdout: Kind.DATA, self.stderr: Kind.STDERR}
        self._pipes = {pipe.fd: pipe for pipe in self._kinds}
        self._poller = select.poll()
        for fd in self._pipes:
            self._poller.register(fd, select.POLLIN)
        self._loop = asyncio.get_running_loop()
        self._stream: Stream | None = None
        self._transcript: Transcript | None = None
        self._resuming: asyncio.Task[None] | None = None
        self._reads_in_a_row = 0
        self._last_read: OutputPipe | None = None
        self._watch()

    @contextmanager
    def sent_to(self, stream: Stream, transcript: Transcript | None) -> Iterator[None]:
        self._stream = stream
        self._transcript = transcript
        self._last_read = None
        try:
            yield
        finally:
            # Send what the pipes hold now. Whatever comes later is a background process's.
            for fd, _ in self._poller.poll(0):
                self._send_remainder(self._pipes[fd])
            self._stream = None
            self._transcript = None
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
        data = pipe.read()
        self._send(pipe, data)
        stream = self._stream
        if stream is None:
            return
        self._reads_in_a_row = self._reads_in_a_row + 1 if pipe is self._last_read else 0
        self._last_read = pipe
        is_small = len(data) < READ_BYTES // 4
        should_batch = is_small and self._reads_in_a_row >= _READS_BEFORE_BATCHING
        if should_batch or stream.congested:
            self._unwatch()
            delay = _BATCHING_SECONDS if should_batch else 0
            self._resuming = self._loop.create_task(self._resume(stream, delay))

    async def _resume(self, stream: Stream, delay: float) -> None:
        await asyncio.sleep(delay)
        with suppress(StreamClosed, ChannelBroken):
            await stream.drain()
        self._watch()

    def _send_remainder(self, pipe: OutputPipe) -> None:
        data = pipe.read()
        self._send(pipe, data)
        if len(data) == READ_BYTES:
            (unread_bytes,) = struct.unpack("i", fcntl.ioctl(pipe.fd, termios.FIONREAD, bytes(4)))
            if unread_bytes:
                self._send(pipe, pipe.read(unread_bytes))

    def _send(self, pipe: OutputPipe, data: bytes) -> None:
        if data and self._stream is not None:
            self._stream.write(self._kinds[pipe], data)
            if self._transcript is not None:
                self._transcript.add(data)
