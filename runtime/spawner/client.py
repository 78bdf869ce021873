"""The guest program's end of the spawner."""

import asyncio
import marshal
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ..layout import USER_ID
from . import main
from .main import EXIT, NO_PROCESS, NUMBER, RECEIPT

_CONTINUE_SECONDS = 0.1
_READ_BYTES = 512 * EXIT.size


class Launch(NamedTuple):
    argv: list[str]
    executable: str | None
    cwd: str
    env: dict[str, str]
    mark: int


class SpawnerDied(Exception):
    """It had the request, so the command may have started."""


class Spawner:
    def __init__(self, on_exit: Callable[[int, int], None]) -> None:
        """`on_exit` gets a command's process id and wait status. Raises OSError."""
        self.has_started = False
        self._on_exit = on_exit
        self._requests, its_requests = socket.socketpair()
        self._exits, its_exits = socket.socketpair()
        with its_requests, its_exits:
            # A new Python takes less than half of the memory that a fork of this one would.
            process = subprocess.Popen(
                [sys.executable, "-IS", main.__file__, str(USER_ID)],
                executable="/proc/self/exe",  # `allow_programs` may have hidden its usual path.
                stdin=its_requests.fileno(),
                stdout=its_exits.fileno(),
                stderr=subprocess.DEVNULL,
            )
        process.returncode = 0  # `Processes` waits for every child, so Popen must not.
        self.pid = process.pid
        self._requests.settimeout(_CONTINUE_SECONDS)
        self._exits.setblocking(False)
        asyncio.get_running_loop().add_reader(self._exits, self._read_exits)

    @property
    def has_ended(self) -> bool:
        return self._requests.fileno() < 0

    def spawn(self, launch: Launch, stdio: tuple[int, int, int]) -> int | None:
        """Returns the process id, or None if nothing has started."""
        if not self.has_started:
            return None
        request = marshal.dumps(tuple(launch))
        try:
            socket.send_fds(self._requests, [NUMBER.pack(len(request))], stdio)
            self._requests.sendall(request)
        except OSError:
            # It must not take the next request for the rest of this one.
            self._requests.close()
            return None
        if not self._receive(len(RECEIPT)):
            return None
        reply = self._receive(NUMBER.size)
        if not reply:
            raise SpawnerDied
        (pid,) = NUMBER.unpack(reply)
        return None if pid == NO_PROCESS else int(pid)

    def _receive(self, size: int) -> bytes:
        """Empty if the spawner has ended."""
        while True:
            try:
                return self._requests.recv(size)
            except TimeoutError:
                os.kill(self.pid, signal.SIGCONT)  # The code may have stopped it.
            except ConnectionResetError:
                return b""

    def _read_exits(self) -> None:
        with suppress(BlockingIOError):
            exits = self._exits.recv(_READ_BYTES)
            for pid, status in EXIT.iter_unpack(exits):
                self.has_started = True
                self._on_exit(pid, status)
            if not exits:
                # Its children are now the guest program's to wait for.
                asyncio.get_running_loop().remove_reader(self._exits)
                self._exits.close()
                self._requests.close()
