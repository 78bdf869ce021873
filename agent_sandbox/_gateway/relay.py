"""Carries the requests of one guest connection to their server, and the replies back."""

import asyncio
from contextlib import suppress

import h11

from agent_sandbox._gateway.access import Access, Unreachable
from agent_sandbox._gateway.credentials import Credentials
from agent_sandbox._gateway.dialing import Dialer
from agent_sandbox._gateway.masking import Mask
from agent_sandbox._gateway.messages import Headers, Peer, end_to_end, values, without
from agent_sandbox._gateway.reports import Attempt
from agent_sandbox._gateway.vetting import vet
from agent_sandbox._gateway.wires import ServerWire, Traffic, stop
from agent_sandbox._policy.network import authority

# A client that has closed its end has nearly always given up, but a few still wait for the reply.
_SECONDS_AFTER_GOODBYE = 10


class Relay:
    def __init__(
        self, access: Access, dialer: Dialer, credentials: Credentials, *, over_tls: bool
    ) -> None:
        self._access, self._dialer, self._credentials = access, dialer, credentials
        self._over_tls = over_tls
        self._server: tuple[ServerWire, Peer] | None = None

    def use(self, wire: ServerWire) -> Peer:
        self.close()
        self._server = wire, Peer(wire, h11.CLIENT)
        return self._server[1]

    def close(self) -> None:
        if self._server is not None:
            self._server[0].close()
        self._server = None

    async def answer(self, guest: Peer, request: h11.Request, attempt: Attempt) -> None:
        host, port = attempt.host, attempt.port or 0
        vetted = vet(self._access, host, port, request)
        signed = self._credentials.sign(vetted.headers, attempt, over_tls=self._over_tls)
        await attempt.begin(secrets=signed.names)
        hidden = signed.hidden if vetted.is_masked else set()
        exchange = _Exchange(guest, is_masked=vetted.is_masked)
        try:
            if self._server is None or not await self._server[0].is_silent():
                self.use(await self._dialer.dial(host, port, "https" if self._over_tls else "http"))
            assert self._server is not None
            wire, server = self._server
            target, headers = request.target, signed.headers
            if wire.proxy_headers is not None:
                target = f"http://{authority(host, port)}".encode() + target
                headers = [*headers, *wire.proxy_headers]
                # A proxy's error page may quote the request.
                hidden |= {value.split()[-1] for _, value in wire.proxy_headers}
            await exchange.run(server, request.method, target, headers, Mask(hidden))
            if not server.start_next() or server.surplus:
                self.close()
        finally:
            sizes = {"bytes_sent": exchange.sent, "bytes_received": exchange.received}
            await attempt.end(status=exchange.status, **sizes)


class _Exchange(Traffic):
    """Both directions run at once: a server may answer before it has read the whole body."""

    def __init__(self, guest: Peer, *, is_masked: bool) -> None:
        super().__init__()
        self.status: int | None = None
        self._guest, self._is_masked = guest, is_masked

    async def run(
        self, server: Peer, method: bytes, target: bytes, headers: Headers, mask: Mask
    ) -> None:
        self._mask = mask
        try:
            request = h11.Request(method=method, target=target, headers=headers)
        except h11.LocalProtocolError:  # its message would quote the header, and so a secret
            raise Unreachable("the request cannot be written") from None
        with suppress(OSError):  # reading the reply will show it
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
            await self._guest.wire.write(server.surplus)
            await server.wire.write(self._guest.surplus)
            await self.join(self._guest.wire, server.wire)

    async def _send_body(self, server: Peer) -> None:
        while isinstance(event := await self._guest.receive(), h11.Data):
            self.sent += len(event.data)
            if not await _sent(server, h11.Data(event.data)):
                return
        await _sent(server, h11.EndOfMessage())
        if not self._guest.surplus and not await self._guest.read_ahead():
            while True:
                so_far = self.received
                await asyncio.sleep(_SECONDS_AFTER_GOODBYE)
                if self.received == so_far:
                    raise ConnectionError

    async def _receive(self, server: Peer) -> None:
        while not isinstance(event := await _next_from(server), h11.EndOfMessage):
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
        self.status, given = reply.status_code, reply.headers.raw_items()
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


async def _sent(server: Peer, event: h11.Event) -> bool:
    try:
        await server.send(event)
    except OSError:
        return False
    return True


async def _next_from(server: Peer) -> object:
    try:
        return await server.receive()
    except (h11.RemoteProtocolError, OSError):  # never its message, which quotes the reply
        raise Unreachable("its reply was cut short, or is not HTTP") from None
