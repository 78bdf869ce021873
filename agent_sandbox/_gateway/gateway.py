"""Serves the streams that a guest opens: lookups, connections and its installers' requests."""

import asyncio
import logging
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from agent_sandbox._bridge import in_background, in_thread
from agent_sandbox._errors import SandboxError
from agent_sandbox._gateway.access import Access, Blocked, Unreachable
from agent_sandbox._gateway.credentials import Credentials
from agent_sandbox._gateway.rate_limit import RateLimiter
from agent_sandbox._gateway.reports import Attempt, Log, Reports
from agent_sandbox._gateway.streams import GuestStream
from agent_sandbox._policy import Policy, Secret
from agent_sandbox._policy.addresses import parse_ip
from agent_sandbox._policy.network import canonical_host
from agent_sandbox._policy.secrets import placeholder
from agent_sandbox._protocol.codec import ProtocolError
from agent_sandbox._protocol.messages import (
    AllowedPorts,
    GatewayRequest,
    Installer,
    NetworkSettings,
    OpenConnection,
    OpenPackageIndex,
    ResolveHost,
)
from agent_sandbox._protocol.stream import ChannelBroken, Stream, StreamClosed

if TYPE_CHECKING:
    from agent_sandbox._gateway.certificate_authority import CertificateAuthority
    from agent_sandbox._gateway.connections import Connections
    from agent_sandbox._gateway.index.base import Index

logger = logging.getLogger("agent_sandbox")

_FAILED_IN_THE_GUEST = re.compile(
    r"Network is unreachable|ENETUNREACH|Connection refused|ECONNREFUSED|Couldn't connect to"
    r"|Could not connect to|Failed to connect to|All connection attempts failed"
)
_MAX_ENTRIES_IN_NOTE = 10
_MAX_HOST_LENGTH = 256


class _Destination(NamedTuple):
    host: str | None
    """None if the name is malformed."""
    port: int | None
    """None for a lookup."""


class Gateway:
    """One sandbox's gateway. The parts that only some policies need are loaded on first use."""

    def __init__(self, policy: Policy, log: Log) -> None:
        self.authority: CertificateAuthority | None = None
        self.authority_seed: Callable[[], bytes | None] = lambda: None
        """It may block. A sandbox that moves between workers gets the same authority from each."""
        self._policy = policy
        self._access = Access(policy)
        self._credentials = Credentials(policy.secrets)
        self._reports = Reports(log)
        kbps = policy.bandwidth_kbps
        bytes_per_second = None if kbps is None else kbps * 1000 / 8
        self._upload_limit = RateLimiter(bytes_per_second)
        self._download_limit = RateLimiter(bytes_per_second)
        self._connections: Connections | None = None
        self._indexes: dict[Installer, Index] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def environment(self) -> dict[str, str]:
        return {name: placeholder(name) for name in self._policy.secrets}

    def set_secret_values(self, secrets: Mapping[str, Secret]) -> None:
        """The names, hosts and headers must be the same. Open connections change over too."""
        self._credentials.set_values(secrets)

    async def guest_settings(self) -> NetworkSettings | None:
        """What the guest needs before its clients can work. It is told no more of the policy."""
        if not self._access.rules:
            return None
        # Clients never look up localhost or an address, so the guest listens from the start.
        listeners: dict[tuple[str, int], str] = {}
        for rule in sorted(self._access.rules, key=lambda rule: rule.host != "localhost"):
            if rule.host == "localhost" or parse_ip(rule.host):
                address = "127.0.0.1" if rule.host == "localhost" else rule.host
                for port in rule.ports:
                    listeners[address, port] = rule.host
        return NetworkSettings(
            listen=[(address, port, host) for (address, port), host in listeners.items()],
            certificates=await in_thread(self._prepare_connections),
        )

    def accept(self, stream: Stream) -> None:
        task = in_background(self._serve(stream))
        self._tasks.add(task)
        stream.on_peer_close = task.cancel
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: stream.close())

    def notes(self, output: str) -> list[str]:
        """What the model should know of the network since it was last told."""
        notes = self._reports.take_notes()
        # An address or a port that is not allowed fails in the guest, before it gets here.
        entries = self._policy.network[:_MAX_ENTRIES_IN_NOTE]
        if entries and not notes and _FAILED_IN_THE_GUEST.search(output[-2000:]):
            more = ", and others" if entries != self._policy.network else ""
            reached = ", ".join("public hosts by name" if e == "*" else e for e in entries)
            notes.append(f"Outside itself, the sandbox reaches only {reached}{more}.")
        return notes

    async def close(self) -> None:
        for index in self._indexes.values():
            index.stop()
        tasks = list(self._tasks)
        if tasks:
            for task in tasks:
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(tasks)
        for index in self._indexes.values():
            await index.close()

    def _prepare_connections(self) -> str:
        """Returns the certificates that the guest must trust."""
        from agent_sandbox._gateway import trust
        from agent_sandbox._gateway.certificate_authority import CertificateAuthority
        from agent_sandbox._gateway.connections import Connections

        self.authority = self.authority or CertificateAuthority(self.authority_seed())
        self._connections = self._connections or Connections(
            self._credentials, self._access, self.authority
        )
        has_tls_passthrough = any(rule.is_plain_tcp for rule in self._access.rules)
        extra = trust.extra_certificates() if has_tls_passthrough else ""
        return self.authority.certificate + extra

    def _wire_for(self, stream: Stream) -> GuestStream:
        return GuestStream(stream, self._upload_limit, self._download_limit)

    async def _serve(self, stream: Stream) -> None:
        try:
            destination = _destination_of(await stream.receive_message(GatewayRequest))
            if isinstance(destination, str):
                await self._serve_packages(self._wire_for(stream), destination)
            else:
                await self._serve_host(stream, destination.host, destination.port)
        except (ProtocolError, StreamClosed, ChannelBroken, OSError, SandboxError):
            pass  # The guest sees its connection end.
        except Exception as error:
            # Only the type is logged, because the message might quote a secret.
            logger.error("The gateway dropped a connection after a %s.", type(error).__name__)

    async def _serve_host(self, stream: Stream, host: str | None, port: int | None) -> None:
        attempt = Attempt(self._reports, host or "a malformed name", port)
        try:
            if host is None:
                raise Blocked("no host has such a name")
            ports = self._access.ports_of(host)
            if port is None:
                stream.write_message(AllowedPorts(ports=ports))
                await stream.drain()
            elif self._connections is not None:
                await self._connections.forward(self._wire_for(stream), attempt)
        except (Blocked, Unreachable) as error:
            await attempt.failed(error)

    async def _serve_packages(self, guest_stream: GuestStream, installer: Installer) -> None:
        if installer not in self._indexes:
            self._indexes[installer] = _new_index(installer, self._policy)
        attempt = Attempt(self._reports, "the package index")
        await self._indexes[installer].serve(guest_stream, attempt)


def _new_index(installer: Installer, policy: Policy) -> "Index":
    match installer:
        case "pip":
            from agent_sandbox._gateway.index.pip.service import PipIndex

            return PipIndex(policy)
        case "npm":
            from agent_sandbox._gateway.index.npm.service import NpmIndex

            return NpmIndex(policy)
        case "apt":
            from agent_sandbox._gateway.index.apt.service import AptIndex

            return AptIndex(policy)


def _destination_of(request: GatewayRequest) -> _Destination | Installer:
    """The request is not kept, since its name may be huge."""
    match request:
        case ResolveHost():
            return _Destination(canonical_host(request.host[:_MAX_HOST_LENGTH]), None)
        case OpenConnection():
            return _Destination(canonical_host(request.host[:_MAX_HOST_LENGTH]), request.port)
        case OpenPackageIndex():
            return request.installer
    raise ProtocolError("a message of an unexpected type")
