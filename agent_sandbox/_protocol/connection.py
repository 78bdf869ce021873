"""Moves bytes over a socket without owning it, which asyncio's transports cannot do."""

import asyncio
import errno
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

AF_VSOCK = 40  # not every build of Python has the name
SEND_BYTES = 1024 * 1024
# Recent kernels split a larger vsock packet over several buffers, which Firecracker before 1.14
# can pass on twice (upstream's #5485).
_VSOCK_SEND_BYTES = 30_000
_TRY_AGAIN = (errno.EAGAIN, errno.EWOULDBLOCK, errno.ENOMEM, errno.ENOBUFS)


class Peer(Protocol):
    """A socket, or what acts like one. If it writes to another descriptor, that is `write_fd`."""

    @property
    def family(self) -> int: ...
    def fileno(self) -> int: ...
    def setblocking(self, blocking: bool, /) -> None: ...
    def recv(self, size: int, /) -> bytes: ...
    def send(self, data: memoryview, /) -> int: ...
    def shutdown(self, how: int, /) -> None: ...


class Connection:
    def __init__(
        self,
        peer: Peer,
        on_data: Callable[[bytes], None],
        on_room: Callable[[], None],
        on_end: Callable[[], None],
        max_read: int,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._peer = peer
        self._write_fd: int = getattr(peer, "write_fd", peer.fileno())
        self._on_data, self._on_room, self._on_end = on_data, on_room, on_end
        self._outbox = bytearray()
        self._flush_due = self._waiting_for_room = self._stopped = False
        # A small message must not cost a large allocation, so reads grow only while they fill up.
        self._read_bytes, self._max_read = 4096, max_read
        self._send_bytes = _VSOCK_SEND_BYTES if peer.family == AF_VSOCK else SEND_BYTES
        peer.setblocking(False)
        self._loop.add_reader(peer.fileno(), self._read)

    @property
    def queued(self) -> int:
        return len(self._outbox)

    def write(self, data: bytes | bytearray, *, urgent: bool = True) -> None:
        # Frames written in one turn of the loop leave together: each wake-up of a guest is dear.
        if urgent and not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)
        self._outbox += data

    def flush_and_block(self) -> None:
        self._peer.setblocking(True)
        while self._outbox:
            self._send_some()

    def stop(self) -> None:
        self._stopped = True
        self._loop.remove_reader(self._peer.fileno())
        self._wait_for_room(False)

    def _read(self) -> None:
        try:
            data = self._peer.recv(self._read_bytes)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._on_end()
            return
        self._read_bytes = min(self._max_read, max(4096, 16 * len(data)))
        self._on_data(data)

    def _flush(self) -> None:
        self._flush_due = False
        if self._stopped:
            return
        try:
            while self._outbox:
                self._send_some()
        except OSError as error:
            if error.errno not in _TRY_AGAIN:
                self._outbox.clear()
                with suppress(OSError):  # the reader reports the end, after what is left to read
                    self._peer.shutdown(socket.SHUT_RDWR)
        self._wait_for_room(bool(self._outbox))
        self._on_room()

    def _send_some(self) -> None:
        with memoryview(self._outbox) as whole, whole[: self._send_bytes] as piece:
            sent = self._peer.send(piece)
        del self._outbox[:sent]

    def _wait_for_room(self, wanted: bool) -> None:
        if wanted and not self._waiting_for_room:
            self._loop.add_writer(self._write_fd, self._flush)
        elif self._waiting_for_room and not wanted:
            self._loop.remove_writer(self._write_fd)
        self._waiting_for_room = wanted
