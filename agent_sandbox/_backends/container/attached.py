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

from agent_sandbox._supervisor.client import DETACHED, Exit, supervisor

_READ_BYTES = 256 * 1024
_MAX_LOG_BYTES = 8192
_MAX_REMOVAL_ATTEMPTS = 5
_SECONDS_BETWEEN_REMOVALS = 2
_REMOVAL_TIMEOUT_SECONDS = 60
_COPIER_TIMEOUT_SECONDS = 2


class AttachedContainer:
    """Threads do the copying, since on Windows a pipe cannot be polled nor a socket inherited."""

    def __init__(
        self,
        name: str,
        argv: Sequence[str],
        remove_argv: Sequence[str],
        channel: socket.socket,
        cwd: Path,
    ) -> None:
        """Podman leaves a file named `oom` in `cwd` when a container runs out of memory."""
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[Exit] = self._loop.create_future()
        self.on_memory_pressure: Callable[[], object] = lambda: None
        self._name = name
        self._remove_argv = remove_argv
        self._channel = channel
        self._log = b""
        self._should_end = threading.Event()
        self._supervisor = supervisor()
        self._supervisor.add_cleanup_command(name, remove_argv)
        pipe = subprocess.PIPE
        self._client = subprocess.Popen(
            argv, bufsize=0, cwd=cwd, stdin=pipe, stdout=pipe, stderr=pipe, **DETACHED
        )
        self._copiers = [
            _start_thread(self._copy_to_guest, self._client.stdin),
            _start_thread(self._copy_from_guest, self._client.stdout),
            _start_thread(self._copy_log, self._client.stderr),
        ]
        _start_thread(self._clean_up_at_end)

    def kill(self) -> None:
        self._should_end.set()

    def _copy_to_guest(self, pipe: IO[bytes]) -> None:
        with pipe, suppress(OSError):
            while data := self._channel.recv(_READ_BYTES):
                while data:
                    written = pipe.write(data)
                    data = data[written:]

    def _copy_from_guest(self, pipe: IO[bytes]) -> None:
        with pipe:
            while data := os.read(pipe.fileno(), _READ_BYTES):
                with suppress(OSError):  # Keep reading, or the engine would block and never end.
                    self._channel.sendall(data)
        self._should_end.set()

    def _copy_log(self, pipe: IO[bytes]) -> None:
        with pipe:
            while data := os.read(pipe.fileno(), _READ_BYTES):
                self._log = (self._log + data)[-_MAX_LOG_BYTES:]

    def _clean_up_at_end(self) -> None:
        self._should_end.wait()
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        if self._remove_and_wait():
            self._supervisor.remove_cleanup_command(self._name)
        for copier in self._copiers:
            copier.join(_COPIER_TIMEOUT_SECONDS)
        self._channel.close()
        outcome = Exit(exit_code=self._client.returncode, log=self._log.decode(errors="replace"))
        self._loop.call_soon_threadsafe(self.exited.set_result, outcome)

    def _remove_and_wait(self) -> bool:
        """Return whether the container is known to be gone.

        The removal is repeated while the engine's client runs, since that may not have made the
        container yet.
        """
        for _ in range(_MAX_REMOVAL_ATTEMPTS):
            is_removed = self._remove()
            with suppress(subprocess.TimeoutExpired):
                exit_code = self._client.wait(_SECONDS_BETWEEN_REMOVALS)
                # A client that was not killed has removed the container itself.
                return is_removed or exit_code == 0
        self._client.kill()
        self._client.wait()
        return False

    def _remove(self) -> bool:
        try:
            done = subprocess.run(
                self._remove_argv, input=b"", capture_output=True, timeout=_REMOVAL_TIMEOUT_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired):
            return False
        # Docker has no exit code of its own for a container that is already gone.
        return done.returncode == 0 or b"no such container" in (done.stderr + done.stdout).lower()


def _start_thread(job: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=job, args=arguments, name="agent-sandbox-engine", daemon=True)
    thread.start()
    return thread
