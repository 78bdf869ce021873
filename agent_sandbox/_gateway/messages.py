"""HTTP/1.1 on a wire. Each message is parsed and written anew, so none is passed on unread."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import h11

from agent_sandbox._gateway.access import Blocked, Unreachable
from agent_sandbox._gateway.reports import Attempt
from agent_sandbox._gateway.wires import Wire

Headers = list[tuple[bytes, bytes]]

_LONGEST_HEAD = 64 * 1024
_LONG_RUN, _AS_SPACE = b" " * 128, bytes.maketrans(b"\t\r\n\v\f", b" " * 5)
_IDLE_SECONDS = 60
_LINGER_SECONDS = 2
_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"te", b"trailer", b"upgrade", b"http2-settings", b"alt-svc"),
    *(b"proxy-authorization", b"proxy-authenticate", b"proxy-connection", b"max-forwards"),
}


class Peer:
    def __init__(self, wire: Wire, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.wire = wire
        self._http = h11.Connection(role, max_incomplete_event_size=_LONGEST_HEAD)
        self._unfed = b""

    async def receive(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            await self.read_ahead()
            self._feed()
        await asyncio.sleep(0)  # one read may hold thousands of events
        return event

    async def read_ahead(self) -> bool:
        """False at the end of the wire."""
        self._unfed = self._unfed or await self.wire.read()
        return bool(self._unfed)

    def _feed(self) -> None:
        """h11 takes quadratic time over white space in a head, so it is fed up to each long run.

        In a body it hands the run on. Anywhere else it keeps it, and the message is refused.
        """
        if _LONG_RUN in self._http.trailing_data[0][-2 * len(_LONG_RUN) :].translate(_AS_SPACE):
            raise h11.RemoteProtocolError("a long run of white space")
        piece = self._unfed[:_LONGEST_HEAD]
        if (run := piece.translate(_AS_SPACE).find(_LONG_RUN)) >= 0:
            piece = piece[: run + len(_LONG_RUN)]
        self._unfed = self._unfed[len(piece) :]
        self._http.receive_data(piece)

    async def send(self, event: h11.Event) -> None:
        if data := self._http.send(event):
            await self.wire.write(data)

    async def reply(self, status: int, body: str, kind: str = "text/plain", *more: str) -> None:
        content = body.encode()
        headers = [("Content-Type", kind), ("Content-Length", str(len(content)))]
        headers += zip(more[::2], more[1::2], strict=True)
        await self.send(h11.Response(status_code=status, headers=headers, reason=_REASONS[status]))
        with suppress(h11.LocalProtocolError):  # the reply to HEAD has no body
            await self.send(h11.Data(content))
            await self.send(h11.EndOfMessage())

    @property
    def surplus(self) -> bytes:
        """What has been read beyond the last message."""
        return self._http.trailing_data[0] + self._unfed

    @property
    def awaits_a_reply(self) -> bool:
        return self._http.our_state in (h11.IDLE, h11.SEND_RESPONSE)

    def start_next(self) -> bool:
        """False where the connection can carry no further request."""
        if self._http.our_state is not h11.DONE or self._http.their_state is not h11.DONE:
            return False
        self._http.start_next_cycle()
        return True


_REASONS = {200: "OK", 403: "Blocked by the sandbox", 404: "Not Found", 502: "Bad Gateway"}


async def serve(
    wire: Wire, answer: Callable[[Peer, h11.Request, Attempt], Awaitable[None]], start: Attempt
) -> None:
    """Answer the guest's requests in turn, until one of them fails or either side closes."""
    guest = Peer(wire, h11.SERVER)
    while True:
        attempt = start.again()
        try:
            try:
                async with asyncio.timeout(_IDLE_SECONDS):
                    request = await guest.receive()
                if not isinstance(request, h11.Request):
                    break
                attempt.method, attempt.path = request.method.decode(), request.target.decode()
                await answer(guest, request, attempt)
            except h11.RemoteProtocolError as error:
                if error.error_status_hint == 431:
                    raise Blocked(f"its headers are over {_LONGEST_HEAD // 1024} KiB") from None
                raise Blocked("it is not valid HTTP/1.1") from None
        except (Blocked, Unreachable) as error:
            words = await attempt.failed(error)
            if not guest.awaits_a_reply:
                return  # with no orderly end, so that a reply which is cut short shows as such
            status = 403 if isinstance(error, Blocked) else 502
            await guest.reply(status, f"{words}\n", "text/plain", "Connection", "close")
        if not guest.start_next():
            break
    await _linger(wire)


async def _linger(wire: Wire) -> None:
    """Closing with a request's body unread would reset the connection, and lose the reply."""
    await wire.finish()
    async with asyncio.timeout(_LINGER_SECONDS):
        while await wire.read():
            pass


def end_to_end(headers: Headers) -> Headers:
    return without(headers, _HOP_BY_HOP)


def without(headers: Headers, names: set[bytes]) -> Headers:
    return [(name, value) for name, value in headers if _spelling(name) not in names]


def values(headers: Headers, wanted: bytes) -> list[bytes]:
    return [value for name, value in headers if _spelling(name) == wanted]


def _spelling(name: bytes) -> bytes:
    return name.lower().replace(b"_", b"-")  # CGI and WSGI servers cannot tell the two apart
