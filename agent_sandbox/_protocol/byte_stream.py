"""The byte stream that a backend hands over, and its usual form: a socket."""

import asyncio
import errno
import socket
from contextlib import suppress
from typing import Protocol

AF_VSOCK = 40  # Not every build of Python has the name.
SEND_BYTES = 1024 * 1024
# Recent kernels split a larger vsock packet over several buffers, which Firecracker before 1.14
# can pass on twice (upstream's #5485).
_VSOCK_SEND_BYTES = 30_000
_MIN_READ_BYTES = 4096
_TRY_AGAIN = (errno.EAGAIN, errno.EWOULDBLOCK, errno.ENOMEM, errno.ENOBUFS)


class Receiver(Protocol):
    """Whoever reads a byte stream. The names are those of `asyncio.Protocol`."""

    max_read_bytes: int

    def data_received(self, data: bytes) -> None: ...
    def resume_writing(self) -> None: ...
    def connection_lost(self) -> None: ...


class ByteStream(Protocol):
    """Ordered, reliable bytes in both directions. Its methods run on the event loop."""

    def attach(self, receiver: Receiver) -> None:
        """Start passing what arrives to `receiver`."""

    def detach(self) -> None:
        """Stop reading, and drop what is unsent. It can be attached again."""

    def write(self, data: bytes | bytearray, *, urgent: bool = True) -> None:
        """Queue bytes. Those that are not urgent may wait for the next that are."""

    @property
    def queued_bytes(self) -> int: ...


class SocketLike(Protocol):
    """A socket, or what acts like one. If it writes to another descriptor, that is `write_fd`."""

    @property
    def family(self) -> int: ...
    def fileno(self) -> int: ...
    def setblocking(self, blocking: bool, /) -> None: ...
    def recv(self, size: int, /) -> bytes: ...
    def send(self, data: memoryview, /) -> int: ...
    def shutdown(self, how: int, /) -> None: ...


class SocketStream:
    """Moves bytes over a socket without owning it, which asyncio's transports cannot do."""

    def __init__(self, sock: SocketLike) -> None:
        self.socket = sock
        self._loop = asyncio.get_running_loop()
        self._write_fd: int = getattr(sock, "write_fd", sock.fileno())
        self._receiver: Receiver | None = None
        self._outbox = bytearray()
        self._flush_is_scheduled = False
        self._is_waiting_to_write = False
        self._read_bytes = _MIN_READ_BYTES
        self._send_bytes = _VSOCK_SEND_BYTES if sock.family == AF_VSOCK else SEND_BYTES

    @property
    def queued_bytes(self) -> int:
        return len(self._outbox)

    def attach(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self.socket.setblocking(False)
        self._loop.add_reader(self.socket.fileno(), self._read, receiver)

    def detach(self) -> None:
        self._receiver = None
        self._outbox.clear()
        self._loop.remove_reader(self.socket.fileno())
        self._set_waiting_to_write(False)

    def write(self, data: bytes | bytearray, *, urgent: bool = True) -> None:
        # Frames written in one pass of the loop leave together: each wake-up of a guest is costly.
        if urgent and not self._flush_is_scheduled:
            self._flush_is_scheduled = True
            self._loop.call_soon(self._flush)
        self._outbox += data

    def flush_and_block(self) -> None:
        """Send all that is queued, and leave the socket in blocking mode."""
        self.socket.setblocking(True)
        while self._outbox:
            self._send_some()

    def _read(self, receiver: Receiver) -> None:
        try:
            data = self.socket.recv(self._read_bytes)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            receiver.connection_lost()
            return
        # A small message must not cost a large allocation, so reads grow only while they fill up.
        wanted = max(_MIN_READ_BYTES, 16 * len(data))
        self._read_bytes = min(wanted, receiver.max_read_bytes)
        receiver.data_received(data)

    def _flush(self) -> None:
        self._flush_is_scheduled = False
        if self._receiver is None:
            return
        try:
            while self._outbox:
                self._send_some()
        except OSError as error:
            if error.errno not in _TRY_AGAIN:
                self._outbox.clear()
                # The reader reports the end, after whatever is left to read.
                with suppress(OSError):
                    self.socket.shutdown(socket.SHUT_RDWR)
        self._set_waiting_to_write(bool(self._outbox))
        self._receiver.resume_writing()

    def _send_some(self) -> None:
        with memoryview(self._outbox) as whole, whole[: self._send_bytes] as piece:
            sent = self.socket.send(piece)
        del self._outbox[:sent]

    def _set_waiting_to_write(self, waiting: bool) -> None:
        if waiting and not self._is_waiting_to_write:
            self._loop.add_writer(self._write_fd, self._flush)
        elif self._is_waiting_to_write and not waiting:
            self._loop.remove_writer(self._write_fd)
        self._is_waiting_to_write = waiting
