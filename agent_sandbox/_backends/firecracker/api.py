"""Firecracker's HTTP API. Only what both 1.12 and 1.16 have may be used."""

import asyncio
import json
import socket

import h11

from agent_sandbox._backends.base import MachineFailed

_NO_CONTENT = 204
_READ_BYTES = 4096
_MAX_ERROR_BYTES = 1000


class Api:
    """This uses h11 alone, since a full client's first request would slow a restore down."""

    def __init__(self, socket_path: str) -> None:
        self._path = socket_path

    async def call(self, method: str, path: str, **body: object) -> None:
        try:
            with socket.socket(socket.AF_UNIX) as vmm:
                vmm.setblocking(False)
                vmm.connect(self._path)
                failure = await _exchange(vmm, method, path, json.dumps(body).encode())
        except (OSError, h11.ProtocolError) as error:
            failure = repr(error)
        if failure is not None:
            raise MachineFailed(f"{method} {path}: {failure}")


async def _exchange(vmm: socket.socket, method: str, path: str, body: bytes) -> str | None:
    """Send one request. Return None if it succeeded, and otherwise the body of the error."""
    loop = asyncio.get_running_loop()
    http = h11.Connection(h11.CLIENT)
    headers = [("Host", "localhost"), ("Content-Length", str(len(body)))]
    head = http.send(h11.Request(method=method, target=path, headers=headers))
    await loop.sock_sendall(vmm, head + body)
    while True:
        event = http.next_event()
        if event is h11.NEED_DATA:
            http.receive_data(await loop.sock_recv(vmm, _READ_BYTES))
        elif isinstance(event, h11.Data):
            return event.data[:_MAX_ERROR_BYTES].decode(errors="replace")
        elif not isinstance(event, h11.Response):
            return ""
        elif event.status_code == _NO_CONTENT:
            return None
