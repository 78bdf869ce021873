"""`allow_root`: starts the commands that the code gives to `sudo`.

gVisor ignores a program's setuid bit, so the usual sudo cannot work there. Ours hands its command
and its standard streams to this program, which is root already.
"""

import asyncio
import json
import os
import pwd
import socket
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from .calls.reports import shell_status, why_not_started
from .calls.starting import exit_code_for
from .layout import PRIVATE
from .pipes import wait_until_readable
from .processes import Child, Processes

_SOCKET = f"{PRIVATE}/sudo"
_COMMAND = "/usr/local/bin/sudo"
_READ_BYTES = 65536


class Sudo:
    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(_SOCKET)
        self._listener.listen()
        self._listener.setblocking(False)
        os.chmod(_SOCKET, 0o666)
        self._loop.add_reader(self._listener, self._accept)
        os.makedirs("/root", 0o700, exist_ok=True)
        _install_command()

    def _accept(self) -> None:
        with suppress(OSError):
            client, _ = self._listener.accept()
            client.setblocking(False)
            task = self._loop.create_task(self._serve(client))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _serve(self, client: socket.socket) -> None:
        with client, suppress(OSError, ValueError, LookupError):
            with ExitStack() as streams:
                await wait_until_readable(client.fileno())
                request, fds, _, _ = socket.recv_fds(client, _READ_BYTES, 3)
                for fd in fds:
                    streams.callback(os.close, fd)
                while not request.endswith(b"\n"):
                    request += await self._loop.sock_recv(client, _READ_BYTES) or b"\n"
                try:
                    child = self._start(json.loads(request), (fds[0], fds[1], fds[2]))
                except OSError as error:
                    reply = [exit_code_for(error), why_not_started(error).decode()]
                    client.send(json.dumps(reply).encode())
                    return
            client.send(json.dumps([await self._wait_for(child, client), ""]).encode())

    def _start(self, request: dict[str, Any], stdio: tuple[int, int, int]) -> Child:
        return self._processes.start(
            request["argv"],
            cwd=request["cwd"],
            # With the caller's mark, it is ended along with the call that started it.
            mark=request["mark"],
            env=request["env"],
            stdio=stdio,
            is_interpreter=False,
            user=pwd.getpwnam(request["user"]),
        )

    async def _wait_for(self, child: Child, client: socket.socket) -> int:
        """Each byte from the client is a signal to pass on."""

        async def pass_on_signals() -> None:
            with suppress(OSError):
                while numbers := await self._loop.sock_recv(client, _READ_BYTES):
                    for number in numbers:
                        os.killpg(child.pid, number)

        passing_on = self._loop.create_task(pass_on_signals())
        await asyncio.wait([child.exited])
        passing_on.cancel()
        await asyncio.wait([passing_on])
        return shell_status(child.exited.result())


def _install_command() -> None:
    source = Path(__file__).with_name("sudo.py").read_text()
    os.makedirs(os.path.dirname(_COMMAND), exist_ok=True)
    Path(_COMMAND).write_text(f"#!{sys.executable} -IS\n{source}")
    os.chmod(_COMMAND, 0o755)
