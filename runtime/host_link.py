"""How the guest reaches the host. Each link blocks until the host sends something.

A snapshot is always taken inside that wait, so a restored guest wakes up here.
"""

import ctypes
import os
import socket
import struct
import time
from typing import Protocol

from agent_sandbox._protocol.byte_stream import AF_VSOCK, SocketLike

_HOST_CID = 2
_HOST_PORT = 5000
# It is packed here because Pythons that are built for old systems cannot make a vsock address.
_HOST_ADDRESS = struct.pack("HxxII4x", AF_VSOCK, _HOST_PORT, _HOST_CID)
_libc = ctypes.CDLL(None)
_FIRST_READ_BYTES = 4096


class HostLink(Protocol):
    def __call__(self) -> tuple[SocketLike, bytes]: ...


class Pipes:
    """Standard input and output as one socket, where a container engine gives no real one."""

    family = socket.AF_UNSPEC

    def __init__(self) -> None:
        self.write_fd = os.dup(1)
        os.dup2(2, 1)  # A stray print must not land in the channel.

    def fileno(self) -> int:
        return 0

    def setblocking(self, blocking: bool) -> None:
        for fd in (0, self.write_fd):
            os.set_blocking(fd, blocking)

    def recv(self, size: int) -> bytes:
        return os.read(0, size)

    def send(self, data: memoryview) -> int:
        return os.write(self.write_fd, data)

    def shutdown(self, how: int) -> None:
        raise SystemExit("the host has gone")


class StdioLink:
    def __init__(self, host: SocketLike) -> None:
        self._host = host

    def __call__(self) -> tuple[SocketLike, bytes]:
        self._host.setblocking(True)
        data = self._host.recv(_FIRST_READ_BYTES)
        if not data:
            raise SystemExit("the host has gone")
        return self._host, data


class VsockLink:
    """The guest connects, since Firecracker resets a connection made to it just after a restore."""

    def __init__(self) -> None:
        self._host: socket.socket | None = None

    def __call__(self) -> tuple[socket.socket, bytes]:
        while True:
            is_new_connection = self._host is None
            try:
                if self._host is None:
                    self._host = socket.socket(AF_VSOCK)
                    if _libc.connect(self._host.fileno(), _HOST_ADDRESS, len(_HOST_ADDRESS)):
                        raise ConnectionError
                self._host.setblocking(True)
                data = self._host.recv(_FIRST_READ_BYTES)
                if data:
                    return self._host, data
            except OSError:
                if is_new_connection:
                    time.sleep(0.005)
            if self._host is not None:
                self._host.close()
            self._host = None
