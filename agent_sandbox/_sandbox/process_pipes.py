"""The standard streams of a background process."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress

from agent_sandbox._bridge import arun, run
from agent_sandbox._config import arguments
from agent_sandbox._errors import SandboxClosedError
from agent_sandbox._protocol.messages import TerminalSize
from agent_sandbox._protocol.stream import ChannelBroken, Stream, StreamClosed


class BoundToHostProcess:
    """A forked child has the object, but neither the task nor the channel behind it."""

    def __init__(self) -> None:
        self._host_pid = os.getpid()

    def _check_not_forked(self) -> None:
        if self._host_pid != os.getpid():
            raise SandboxClosedError(
                "This command's sandbox belongs to the process that this one was forked from."
            )


class ProcessOutput(BoundToHostProcess):
    """A pipe that holds `max_output_bytes`. When it is full, the process waits for a reader.

    Iterate over it, with `for` or `async for`, to get its lines.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity
        self._buffer = bytearray()
        self._has_ended = False
        self._changed = asyncio.Event()

    def read(self, size: int = -1) -> bytes:
        """Read what the process has written.

        Args:
            size: The most bytes to return, as soon as there are any. By default, this waits until
                the output ends or the pipe is full.

        Returns:
            At most `max_output_bytes`. It is empty at the end of the output.
        """
        return run(self._read(size))

    def readline(self) -> bytes:
        """Read one line.

        Returns:
            The line with its newline, or its first `max_output_bytes`. It is empty at the end of
            the output.
        """
        return run(self._readline())

    async def aread(self, size: int = -1) -> bytes:
        """The async form of `read`."""
        return await arun(self._read(size))

    async def areadline(self) -> bytes:
        """The async form of `readline`."""
        return await arun(self._readline())

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.readline, b"")

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while line := await self.areadline():
            yield line

    @property
    def _is_full(self) -> bool:
        return len(self._buffer) >= self._capacity

    async def _read(self, size: int) -> bytes:
        self._check_not_forked()
        size = arguments.of_type("size", size, int)
        enough = self._capacity if size < 0 else min(size, 1)
        while len(self._buffer) < enough and not self._has_ended:
            await self._wait_for_change()
        return self._take(self._capacity if size < 0 else size)

    async def _readline(self) -> bytes:
        self._check_not_forked()
        while True:
            newline = self._buffer.find(b"\n")
            if newline >= 0:
                return self._take(newline + 1)
            if self._has_ended or self._is_full:
                return self._take(self._capacity)
            await self._wait_for_change()

    def _take(self, size: int) -> bytes:
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        self._changed.set()
        return data

    async def _add(self, data: bytes) -> None:
        while self._is_full and not self._has_ended:
            await self._wait_for_change()
        if not self._is_full:
            self._buffer += data
        self._changed.set()

    def _end(self) -> None:
        self._has_ended = True
        self._changed.set()

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


class ProcessInput(BoundToHostProcess):
    """A process's standard input. What is written after the process has ended goes nowhere."""

    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self._stream = stream

    def write(self, data: bytes | str) -> None:
        """Send input, waiting while the process is behind with its reading.

        Args:
            data: Bytes, or a string to send as UTF-8.

        Raises:
            InvalidArgumentError: `data` is neither.
        """
        run(self._write(data))

    def close(self) -> None:
        """End the input, so that the process reads the end of the file."""
        run(self._send(b""))

    async def awrite(self, data: bytes | str) -> None:
        """The async form of `write`."""
        await arun(self._write(data))

    async def aclose(self) -> None:
        """The async form of `close`."""
        await arun(self._send(b""))

    async def _write(self, data: bytes | str) -> None:
        if content := arguments.content("data", data):
            await self._send(content)

    async def _resize(self, size: TerminalSize) -> None:
        self._check_not_forked()
        self._stream.write_message(size)

    async def _send(self, content: bytes) -> None:
        self._check_not_forked()
        with suppress(StreamClosed, ChannelBroken):
            await self._stream.send(content)
