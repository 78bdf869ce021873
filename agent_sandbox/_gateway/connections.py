"""Forwards the guest's connections to allowed hosts, either as inspected HTTP or as plain TCP."""

import asyncio
from contextlib import closing
from typing import TYPE_CHECKING

from agent_sandbox._bridge import in_thread, run_to_completion
from agent_sandbox._gateway.access import Access, Blocked, check_name
from agent_sandbox._gateway.credentials import Credentials
from agent_sandbox._gateway.dialing import Dialer
from agent_sandbox._gateway.messages import serve
from agent_sandbox._gateway.relay import Relay
from agent_sandbox._gateway.reports import Attempt
from agent_sandbox._gateway.sniffing import Sniffed, sniff_stream
from agent_sandbox._gateway.streams import (
    AsyncStream,
    GuestStream,
    ServerStream,
    TlsStream,
    Traffic,
    stop,
)
from agent_sandbox._policy.network import canonical_host

if TYPE_CHECKING:
    from agent_sandbox._gateway.certificate_authority import CertificateAuthority

_HANDSHAKE_SECONDS = 60


class Connections:
    def __init__(
        self, credentials: Credentials, access: Access, authority: "CertificateAuthority"
    ) -> None:
        self._access = access
        self._authority = authority
        self._dialer = Dialer(access)
        self._credentials = credentials
        self._signing = asyncio.Lock()

    async def forward(self, stream: GuestStream, attempt: Attempt) -> None:
        """Serve one connection until it ends."""
        if self._access.is_plain_tcp(attempt.host, attempt.port or 0):
            await self._forward_plain(stream, attempt)
        else:
            await self._forward_inspected(stream, attempt)

    async def _forward_inspected(self, stream: GuestStream, attempt: Attempt) -> None:
        inner: AsyncStream = stream
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            sniffed = await _sniff_and_check(stream, attempt)
            if sniffed.kind == "tls":
                alias = canonical_host(sniffed.tls_name or attempt.host)
                async with self._signing:
                    signing = in_thread(self._authority.context_for, attempt.host, alias)
                    context = await run_to_completion(signing)
                tls = TlsStream(stream, context)
                try:
                    await tls.handshake()
                except OSError:
                    raise Blocked(
                        "the client broke off TLS. It must trust the certificates in "
                        "$SSL_CERT_FILE, and speak HTTP/1.1"
                    ) from None
                inner = tls
        await self._relay(inner, attempt, None)

    async def _forward_plain(self, stream: GuestStream, attempt: Attempt) -> None:
        """The server is dialled first, since in some protocols it is the one that speaks first."""
        traffic = Traffic()
        await attempt.begin()
        try:
            server = await self._dialer.dial(attempt.host, attempt.port or 0, "tcp")
            with closing(server):
                sniffed = await _sniff_first_speaker(stream, server, attempt)
                if sniffed.kind == "http":
                    await self._relay(stream, attempt, server)
                else:
                    await traffic.join(stream, server)
                    await server.flush()
        finally:
            await attempt.end(bytes_sent=traffic.sent, bytes_received=traffic.received)

    async def _relay(
        self, stream: AsyncStream, attempt: Attempt, server: ServerStream | None
    ) -> None:
        over_tls = isinstance(stream, TlsStream)
        relay = Relay(self._access, self._dialer, self._credentials, over_tls=over_tls)
        with closing(relay):
            if server is not None:
                relay.use(server)
            await serve(stream, relay.answer, attempt)


async def _sniff_and_check(stream: GuestStream, attempt: Attempt) -> Sniffed:
    sniffed = await sniff_stream(stream)
    if sniffed.tls_name is not None:
        check_name("TLS name", sniffed.tls_name, attempt.host)
    return sniffed


async def _sniff_first_speaker(
    guest: GuestStream, server: ServerStream, attempt: Attempt
) -> Sniffed:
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
        return Sniffed("other")
    return await _sniff_and_check(guest, attempt)
