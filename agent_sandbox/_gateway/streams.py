"""Byte streams with one interface: to the guest, to a server, and TLS over the guest's."""

import asyncio
import ssl
from abc import ABC, abstractmethod
from contextlib import suppress

from agent_sandbox._gateway.rate_limit import RateLimiter
from agent_sandbox._protocol.frames import MAX_PAYLOAD, Kind
from agent_sandbox._protocol.stream import Stream

_MAX_UNSENT_TLS_BYTES = 64 * 1024


class AsyncStream(ABC):
    @abstractmethod
    async def read(self) -> bytes:
        """Return the next bytes, which are empty at the end. Cancelling it loses nothing."""

    @abstractmethod
    async def write(self, data: bytes) -> None: ...

    @abstractmethod
    async def finish(self) -> None:
        """Write no more, but go on reading."""


class PeekableStream(AsyncStream):
    _put_back = b""

    async def read(self) -> bytes:
        data = self._put_back
        self._put_back = b""
        return data or await self._read()

    def put_back(self, data: bytes) -> None:
        self._put_back = data + self._put_back

    async def peek(self) -> None:
        """Wait until there is something to read, or the end."""
        self.put_back(await self.read())

    @abstractmethod
    async def _read(self) -> bytes: ...


class GuestStream(PeekableStream):
    def __init__(
        self, stream: Stream, upload_limit: RateLimiter, download_limit: RateLimiter
    ) -> None:
        self._stream = stream
        self._upload_limit = upload_limit
        self._download_limit = download_limit
        self._unread = memoryview(b"")
        self._ended = False

    async def _read(self) -> bytes:
        if not self._unread and not self._ended:
            self._unread = memoryview(await self._stream.receive_data())
            self._ended = not self._unread
        size = min(len(self._unread), self._upload_limit.step)
        await self._upload_limit.admit(size)
        data = bytes(self._unread[:size])
        self._unread = self._unread[size:]
        return data

    async def write(self, data: bytes) -> None:
        for start in range(0, len(data), self._download_limit.step):
            piece = data[start : start + self._download_limit.step]
            await self._download_limit.admit(len(piece))
            self._stream.write(Kind.DATA, piece)
            await self._stream.drain()

    async def finish(self) -> None:
        await self._stream.send(b"")


class ServerStream(PeekableStream):
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self.writer = writer
        self.proxy_headers: list[tuple[bytes, bytes]] | None = None
        """If the server is a proxy that takes whole URLs, the headers that it must be sent."""

    async def is_silent(self) -> bool:
        """Return False if an idle server has closed the connection or sent something unasked."""
        with suppress(OSError):
            try:
                async with asyncio.timeout(0):
                    await self.peek()
            except TimeoutError:
                return True
        return False

    async def _read(self) -> bytes:
        return await self._reader.read(MAX_PAYLOAD)

    async def write(self, data: bytes) -> None:
        self.writer.write(data)
        await self.writer.drain()

    async def finish(self) -> None:
        if self.writer.can_write_eof():
            self.writer.write_eof()

    async def flush(self) -> None:
        self.writer.close()
        await self.writer.wait_closed()

    def close(self) -> None:
        self.writer.transport.abort()


class TlsStream(AsyncStream):
    """The server's end of the guest's TLS."""

    def __init__(self, inner: AsyncStream, context: ssl.SSLContext) -> None:
        self._inner = inner
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    async def handshake(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                await self._flush()
                await self._fill()
        await self._flush()

    async def read(self) -> bytes:
        while True:
            try:
                return self._tls.read(MAX_PAYLOAD)
            except (ssl.SSLZeroReturnError, ssl.SSLEOFError):
                return b""
            except ssl.SSLWantReadError:
                if self._outgoing.pending > _MAX_UNSENT_TLS_BYTES:
                    raise ConnectionError("a flood of TLS messages") from None
                await self._fill()

    async def write(self, data: bytes) -> None:
        self._tls.write(data)
        await self._flush()

    async def finish(self) -> None:
        with suppress(ssl.SSLError):  # It raises because the peer has not closed yet.
            self._tls.unwrap()
        await self._flush()
        await self._inner.finish()

    async def _flush(self) -> None:
        await self._inner.write(self._outgoing.read())

    async def _fill(self) -> None:
        data = await self._inner.read()
        if data:
            self._incoming.write(data)
        else:
            self._incoming.write_eof()


class Traffic:
    """Counts what an exchange carried, for the audit log."""

    def __init__(self) -> None:
        self.sent = 0
        self.received = 0

    async def join(self, guest: AsyncStream, server: AsyncStream) -> None:
        """Copy both ways until both have ended, passing a half-close on."""

        async def copy_to_server() -> None:
            # What the server sent before it closed must still be delivered.
            with suppress(OSError):
                while data := await guest.read():
                    self.sent += len(data)
                    await server.write(data)
                await server.finish()

        sending = asyncio.create_task(copy_to_server())
        try:
            while data := await server.read():
                self.received += len(data)
                await guest.write(data)
            await guest.finish()
            await sending
        finally:
            await stop(sending)


async def stop(task: asyncio.Task[object]) -> None:
    """End a task whose outcome no longer matters."""
    task.cancel()
    task.add_done_callback(_ignore_exception)
    await asyncio.wait([task])


def _ignore_exception(task: asyncio.Task[object]) -> None:
    """Retrieve the exception, so that asyncio does not log it."""
    if not task.cancelled():
        task.exception()
