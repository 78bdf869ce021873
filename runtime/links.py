"""How the guest reaches the host. Each link blocks until the host speaks.

A snapshot is always taken inside that wait, so a restored guest wakes up here.
"""

import ctypes
import os
import socket
import struct
import time
from typing import Protocol

from agent_sandbox._protocol.connection import AF_VSOCK, Peer

# Spelled out, because Pythons that are built for old systems cannot make a vsock address.
_HOST_CID, _HOST_PORT = 2, 5000
_HOST_ADDRESS = struct.pack("HxxII4x", AF_VSOCK, _HOST_PORT, _HOST_CID)
_libc = ctypes.CDLL(None)
_FIRST_READ = 4096


class Link(Protocol):
    def __call__(self) -> tuple[Peer, bytes]: ...


class Pipes:
    """Standard input and output as one socket, where a container engine gives no real one."""

    family = socket.AF_UNSPEC

    def __init__(self) -> None:
        self.write_fd = os.dup(1)
        os.dup2(2, 1)  # a stray print must not land in the channel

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
    def __init__(self, host: Peer) -> None:
        self._host = host

    def __call__(self) -> tuple[Peer, bytes]:
        self._host.setblocking(True)
        if not (data := self._host.recv(_FIRST_READ)):
            raise SystemExit("the host has gone")
        return self._host, data


class VsockLink:
    """The guest dials, because Firecracker resets a connection made to it right after a restore."""

    def __init__(self) -> None:
        self._host: socket.socket | None = None

    def __call__(self) -> tuple[socket.socket, bytes]:
        while True:
            redialling = self._host is None
            try:
                if self._host is None:
                    self._host = socket.socket(AF_VSOCK)
                    if _libc.connect(self._host.fileno(), _HOST_ADDRESS, len(_HOST_ADDRESS)):
                        raise ConnectionError
                self._host.setblocking(True)
                if data := self._host.recv(_FIRST_READ):
                    return self._host, data
            except OSError:
                if redialling:
                    time.sleep(0.005)
            if self._host is not None:
                self._host.close()
            self._host = None
