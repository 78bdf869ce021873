"""Multiplexes streams over a byte stream that a snapshot may replace.

The host sends a hello with the channel's id, and the guest answers. Before a snapshot each side
sends QUIESCE and holds all later frames, so that no byte is in flight. The next hello releases them
if it has the same id. If it has another, the guest is a clone and drops its streams.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable

from .byte_stream import SEND_BYTES, ByteStream, SocketLike, SocketStream
from .codec import Message, ProtocolError, decode_message, encode_message
from .frames import VERSION, Decoder, Frame, Kind, encode
from .messages import MAX_MESSAGE_BYTES_TO_GUEST, MAX_MESSAGE_BYTES_TO_HOST, Hello, ToGuest, ToHost
from .stream import ChannelBroken, Stream

MAX_STREAMS = 8192
_CONGESTED_BYTES = 1024 * 1024
# Only a peer that provokes replies and never reads them can queue this much.
_MAX_QUEUED_BYTES = 16 * 1024 * 1024


class Channel(ABC):
    """What the two ends have in common. The host's streams have odd ids, the guest's even."""

    incoming_type: type[Message]
    max_message_bytes: int
    max_read_bytes: int
    max_peer_streams: int

    def __init__(self, first_stream_id: int) -> None:
        self.on_stream: Callable[[Stream], object] | None = None
        self.on_broken: Callable[[str], object] | None = None
        self.broken: str | None = None
        """Why the channel has ended, or None while it works."""
        self.messages = 0
        """How many frames of messages or data have passed, in either direction."""
        self._first_stream_id = first_stream_id
        self._next_stream_id = first_stream_id
        self._streams: dict[int, Stream] = {}
        self._peer_streams: set[int] = set()
        self._decoder = Decoder()
        self._byte_stream: ByteStream | None = None
        self._held: bytearray | None = bytearray()
        """The frames that wait for the next hello, or None while frames are sent at once."""

    def open(self) -> Stream:
        if len(self._streams) >= MAX_STREAMS:
            self.abort(f"more than {MAX_STREAMS} streams were left open")
        if self.broken is not None:
            raise ChannelBroken(self.broken)
        stream = Stream(self, self._next_stream_id)
        self._streams[stream.id] = stream
        self._next_stream_id += 2
        self.send(Kind.OPEN, stream.id)
        return stream

    def abort(self, reason: str) -> None:
        if self.broken is None:
            self.broken = reason
            self._detach()
            self._drop_streams(reason)
            if self.on_broken is not None:
                self.on_broken(reason)

    @property
    def own_streams(self) -> int:
        """How many streams that this end opened the peer may still count as open."""
        return len(self._streams) - len(self._peer_streams)

    @property
    def peer_streams(self) -> int:
        """How many streams that the peer opened are still open at this end."""
        return sum(not self._streams[stream].closed for stream in self._peer_streams)

    # Streams call these.

    @property
    def congested(self) -> bool:
        return self._queued_bytes() > _CONGESTED_BYTES

    def send(
        self, kind: Kind, stream: int, payload: bytes | memoryview = b"", *, urgent: bool = True
    ) -> None:
        if kind >= Kind.MESSAGE:
            self.messages += 1
        if self._held is not None:
            self._held += encode(kind, stream, payload)
        elif self._byte_stream is not None:
            self._byte_stream.write(encode(kind, stream, payload), urgent=urgent)
        if self._queued_bytes() > _MAX_QUEUED_BYTES:
            self.abort("it stopped reading the channel")

    def acknowledge_close(self, stream: int) -> None:
        # The peer needs this only to open another stream, so it is urgent only for its own.
        self.send(Kind.CLOSE, stream, urgent=stream in self._peer_streams)
        self.forget(stream)

    def forget(self, stream: int) -> None:
        self._streams.pop(stream, None)
        self._peer_streams.discard(stream)

    # The byte stream calls these.

    def data_received(self, data: bytes) -> None:
        try:
            for frame in self._decoder.feed(data):
                self._dispatch(frame)
                if self.broken is not None:
                    return
        except ProtocolError as error:
            self.abort(f"it broke the protocol with {error}")

    def resume_writing(self) -> None:
        for stream in list(self._streams.values()):
            stream.send_backlog()

    def connection_lost(self) -> None:
        self.abort("its connection closed")

    def _queued_bytes(self) -> int:
        held = 0 if self._held is None else len(self._held)
        unsent = 0 if self._byte_stream is None else self._byte_stream.queued_bytes
        return held + unsent

    def _attach(self, byte_stream: ByteStream) -> None:
        self._detach()
        self._decoder = Decoder()
        self._byte_stream = byte_stream
        byte_stream.attach(self)

    def _detach(self) -> None:
        if self._byte_stream is not None:
            self._byte_stream.detach()
            self._byte_stream = None

    def _send_hello(self, channel_id: str) -> None:
        held = self._held
        self._held = None
        self.send(Kind.HELLO, 0, encode_message(Hello(version=VERSION, channel_id=channel_id)))
        if held and self._byte_stream is not None:
            self._byte_stream.write(held)
        self.resume_writing()

    def _send_quiesce(self) -> None:
        self.send(Kind.QUIESCE, 0)
        self._held = bytearray()

    def _drop_streams(self, reason: str) -> None:
        streams = self._streams
        self._streams = {}
        self._peer_streams.clear()
        self._next_stream_id = self._first_stream_id
        self._held = bytearray()
        for stream in streams.values():
            stream.abort(reason)

    def _dispatch(self, frame: Frame) -> None:
        if frame.kind is Kind.HELLO:
            hello = decode_message(frame.payload, Hello)
            if hello.version != VERSION:
                raise ProtocolError(f"a hello that is not of version {VERSION}")
            self._on_hello(hello.channel_id)
        elif frame.kind is Kind.QUIESCE:
            self._on_quiesce()
        elif frame.kind is Kind.OPEN:
            self._accept(frame.stream)
        elif frame.stream in self._streams:
            if frame.kind >= Kind.MESSAGE:
                self.messages += 1
            self._streams[frame.stream].deliver(frame.kind, frame.payload)
        else:
            raise ProtocolError("a frame on an unknown stream")

    def _accept(self, stream_id: int) -> None:
        is_ours = stream_id % 2 == self._first_stream_id % 2
        if self.on_stream is None or is_ours or stream_id in self._streams:
            raise ProtocolError("a stream that it may not open")
        if len(self._peer_streams) >= self.max_peer_streams:
            raise ProtocolError(f"more than {self.max_peer_streams} streams at once")
        stream = Stream(self, stream_id)
        self._streams[stream_id] = stream
        self._peer_streams.add(stream_id)
        self.on_stream(stream)

    @abstractmethod
    def _on_hello(self, channel_id: str) -> None: ...

    @abstractmethod
    def _on_quiesce(self) -> None: ...


class HostChannel(Channel):
    incoming_type: type[Message] = ToHost
    max_message_bytes = MAX_MESSAGE_BYTES_TO_HOST
    # Every other sandbox waits while the frames of one read are handled.
    max_read_bytes = 256 * 1024
    max_peer_streams = 128

    def __init__(self, channel_id: str) -> None:
        super().__init__(first_stream_id=1)
        self._channel_id = channel_id
        self._expects_hello = False
        self._quiesced: asyncio.Event | None = None

    def connect(self, stream: ByteStream) -> None:
        """Start the channel, or resume it after `quiesce`. The caller still owns the stream."""
        if self.broken is None:
            self._attach(stream)
            self._expects_hello = True
            self._send_hello(self._channel_id)

    async def quiesce(self) -> None:
        """Return once no byte is in flight. The caller sets the deadline."""
        if self.broken is None:
            self._quiesced = asyncio.Event()
            self._send_quiesce()
            await self._quiesced.wait()
        if self.broken is not None:
            raise ChannelBroken(self.broken)

    def abort(self, reason: str) -> None:
        super().abort(reason)
        if self._quiesced is not None:
            self._quiesced.set()

    def _dispatch(self, frame: Frame) -> None:
        is_hello = frame.kind is Kind.HELLO
        if self._byte_stream is None or is_hello != self._expects_hello:
            raise ProtocolError("a frame out of turn")
        super()._dispatch(frame)

    def _on_hello(self, channel_id: str) -> None:
        if channel_id != self._channel_id:
            raise ProtocolError("a hello for another channel")
        self._expects_hello = False

    def _on_quiesce(self) -> None:
        if self._quiesced is None:
            raise ProtocolError("a quiesce that nobody asked for")
        self._detach()
        self._quiesced.set()
        self._quiesced = None


class GuestChannel(Channel):
    incoming_type: type[Message] = ToGuest
    max_message_bytes = MAX_MESSAGE_BYTES_TO_GUEST
    max_read_bytes = SEND_BYTES
    max_peer_streams = MAX_STREAMS

    def __init__(self, wait_for_host: Callable[[], tuple[SocketLike, bytes]]) -> None:
        """`wait_for_host` blocks until the host sends, and returns the socket and those bytes."""
        super().__init__(first_stream_id=2)
        self._wait_for_host = wait_for_host
        self._channel_id: str | None = None

    def listen(self) -> None:
        host, first_bytes = self._wait_for_host()
        self._attach(SocketStream(host))
        self.data_received(first_bytes)

    def _on_hello(self, channel_id: str) -> None:
        if channel_id != self._channel_id:
            self._channel_id = channel_id
            self._drop_streams("the guest was cloned")
        self._send_hello(channel_id)

    def _on_quiesce(self) -> None:
        self._send_quiesce()
        if isinstance(self._byte_stream, SocketStream):
            self._byte_stream.flush_and_block()
        self._detach()
        asyncio.get_running_loop().call_soon(self.listen)
