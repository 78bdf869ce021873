"""Lets the application reach a port in the guest, through a port on the host's loopback."""

import asyncio
from contextlib import suppress
from functools import partial

from agent_sandbox._bridge import in_background
from agent_sandbox._client.deadlines import ANSWER_SECONDS, deadline
from agent_sandbox._client.guest import GuestRefused, receive_reply
from agent_sandbox._config import arguments
from agent_sandbox._errors import SandboxError
from agent_sandbox._protocol.messages import Connect, Done
from agent_sandbox._protocol.splice import splice
from agent_sandbox._sandbox.session import Session

# Any local program may connect, and must not be able to use up the channel's streams.
MAX_CONNECTIONS = 256


class Forwards:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._host_ports: dict[int, int] = {}
        self._connections: set[asyncio.Task[None]] = set()
        self._lock = asyncio.Lock()

    async def open(self, given_port: object) -> int:
        port = arguments.port(given_port)
        audit_log = self._session.audit_log
        async with self._lock, self._session.use():
            if port not in self._host_ports:
                async with audit_log.operation("transfer", kind="forward", port=port) as recorded:
                    # In the background, so that connections do not inherit this call's context.
                    self._host_ports[port] = await in_background(self._listen(port))
                    recorded["host_port"] = self._host_ports[port]
        return self._host_ports[port]

    async def _listen(self, port: int) -> int:
        session = self._session
        server = await asyncio.start_server(partial(self._accept, port), "127.0.0.1", 0)
        if session.is_closed:
            self._stop(server)
            session.check_open()
        session.on_close(partial(self._stop, server))
        session.activity.start_listening()
        host_port: int = server.sockets[0].getsockname()[1]
        return host_port

    def _accept(
        self, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        if len(self._connections) >= MAX_CONNECTIONS:
            writer.close()
            return
        task = in_background(self._relay(port, reader, writer))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)
        task.add_done_callback(lambda _: writer.close())

    async def _relay(
        self, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        # After any of these, the client sees its connection close.
        with suppress(GuestRefused, SandboxError):
            guest = await self._session.guest()
            async with (
                self._session.audit_log.operation("transfer", kind="connection", port=port),
                guest.request(Connect(port=port)) as stream,
            ):
                async with deadline(ANSWER_SECONDS, guest.machine.outages):
                    await receive_reply(stream, Done)
                await splice(stream, reader, writer)

    def _stop(self, server: asyncio.Server) -> None:
        server.close()
        for connection in self._connections:
            connection.cancel()
