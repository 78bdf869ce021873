"""Multiplexes streams over a connection that a snapshot may replace.

The host says hello, naming a session, and the guest answers. Before a snapshot each side sends
QUIESCE and holds all later frames, so that no byte is in flight. The next hello releases them if
it names the same session. If it names another, the guest is a clone and drops its streams.
"""

import asyncio
import socket
from collections.abc import Callable

from .connection import SEND_BYTES, Connection, Peer
from .frames import VERSION, Decoder, Frame, Kind, ProtocolError, decode_note, encode, encode_note
from .stream import ChannelBroken, Stream

MAX_STREAMS = 8192
_CONGESTED_BYTES = 1024 * 1024
# Only a peer that provokes replies and never reads them can queue this much.
_MAX_QUEUED_BYTES = 16 * 1024 * 1024


class Channel:
    """What the two ends have in common. The host's streams have odd ids, the guest's even."""

    max_note: int
    max_read: int
    max_peer_streams: int

    def __init__(self, first_stream: int) -> None:
        self.on_stream: Callable[[Stream], object] | None = None
        self.on_broken: Callable[[str], object] | None = None
        self.broken: str | None = None
        self.messages = 0
        """How many have passed, in either direction."""
        self._first_stream = self._next_stream = first_stream
        self._streams: dict[int, Stream] = {}
        self._peer_streams: set[int] = set()
        self._decoder = Decoder()
        self._connection: Connection | None = None
        self._held: bytearray | None = bytearray()

    def open(self) -> Stream:
        if len(self._streams) >= MAX_STREAMS:
            self.abort(f"more than {MAX_STREAMS} streams were left open")
        if self.broken is not None:
            raise ChannelBroken(self.broken)
        stream = self._streams[self._next_stream] = Stream(self, self._next_stream)
        self._next_stream += 2
        self.send(Kind.OPEN, stream.id)
        return stream

    def abort(self, reason: str) -> None:
        if self.broken is None:
            self.broken = reason
            self._disconnect()
            self._drop_streams(reason)
            if self.on_broken is not None:
                self.on_broken(reason)

    @property
    def own_streams(self) -> int:
        """How many of those that this end opened the peer may still count as open."""
        return len(self._streams) - len(self._peer_streams)

    @property
    def own_streams_in_use(self) -> bool:
        own = self._streams.keys() - self._peer_streams
        return not all(self._streams[stream].closed for stream in own)

    @property
    def peer_streams(self) -> int:
        return sum(not self._streams[stream].closed for stream in self._peer_streams)

    @property
    def congested(self) -> bool:
        return self._queued() > _CONGESTED_BYTES

    def send(
        self, kind: Kind, stream: int, payload: bytes | memoryview = b"", *, urgent: bool = True
    ) -> None:
        self.messages += kind >= Kind.NOTE
        if self._held is not None:
            self._held += encode(kind, stream, payload)
        elif self._connection is not None:
            self._connection.write(encode(kind, stream, payload), urgent=urgent)
        if self._queued() > _MAX_QUEUED_BYTES:
            self.abort("it stopped reading the channel")

    def acknowledge_close(self, stream: int) -> None:
        # The peer waits for this only to reuse a place among the streams that it may open.
        self.send(Kind.CLOSE, stream, urgent=stream in self._peer_streams)
        self.forget(stream)

    def forget(self, stream: int) -> None:
        self._streams.pop(stream, None)
        self._peer_streams.discard(stream)

    def _queued(self) -> int:
        return len(self._held or b"") + (self._connection.queued if self._connection else 0)

    def _connect(self, peer: Peer) -> None:
        self._disconnect()
        self._decoder = Decoder()
        self._connection = Connection(
            peer, self._receive, self._pump, self._connection_ended, self.max_read
        )

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.stop()
            self._connection = None

    def _connection_ended(self) -> None:
        self.abort("its connection closed")

    def _say_hello(self, session: str) -> None:
        held, self._held = self._held, None
        self.send(Kind.HELLO, 0, encode_note({"version": VERSION, "session": session}))
        if held and self._connection is not None:
            self._connection.write(held)
        self._pump()

    def _fall_silent(self) -> None:
        self.send(Kind.QUIESCE, 0)
        self._held = bytearray()

    def _drop_streams(self, reason: str) -> None:
        streams, self._streams = self._streams, {}
        self._peer_streams.clear()
        self._next_stream = self._first_stream
        self._held = bytearray()
        for stream in streams.values():
            stream.abort(reason)

    def _pump(self) -> None:
        for stream in list(self._streams.values()):
            stream.pump()

    def _receive(self, data: bytes | memoryview) -> None:
        try:
            for frame in self._decoder.feed(data):
                self._dispatch(frame)
                if self.broken is not None:
                    return
        except ProtocolError as error:
            self.abort(f"it broke the protocol with {error}")

    def _dispatch(self, frame: Frame) -> None:
        if frame.kind is Kind.HELLO:
            hello = decode_note(frame.payload)
            if hello.get("version") != VERSION or not isinstance(hello.get("session"), str):
                raise ProtocolError(f"a hello that is not of version {VERSION}")
            self._greeted(hello["session"])
        elif frame.kind is Kind.QUIESCE:
            self._peer_fell_silent()
        elif frame.kind is Kind.OPEN:
            self._accept(frame.stream)
        elif stream := self._streams.get(frame.stream):
            self.messages += frame.kind >= Kind.NOTE
            stream.deliver(frame.kind, frame.payload)
        else:
            raise ProtocolError("a frame on an unknown stream")

    def _accept(self, stream_id: int) -> None:
        ours = stream_id % 2 == self._first_stream % 2
        if self.on_stream is None or ours or stream_id in self._streams:
            raise ProtocolError("a stream that it may not open")
        if len(self._peer_streams) >= self.max_peer_streams:
            raise ProtocolError(f"more than {self.max_peer_streams} streams at once")
        stream = self._streams[stream_id] = Stream(self, stream_id)
        self._peer_streams.add(stream_id)
        self.on_stream(stream)

    def _greeted(self, session: str) -> None:
        raise NotImplementedError

    def _peer_fell_silent(self) -> None:
        raise NotImplementedError


class HostChannel(Channel):
    max_note = 256 * 1024
    max_read = 256 * 1024  # every other sandbox waits while the frames of one read are handled
    max_peer_streams = 128

    def __init__(self, session: str) -> None:
        super().__init__(first_stream=1)
        self._session = session
        self._hello_due = False
        self._silence: asyncio.Event | None = None

    def connect(self, guest: socket.socket) -> None:
        """Start the session, or resume it after `quiesce`. The socket stays the caller's."""
        if self.broken is None:
            self._connect(guest)
            self._hello_due = True
            self._say_hello(self._session)

    async def quiesce(self) -> None:
        """Return once no byte is in flight. The caller sets the deadline."""
        if self.broken is None:
            self._silence = asyncio.Event()
            self._fall_silent()
            await self._silence.wait()
        if self.broken is not None:
            raise ChannelBroken(self.broken)

    def abort(self, reason: str) -> None:
        super().abort(reason)
        if self._silence is not None:
            self._silence.set()

    def _dispatch(self, frame: Frame) -> None:
        if self._connection is None or self._hello_due != (frame.kind is Kind.HELLO):
            raise ProtocolError("a frame out of turn")
        super()._dispatch(frame)

    def _greeted(self, session: str) -> None:
        if session != self._session:
            raise ProtocolError("a hello for another session")
        self._hello_due = False

    def _peer_fell_silent(self) -> None:
        if self._silence is None:
            raise ProtocolError("a quiesce that nobody asked for")
        self._disconnect()
        self._silence.set()
        self._silence = None


class GuestChannel(Channel):
    max_note = 64 * 1024 * 1024
    max_read = SEND_BYTES
    max_peer_streams = MAX_STREAMS

    def __init__(self, await_host: Callable[[], tuple[Peer, bytes]]) -> None:
        """`await_host` blocks until the host speaks, and gives the socket and its first bytes."""
        super().__init__(first_stream=2)
        self._await_host = await_host
        self._session: str | None = None

    def listen(self) -> None:
        host, first_bytes = self._await_host()
        self._connect(host)
        self._receive(first_bytes)

    def _greeted(self, session: str) -> None:
        if session != self._session:
            self._session = session
            self._drop_streams("the guest was cloned")
        self._say_hello(session)

    def _peer_fell_silent(self) -> None:
        self._fall_silent()
        if self._connection is not None:
            self._connection.flush_and_block()
        self._disconnect()
        asyncio.get_running_loop().call_soon(self.listen)
