"""One two-way stream of messages and bytes, with flow control in each direction."""

import asyncio
import struct
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

from .codec import M, Message, ProtocolError, decode_message, encode_message
from .frames import MAX_PAYLOAD, Kind
from .messages import Reply, Request

WINDOW = 1024 * 1024
# Charged for each frame besides its payload, so that a window also bounds the number of frames.
FRAME_COST = 128
CREDIT = struct.Struct("!I")


class StreamClosed(Exception):
    """The peer closed this stream, and takes no more."""


class ChannelBroken(Exception):
    """The whole channel is gone."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class Chunk(NamedTuple):
    """The payload of one DATA, STDERR or BLOB frame."""

    kind: Kind
    data: bytes


class Transport(Protocol):
    """What a stream needs of its channel."""

    incoming_type: type[Message]
    """The base class of the messages that the peer may send."""
    max_message_bytes: int

    def send(self, kind: Kind, stream: int, payload: bytes | memoryview = b"") -> None: ...
    def acknowledge_close(self, stream: int) -> None: ...
    def forget(self, stream: int) -> None: ...
    @property
    def congested(self) -> bool: ...


class Stream:
    def __init__(self, transport: Transport, stream_id: int) -> None:
        self.id = stream_id
        self.on_peer_close: Callable[[], object] | None = None
        self._transport = transport
        self._inbox: deque[tuple[Kind, bytes]] = deque()
        self._backlog: deque[tuple[Kind, memoryview]] = deque()
        self._partial_message = bytearray()
        self._send_window = WINDOW
        self._receive_window = WINDOW
        self._consumed = 0
        self._closed = False
        self._peer_closed = False
        self._broken: str | None = None
        self._changed = asyncio.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def congested(self) -> bool:
        return bool(self._backlog)

    @property
    def backlog_bytes(self) -> int:
        return sum(len(payload) for _, payload in self._backlog)

    @property
    def closed(self) -> bool:
        return self._closed

    @property
    def broken(self) -> bool:
        return self._broken is not None

    def write(self, kind: Kind, data: bytes) -> None:
        """Queue bytes without waiting. A caller that keeps writing must also call `drain`."""
        if self._closed or self._peer_closed:
            return
        rest = memoryview(data)
        while len(rest) > MAX_PAYLOAD:
            part = Kind.MESSAGE_PART if kind is Kind.MESSAGE else kind
            self._backlog.append((part, rest[:MAX_PAYLOAD]))
            rest = rest[MAX_PAYLOAD:]
        self._backlog.append((kind, rest))
        self.send_backlog()

    def write_message(self, message: Message) -> None:
        self.write(Kind.MESSAGE, encode_message(message))

    def write_reply(self, request: Request[Reply], reply: Reply) -> None:
        """Like `write_message`. The request is given so that mypy checks the reply's type."""
        self.write_message(reply)

    async def drain(self) -> None:
        while self._backlog:
            await self._wait_for_change()
        if self._broken is not None:
            raise ChannelBroken(self._broken)
        if self._closed or self._peer_closed:
            raise StreamClosed

    async def send(self, data: bytes) -> None:
        self.write(Kind.DATA, data)
        await self.drain()

    async def receive(self) -> Message | Chunk | None:
        """Return the next message or piece of bytes, or None once the stream has closed."""
        while True:
            while not self._inbox:
                if self._broken is not None:
                    raise ChannelBroken(self._broken)
                if self._closed or self._peer_closed:
                    return None
                await self._wait_for_change()
            kind, payload = self._inbox.popleft()
            self._give_credit(len(payload) + FRAME_COST)
            if kind not in (Kind.MESSAGE, Kind.MESSAGE_PART):
                return Chunk(kind, payload)
            self._partial_message += payload
            max_bytes = self._transport.max_message_bytes
            if len(self._partial_message) > max_bytes:
                raise ProtocolError(f"a message of more than {max_bytes} bytes")
            if kind is Kind.MESSAGE:
                encoded = bytes(self._partial_message)
                self._partial_message.clear()
                return decode_message(encoded, self._transport.incoming_type)

    async def receive_message(self, expected: type[M]) -> M:
        item = await self.receive()
        if isinstance(item, expected):
            return item
        if isinstance(item, Message):
            raise ProtocolError("a message of an unexpected type")
        raise ProtocolError("no message where one was due")

    async def receive_data(self) -> bytes:
        """Return the next piece of the main bytes, which is empty at their end."""
        item = await self.receive()
        if item is None:
            raise StreamClosed
        if not isinstance(item, Chunk) or item.kind is not Kind.DATA:
            raise ProtocolError("no data where some was due")
        return item.data

    def close(self) -> None:
        """End the stream in both directions, and drop whatever is not yet sent."""
        if self._closed:
            return
        self._closed = True
        self._inbox.clear()
        self._backlog.clear()
        self._changed.set()
        if self._broken is not None:
            return
        if self._peer_closed:
            self._transport.acknowledge_close(self.id)
        else:
            self._transport.send(Kind.CLOSE, self.id)

    # Only the channel calls the methods below.

    def deliver(self, kind: Kind, payload: bytes) -> None:
        if self._peer_closed:
            raise ProtocolError("a frame on a stream that it had closed")
        if kind is Kind.CREDIT:
            self._take_credit(payload)
        elif kind is Kind.CLOSE:
            self._on_peer_closed()
            if self._closed:
                self._transport.forget(self.id)
        else:
            self._receive_window -= len(payload) + FRAME_COST
            if self._receive_window < 0:
                raise ProtocolError("more data than flow control allows")
            if not self._closed:
                self._inbox.append((kind, payload))
                self._changed.set()

    def send_backlog(self) -> None:
        """Send as much of the backlog as the peer's window and the connection have room for."""
        while self._backlog and not self._transport.congested:
            kind, payload = self._backlog[0]
            cost = len(payload) + FRAME_COST
            if cost > self._send_window:
                return
            self._send_window -= cost
            self._backlog.popleft()
            self._transport.send(kind, self.id, payload)
            if not self._backlog:
                self._changed.set()

    def abort(self, reason: str) -> None:
        """The channel is gone. What has already arrived can still be read."""
        self._broken = reason
        if not self._peer_closed:
            self._on_peer_closed()

    def _on_peer_closed(self) -> None:
        self._peer_closed = True
        self._backlog.clear()
        self._changed.set()
        if self.on_peer_close is not None and not self._closed:
            self.on_peer_close()

    def _take_credit(self, payload: bytes) -> None:
        amount = CREDIT.unpack(payload)[0] if len(payload) == CREDIT.size else 0
        if not 0 < amount <= WINDOW - self._send_window:
            raise ProtocolError("credit for data that was never sent")
        self._send_window += amount
        self.send_backlog()

    def _give_credit(self, cost: int) -> None:
        self._consumed += cost
        if self._consumed >= WINDOW // 4 and not self._peer_closed:
            self._transport.send(Kind.CREDIT, self.id, CREDIT.pack(self._consumed))
            self._receive_window += self._consumed
            self._consumed = 0

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
