"""One `run` of the engine, whose standard input and output are joined to a socket."""

import asyncio
import os
import socket
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from agent_sandbox._provision.tools import ToolFailed, run_tool
from agent_sandbox._supervisor.client import Exit
from agent_sandbox._supervisor.janitor import DETACHED, janitor

_READ_BYTES = 256 * 1024
_LOG_BYTES = 8192
_REMOVALS, _SECONDS_BETWEEN_REMOVALS, _REMOVAL_SECONDS = 5, 2, 60


class Attached:
    """Threads do the copying, since on Windows a pipe cannot be polled nor a socket inherited."""

    def __init__(
        self,
        name: str,
        argv: Sequence[str],
        removal: Sequence[str],
        channel: socket.socket,
        cwd: Path,
    ) -> None:
        """Podman leaves a file named `oom` in `cwd` when a container runs out of memory."""
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[Exit] = self._loop.create_future()
        self.on_memory_pressure: Callable[[], object] = lambda: None
        self._name, self._removal, self._channel = name, removal, channel
        self._log, self._ending = b"", threading.Event()
        self._janitor = janitor()
        self._janitor.leave(name, removal)
        pipe = subprocess.PIPE
        self._client = subprocess.Popen(
            argv, bufsize=0, cwd=cwd, stdin=pipe, stdout=pipe, stderr=pipe, **DETACHED
        )
        self._copiers = [
            _thread(self._to_guest, self._client.stdin),
            _thread(self._from_guest, self._client.stdout),
            _thread(self._keep_log, self._client.stderr),
        ]
        _thread(self._see_to_the_end)

    def kill(self) -> None:
        self._ending.set()

    def _to_guest(self, pipe: IO[bytes]) -> None:
        with pipe, suppress(OSError):
            while data := self._channel.recv(_READ_BYTES):
                while data:
                    data = data[pipe.write(data) :]

    def _from_guest(self, pipe: IO[bytes]) -> None:
        with pipe:
            while data := os.read(pipe.fileno(), _READ_BYTES):
                with suppress(OSError):  # read on, or the engine would block instead of ending
                    self._channel.sendall(data)
        self._ending.set()

    def _keep_log(self, pipe: IO[bytes]) -> None:
        with pipe:
            while data := os.read(pipe.fileno(), _READ_BYTES):
                self._log = (self._log + data)[-_LOG_BYTES:]

    def _see_to_the_end(self) -> None:
        self._ending.wait()
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        if self._remove():
            self._janitor.leave(self._name, None)
        for copier in self._copiers:
            copier.join(_SECONDS_BETWEEN_REMOVALS)
        self._channel.close()
        ended = Exit(self._client.returncode, self._log.decode(errors="replace"))
        self._loop.call_soon_threadsafe(self.exited.set_result, ended)

    def _remove(self) -> bool:
        """Again while the client runs, since it may not have made the container yet."""
        for _ in range(_REMOVALS):
            try:
                run_tool(*self._removal, timeout=_REMOVAL_SECONDS)
                removed = True
            except ToolFailed as error:
                removed = "no such container" in str(error).lower()
            with suppress(subprocess.TimeoutExpired):
                # A client that was not killed has removed the container itself.
                return self._client.wait(_SECONDS_BETWEEN_REMOVALS) == 0 or removed
        self._client.kill()
        self._client.wait()
        return False


def _thread(job: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=job, args=arguments, name="agent-sandbox-engine", daemon=True)
    thread.start()
    return thread
