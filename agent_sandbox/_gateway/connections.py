"""Forwards the guest's connections to allowed hosts, either as inspected HTTP or as plain TCP."""

import asyncio
from contextlib import closing
from typing import TYPE_CHECKING

from agent_sandbox._bridge import in_thread, run_to_completion
from agent_sandbox._gateway.access import Access, Blocked, check_name
from agent_sandbox._gateway.credentials import Credentials
from agent_sandbox._gateway.dialing import Dialer
from agent_sandbox._gateway.messages import serve
from agent_sandbox._gateway.openings import Opening, read_opening
from agent_sandbox._gateway.relay import Relay
from agent_sandbox._gateway.reports import Attempt
from agent_sandbox._gateway.wires import GuestWire, ServerWire, TlsWire, Traffic, Wire, stop
from agent_sandbox._policy import Policy
from agent_sandbox._policy.network import canonical_host

if TYPE_CHECKING:
    from agent_sandbox._gateway.authority import Authority

_HANDSHAKE_SECONDS = 60


class Connections:
    def __init__(self, policy: Policy, access: Access, authority: "Authority") -> None:
        self._access = access
        self._authority = authority
        self._dialer = Dialer(access)
        self._credentials = Credentials(policy.secrets)
        self._signing = asyncio.Lock()

    async def carry(self, wire: GuestWire, attempt: Attempt) -> None:
        """Serve one connection until it ends."""
        if self._access.is_plain_tcp(attempt.host, attempt.port or 0):
            await self._forward_plain(wire, attempt)
        else:
            await self._forward_inspected(wire, attempt)

    async def _forward_inspected(self, wire: GuestWire, attempt: Attempt) -> None:
        inner: Wire = wire
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            opening = await _checked_opening(wire, attempt)
            if opening.kind == "tls":
                alias = canonical_host(opening.tls_name or attempt.host)
                async with self._signing:
                    signing = in_thread(self._authority.context_for, attempt.host, alias)
                    context = await run_to_completion(signing)
                tls = TlsWire(wire, context)
                try:
                    await tls.handshake()
                except OSError:
                    raise Blocked(
                        "the client broke off TLS. It must trust the certificates in "
                        "$SSL_CERT_FILE, and speak HTTP/1.1"
                    ) from None
                inner = tls
        await self._relay(inner, attempt, None)

    async def _forward_plain(self, wire: GuestWire, attempt: Attempt) -> None:
        """The server is dialled first, since in some protocols it is the one that speaks first."""
        traffic = Traffic()
        await attempt.begin()
        try:
            server = await self._dialer.dial(attempt.host, attempt.port or 0, "tcp")
            with closing(server):
                opening = await _opening_of_first_speaker(wire, server, attempt)
                if opening.kind == "http":
                    await self._relay(wire, attempt, server)
                else:
                    await traffic.join(wire, server)
                    await server.flush()
        finally:
            await attempt.end(bytes_sent=traffic.sent, bytes_received=traffic.received)

    async def _relay(self, wire: Wire, attempt: Attempt, server: ServerWire | None) -> None:
        over_tls = isinstance(wire, TlsWire)
        relay = Relay(self._access, self._dialer, self._credentials, over_tls=over_tls)
        with closing(relay):
            if server is not None:
                relay.use(server)
            await serve(wire, relay.answer, attempt)


async def _checked_opening(wire: GuestWire, attempt: Attempt) -> Opening:
    opening = await read_opening(wire)
    if opening.tls_name is not None:
        check_name("TLS name", opening.tls_name, attempt.host)
    return opening


async def _opening_of_first_speaker(
    guest: GuestWire, server: ServerWire, attempt: Attempt
) -> Opening:
    """If the server speaks first, the protocol is neither TLS nor HTTP."""
    guest_peek = asyncio.create_task(guest.peek())
    server_peek = asyncio.create_task(server.peek())
    try:
        await asyncio.wait([guest_peek, server_peek], return_when=asyncio.FIRST_COMPLETED)
        guest_spoke = guest_peek.done()
    finally:
        await stop(guest_peek)
        await stop(server_peek)
    if not guest_spoke:
        return Opening("other")
    return await _checked_opening(guest, attempt)
