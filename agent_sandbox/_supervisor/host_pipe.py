"""The supervisor's end of the pipe from its host process."""

import os
from contextlib import suppress

from agent_sandbox._protocol.codec import decode_message
from agent_sandbox._supervisor.messages import (
    AddCleanupCommand,
    HostMessage,
    RemoveCleanupCommand,
    StopSupervisor,
    WatchControlSocket,
)

_READ_BYTES = 65536


class HostPipe:
    """Reads the pipe, and remembers what the host process has asked for."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.is_open = True
        self.cleanup_commands: dict[str, AddCleanupCommand] = {}
        self.host_pid: int | None = None
        """Known once the host process wants a process supervised."""
        self._partial_line = b""

    def read(self) -> None:
        """Wait for more. A line that the host process died in the middle of is never used."""
        data = os.read(self.fd, _READ_BYTES)
        if not data:
            self.is_open = False
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            self._handle(decode_message(line, HostMessage))

    def drain(self) -> None:
        """Read what is left, without waiting. This does not work on Windows."""
        os.set_blocking(self.fd, False)
        with suppress(BlockingIOError):
            while self.is_open:
                self.read()

    def _handle(self, message: HostMessage) -> None:
        match message:
            case AddCleanupCommand():
                self.cleanup_commands[message.name] = message
            case RemoveCleanupCommand():
                self.cleanup_commands.pop(message.name, None)
            case WatchControlSocket():
                self.host_pid = message.host_pid
            case StopSupervisor():
                self.is_open = False
