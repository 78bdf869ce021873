"""Serves the streams that a guest opens: lookups, connections and pip's requests."""

import asyncio
import logging
import re
from typing import TYPE_CHECKING

from agent_sandbox._bridge import in_background, in_thread
from agent_sandbox._errors import SandboxError
from agent_sandbox._gateway.access import Access, Blocked, Unreachable
from agent_sandbox._gateway.pacing import Pace
from agent_sandbox._gateway.reports import Attempt, Log, Reports
from agent_sandbox._gateway.wires import GuestWire
from agent_sandbox._policy import Policy
from agent_sandbox._policy.addresses import literal
from agent_sandbox._policy.network import canonical_host
from agent_sandbox._policy.secrets import placeholder
from agent_sandbox._protocol.frames import Note, ProtocolError
from agent_sandbox._protocol.stream import ChannelBroken, Stream, StreamClosed

if TYPE_CHECKING:
    from agent_sandbox._gateway.authority import Authority
    from agent_sandbox._gateway.connections import Connections
    from agent_sandbox._gateway.index.service import Index

logger = logging.getLogger("agent_sandbox")

_FAILED_IN_THE_GUEST = re.compile(
    r"Network is unreachable|ENETUNREACH|Connection refused|ECONNREFUSED|Couldn't connect to"
    r"|Could not connect to|Failed to connect to|All connection attempts failed"
)
_MAX_ENTRIES_TOLD = 10


class Gateway:
    """One sandbox's. What only some policies need is imported and made when one does."""

    def __init__(self, policy: Policy, log: Log) -> None:
        self.authority: Authority | None = None
        self._policy, self._access, self._reports = policy, Access(policy), Reports(log)
        bytes_a_second = policy.bandwidth_kbps and policy.bandwidth_kbps * 1000 / 8
        self._paces = Pace(bytes_a_second), Pace(bytes_a_second)
        self._connections: Connections | None = None
        self._index: Index | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def environment(self) -> dict[str, str]:
        return {name: placeholder(name) for name in self._policy.secrets}

    async def guest_settings(self) -> Note | None:
        """What the guest needs before its clients can work. It is told no more of the policy."""
        if not self._access.rules:
            return None
        # The guest never looks these up, so it listens for them from the start.
        fixed = {
            ("127.0.0.1" if rule.host == "localhost" else rule.host, port): rule.host
            for rule in sorted(self._access.rules, key=lambda rule: rule.host != "localhost")
            if rule.host == "localhost" or literal(rule.host)
            for port in rule.ports
        }
        return {
            "listen": [[address, port, host] for (address, port), host in fixed.items()],
            "certificates": await in_thread(self._prepare_connections),
        }

    def accept(self, stream: Stream) -> None:
        self._tasks.add(task := in_background(self._serve(stream)))
        stream.on_peer_close = task.cancel
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: stream.close())

    def notes(self, output: str) -> list[str]:
        """What the model should know of the network since it was last told."""
        notes = self._reports.take_notes()
        # An address or a port that is not allowed fails in the guest's kernel, unseen by us.
        entries = self._policy.network[:_MAX_ENTRIES_TOLD]
        if entries and not notes and _FAILED_IN_THE_GUEST.search(output[-2000:]):
            more = ", and others" if entries != self._policy.network else ""
            notes.append(f"Outside itself, the sandbox reaches only {', '.join(entries)}{more}.")
        return notes

    async def close(self) -> None:
        if tasks := [*self._tasks]:
            for task in tasks:
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(tasks)
        if self._index is not None:
            await self._index.close()

    def _prepare_connections(self) -> str:
        """Returns the certificates that the guest must trust."""
        from agent_sandbox._gateway import trust
        from agent_sandbox._gateway.authority import Authority
        from agent_sandbox._gateway.connections import Connections

        self.authority = self.authority or Authority()
        self._connections = self._connections or Connections(
            self._policy, self._access, self.authority
        )
        passes_tls_on = any(rule.is_plain_tcp for rule in self._access.rules)
        more = trust.certificates_that_guests_lack() if passes_tls_on else ""
        return self.authority.certificate + more

    async def _serve(self, stream: Stream) -> None:
        try:
            wants_packages, host, port = _read_request(await stream.receive_note())
            if wants_packages:
                await self._serve_packages(GuestWire(stream, *self._paces))
            else:
                await self._serve_host(stream, host, port)
        except (ProtocolError, StreamClosed, ChannelBroken, OSError, SandboxError):
            pass  # the guest sees its connection end
        except Exception as error:  # only the kind is logged: the message might quote a secret
            logger.error("The gateway dropped a connection after a %s.", type(error).__name__)

    async def _serve_host(self, stream: Stream, host: str | None, port: int | None) -> None:
        attempt = Attempt(self._reports, host or "a malformed name", port)
        try:
            if host is None:
                raise Blocked("no host has such a name")
            ports = self._access.ports_of(host)
            if port is None:
                stream.write_note({"ports": ports})
                await stream.drain()
            elif self._connections is not None:
                await self._connections.carry(GuestWire(stream, *self._paces), attempt)
        except (Blocked, Unreachable) as error:
            await attempt.failed(error)

    async def _serve_packages(self, wire: GuestWire) -> None:
        from agent_sandbox._gateway.index.service import Index

        self._index = self._index or Index(self._policy)
        await self._index.serve(wire, Attempt(self._reports, "the package index"))


def _read_request(request: Note) -> tuple[bool, str | None, int | None]:
    """Only this is kept: a padded note takes twenty times its size once it is parsed."""
    name, port = request.get("host"), request.get("port")
    return (
        request.get("op") == "packages",
        canonical_host(name[:256]) if isinstance(name, str) else None,
        port if type(port) is int and 0 < port < 65536 else None,
    )
