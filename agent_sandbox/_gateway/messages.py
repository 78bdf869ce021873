"""HTTP/1.1 over a byte stream. Each message is parsed and written anew, so none passes unread."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import h11

from agent_sandbox._gateway.access import Blocked, Unreachable
from agent_sandbox._gateway.reports import Attempt
from agent_sandbox._gateway.streams import AsyncStream

Headers = list[tuple[bytes, bytes]]

_MAX_HEAD_BYTES = 64 * 1024
_LONG_RUN = b" " * 128
_AS_SPACE = bytes.maketrans(b"\t\r\n\v\f", b" " * 5)
_IDLE_SECONDS = 60
_LINGER_SECONDS = 2
_HOP_BY_HOP = {
    b"alt-svc",
    b"connection",
    b"http2-settings",
    b"keep-alive",
    b"max-forwards",
    b"proxy-authenticate",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"trailer",
    b"upgrade",
}
_REASONS = {200: "OK", 403: "Blocked by the sandbox", 404: "Not Found", 502: "Bad Gateway"}


class Peer:
    """An HTTP connection with the guest, a server or a proxy. `role` is the gateway's own."""

    def __init__(self, stream: AsyncStream, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.stream = stream
        self._http = h11.Connection(role, max_incomplete_event_size=_MAX_HEAD_BYTES)
        self._buffer = b""

    async def receive(self) -> object:
        event = self._http.next_event()
        while event is h11.NEED_DATA:
            await self.read_ahead()
            self._feed()
            event = self._http.next_event()
        await asyncio.sleep(0)  # One read may hold thousands of events, so let other tasks run.
        return event

    async def read_ahead(self) -> bool:
        """Buffer one read, unless one is buffered already. Return False at the stream's end."""
        self._buffer = self._buffer or await self.stream.read()
        return bool(self._buffer)

    def _feed(self) -> None:
        """Give h11 the buffered data, up to the next long run of white space.

        h11 takes quadratic time over white space in headers. In a body, it consumes the run at
        once. So if the run is still in its buffer the next time, the message is refused.
        """
        unparsed, _ = self._http.trailing_data
        tail = unparsed[-2 * len(_LONG_RUN) :]
        if _LONG_RUN in tail.translate(_AS_SPACE):
            raise h11.RemoteProtocolError("a long run of white space")
        piece = self._buffer[:_MAX_HEAD_BYTES]
        run_start = piece.translate(_AS_SPACE).find(_LONG_RUN)
        if run_start >= 0:
            piece = piece[: run_start + len(_LONG_RUN)]
        self._buffer = self._buffer[len(piece) :]
        self._http.receive_data(piece)

    async def send(self, event: h11.Event) -> None:
        data = self._http.send(event)
        if data:
            await self.stream.write(data)

    async def reply(
        self, status: int, body: str, content_type: str = "text/plain", *, close: bool = False
    ) -> None:
        """Send a complete response of the gateway's own."""
        content = body.encode()
        headers = [("Content-Type", content_type), ("Content-Length", str(len(content)))]
        if close:
            headers.append(("Connection", "close"))
        await self.send(h11.Response(status_code=status, headers=headers, reason=_REASONS[status]))
        with suppress(h11.LocalProtocolError):  # The reply to HEAD has no body.
            await self.send(h11.Data(content))
            await self.send(h11.EndOfMessage())

    @property
    def trailing_data(self) -> bytes:
        """What has been read beyond the last message."""
        return self._http.trailing_data[0] + self._buffer

    @property
    def awaits_a_reply(self) -> bool:
        return self._http.our_state in (h11.IDLE, h11.SEND_RESPONSE)

    def start_next(self) -> bool:
        """Get ready for another request. Return False if the connection cannot carry one."""
        if self._http.our_state is not h11.DONE or self._http.their_state is not h11.DONE:
            return False
        self._http.start_next_cycle()
        return True


async def serve(
    stream: AsyncStream,
    answer: Callable[[Peer, h11.Request, Attempt], Awaitable[None]],
    start: Attempt,
) -> None:
    """Answer the guest's requests in turn, until one of them fails or either side closes."""
    guest = Peer(stream, h11.SERVER)
    while True:
        attempt = start.next_request()
        try:
            try:
                async with asyncio.timeout(_IDLE_SECONDS):
                    request = await guest.receive()
                if not isinstance(request, h11.Request):
                    break
                attempt.method = request.method.decode()
                attempt.path = request.target.decode()
                await answer(guest, request, attempt)
            except h11.RemoteProtocolError as error:
                if error.error_status_hint == 431:
                    raise Blocked(f"its headers are over {_MAX_HEAD_BYTES // 1024} KiB") from None
                raise Blocked("it is not valid HTTP/1.1") from None
        except (Blocked, Unreachable) as error:
            message = await attempt.failed(error)
            if not guest.awaits_a_reply:
                return  # An abrupt end shows the client that the reply was cut short.
            status = 403 if isinstance(error, Blocked) else 502
            await guest.reply(status, f"{message}\n", close=True)
        if not guest.start_next():
            break
    await _linger(stream)


async def _linger(stream: AsyncStream) -> None:
    """Closing with a request's body unread would reset the connection, and lose the reply."""
    await stream.finish()
    async with asyncio.timeout(_LINGER_SECONDS):
        while await stream.read():
            pass


def end_to_end(headers: Headers) -> Headers:
    """Drop the headers that apply to only one connection."""
    return without(headers, _HOP_BY_HOP)


def without(headers: Headers, names: set[bytes]) -> Headers:
    return [(name, value) for name, value in headers if _normalize_header(name) not in names]


def values(headers: Headers, wanted: bytes) -> list[bytes]:
    return [value for name, value in headers if _normalize_header(name) == wanted]


def _normalize_header(name: bytes) -> bytes:
    return name.lower().replace(b"_", b"-")  # CGI and WSGI servers cannot tell the two apart.
