"""Lets the application reach a port in the guest, through a port on the host's loopback."""

import asyncio
from contextlib import suppress

from agent_sandbox._bridge import in_background
from agent_sandbox._client.guest import ANSWER_SECONDS, GuestRefused, answer, deadline
from agent_sandbox._config import arguments
from agent_sandbox._errors import SandboxError
from agent_sandbox._protocol.splice import splice
from agent_sandbox._sandbox.session import Session

# Any local program may connect, and must not be able to use up the channel's streams.
MAX_CONNECTIONS = 256


class Forwards:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._host_ports: dict[int, int] = {}
        self._connections: set[asyncio.Task[None]] = set()
        self._turn = asyncio.Lock()

    async def open(self, given: object) -> int:
        port = arguments.port(given)
        async with self._turn:
            await self._session.guest()
            if port not in self._host_ports:
                opening = self._session.audit_log.operation("transfer", kind="forward", port=port)
                async with opening as recorded:
                    self._host_ports[port] = await in_background(self._listen(port))
                    recorded["host_port"] = self._host_ports[port]
        return self._host_ports[port]

    async def _listen(self, port: int) -> int:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            if len(self._connections) >= MAX_CONNECTIONS:
                writer.close()
                return
            self._connections.add(task := in_background(self._carry(port, reader, writer)))
            task.add_done_callback(self._connections.discard)
            task.add_done_callback(lambda _: writer.close())

        server = await asyncio.start_server(accept, "127.0.0.1", 0)
        self._session.resources.callback(self._stop, server)
        self._session.has_forwards = True
        if self._session.closed:
            self._stop(server)
            self._session.check_open()
        host_port: int = server.sockets[0].getsockname()[1]
        return host_port

    async def _carry(
        self, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with suppress(GuestRefused, SandboxError):  # the client sees its connection close
            guest = await self._session.guest()
            async with (
                self._session.audit_log.operation("transfer", kind="connection", port=port),
                guest.request("connect", port=port) as stream,
            ):
                async with deadline(ANSWER_SECONDS):
                    await answer(stream)
                await splice(stream, reader, writer)

    def _stop(self, server: asyncio.Server) -> None:
        server.close()
        for connection in self._connections:
            connection.cancel()
