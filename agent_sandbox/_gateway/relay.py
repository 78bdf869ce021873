"""Forwards the HTTP requests of one guest connection to their server, and the replies back."""

import asyncio
from contextlib import suppress

import h11

from agent_sandbox._gateway.access import Access, Unreachable
from agent_sandbox._gateway.credentials import Credentials
from agent_sandbox._gateway.dialing import Dialer
from agent_sandbox._gateway.masking import Mask
from agent_sandbox._gateway.messages import Headers, Peer, end_to_end, values, without
from agent_sandbox._gateway.proxies import Scheme
from agent_sandbox._gateway.reports import Attempt
from agent_sandbox._gateway.request_filter import filter_request
from agent_sandbox._gateway.streams import ServerStream, Traffic, stop
from agent_sandbox._policy.network import host_and_port

# A client that has closed its end has nearly always given up, but a few still wait for the reply.
_HALF_CLOSE_SECONDS = 10


class Relay:
    """Checks and forwards requests, and reuses its connection to the server between them."""

    def __init__(
        self, access: Access, dialer: Dialer, credentials: Credentials, *, over_tls: bool
    ) -> None:
        self._access = access
        self._dialer = dialer
        self._credentials = credentials
        self._over_tls = over_tls
        self._server: tuple[ServerStream, Peer] | None = None

    def use(self, stream: ServerStream) -> tuple[ServerStream, Peer]:
        """Send the next requests over this connection, and close any earlier one."""
        self.close()
        self._server = stream, Peer(stream, h11.CLIENT)
        return self._server

    def close(self) -> None:
        if self._server is not None:
            stream, _ = self._server
            stream.close()
        self._server = None

    async def answer(self, guest: Peer, request: h11.Request, attempt: Attempt) -> None:
        host = attempt.host
        port = attempt.port or 0
        filtered = filter_request(self._access, host, port, request)
        injected = self._credentials.inject(filtered.headers, attempt, over_tls=self._over_tls)
        await attempt.begin(secrets=injected.names)
        hidden = injected.hidden if filtered.is_masked else set()
        exchange = _Exchange(guest, is_masked=filtered.is_masked)
        try:
            stream, server = await self._connection_to(host, port)
            target = request.target
            headers = injected.headers
            if stream.proxy_headers is not None:
                target = f"http://{host_and_port(host, port)}".encode() + target
                headers = headers + stream.proxy_headers
                # A proxy's error page may quote the request.
                hidden |= {value.split()[-1] for _, value in stream.proxy_headers}
            await exchange.run(server, request.method, target, headers, Mask(hidden))
            if not server.start_next() or server.trailing_data:
                self.close()
        finally:
            await attempt.end(
                status=exchange.status, bytes_sent=exchange.sent, bytes_received=exchange.received
            )

    async def _connection_to(self, host: str, port: int) -> tuple[ServerStream, Peer]:
        if self._server is not None:
            stream, server = self._server
            if await stream.is_silent():
                return stream, server
        scheme: Scheme = "https" if self._over_tls else "http"
        return self.use(await self._dialer.dial(host, port, scheme))


class _Exchange(Traffic):
    """One request and its reply.

    Both directions run at once, because a server may answer before it has read the whole body.
    """

    def __init__(self, guest: Peer, *, is_masked: bool) -> None:
        super().__init__()
        self.status: int | None = None
        self._guest = guest
        self._is_masked = is_masked

    async def run(
        self, server: Peer, method: bytes, target: bytes, headers: Headers, mask: Mask
    ) -> None:
        self._mask = mask
        try:
            request = h11.Request(method=method, target=target, headers=headers)
        except h11.LocalProtocolError:  # Its message would quote the header, and so a secret.
            raise Unreachable("the request cannot be written") from None
        with suppress(OSError):  # Reading the reply will report the failure.
            await server.send(request)
        sending = asyncio.create_task(self._send_body(server))
        receiving = asyncio.create_task(self._receive(server))
        try:
            await asyncio.wait([sending, receiving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
            await receiving
        finally:
            await stop(sending)
            await stop(receiving)
        if self.status == 101:
            await self._guest.stream.write(server.trailing_data)
            await server.stream.write(self._guest.trailing_data)
            await self.join(self._guest.stream, server.stream)

    async def _send_body(self, server: Peer) -> None:
        while True:
            event = await self._guest.receive()
            if not isinstance(event, h11.Data):
                break
            self.sent += len(event.data)
            if not await _try_send(server, h11.Data(event.data)):
                return
        await _try_send(server, h11.EndOfMessage())
        if not self._guest.trailing_data and not await self._guest.read_ahead():
            await self._fail_once_reply_stalls()

    async def _fail_once_reply_stalls(self) -> None:
        """After the guest has closed its end, wait only as long as the reply keeps arriving."""
        while True:
            so_far = self.received
            await asyncio.sleep(_HALF_CLOSE_SECONDS)
            if self.received == so_far:
                raise ConnectionError

    async def _receive(self, server: Peer) -> None:
        while True:
            event = await _next_from(server)
            if isinstance(event, h11.EndOfMessage):
                break
            if isinstance(event, h11.Data):
                self.received += len(event.data)
                await self._send_data(self._mask.feed(bytes(event.data)))
            elif isinstance(event, h11.Response | h11.InformationalResponse):
                await self._guest.send(self._head(event))
                if self.status == 101:
                    return
            else:
                raise Unreachable("it closed the connection")
        await self._send_data(self._mask.rest())
        await self._guest.send(h11.EndOfMessage())

    async def _send_data(self, data: bytes) -> None:
        if data:
            await self._guest.send(h11.Data(data))

    def _head(self, reply: h11.Response | h11.InformationalResponse) -> h11.Event:
        """Return the status line and headers that the guest gets."""
        self.status = reply.status_code
        given = reply.headers.raw_items()
        headers = without(end_to_end(given), {b"transfer-encoding"})
        if values(given, b"transfer-encoding"):
            headers = without(headers, {b"content-length"})
        if self.status == 101:
            headers += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
        encodings = {value.lower() for value in values(given, b"content-encoding")}
        if self._is_masked and (self.status == 206 or encodings - {b"identity"}):
            raise Unreachable("its reply is compressed or partial, and so may hide a secret")
        hide = self._mask.whole
        headers = [
            (hide(name), value if name.lower() == b"content-length" else hide(value))
            for name, value in headers
        ]
        return type(reply)(status_code=self.status, headers=headers, reason=hide(reply.reason))


async def _try_send(server: Peer, event: h11.Event) -> bool:
    try:
        await server.send(event)
    except OSError:
        return False
    return True


async def _next_from(server: Peer) -> object:
    try:
        return await server.receive()
    except (h11.RemoteProtocolError, OSError):  # Its message is dropped, as it quotes the reply.
        raise Unreachable("its reply was cut short, or is not HTTP") from None
