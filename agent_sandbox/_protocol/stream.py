"""One two-way stream of notes and bytes, with flow control in each direction."""

import asyncio
import struct
from collections import deque
from collections.abc import Callable
from typing import Protocol, Self

from .frames import MAX_PAYLOAD, Kind, Note, ProtocolError, decode_note, encode_note

WINDOW = 1024 * 1024
# Charged for each frame besides its payload, so that a window also bounds the number of frames.
FRAME_COST = 128
CREDIT = struct.Struct("!I")


class StreamClosed(Exception):
    """The peer closed this stream, and takes no more."""


class ChannelBroken(Exception):
    """The whole channel is gone. The message says why."""


class Carrier(Protocol):
    """What a stream needs of its channel."""

    max_note: int

    def send(self, kind: Kind, stream: int, payload: bytes | memoryview = b"") -> None: ...
    def acknowledge_close(self, stream: int) -> None: ...
    def forget(self, stream: int) -> None: ...
    @property
    def congested(self) -> bool: ...


class Stream:
    def __init__(self, carrier: Carrier, stream_id: int) -> None:
        self.id = stream_id
        self.on_peer_close: Callable[[], object] | None = None
        self._carrier = carrier
        self._inbox: deque[tuple[Kind, bytes]] = deque()
        self._backlog: deque[tuple[Kind, memoryview]] = deque()
        self._note_so_far = bytearray()
        self._may_send = self._may_receive = WINDOW
        self._consumed = 0
        self._closed = self._peer_closed = False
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
        """Queue bytes without waiting. A writer that goes on and on must `drain` as well."""
        if self._closed or self._peer_closed:
            return
        rest = memoryview(data)
        while len(rest) > MAX_PAYLOAD:
            part = Kind.NOTE_PART if kind is Kind.NOTE else kind
            self._backlog.append((part, rest[:MAX_PAYLOAD]))
            rest = rest[MAX_PAYLOAD:]
        self._backlog.append((kind, rest))
        self.pump()

    def write_note(self, note: Note) -> None:
        self.write(Kind.NOTE, encode_note(note))

    async def drain(self) -> None:
        while self._backlog:
            await self._change()
        if self._broken is not None:
            raise ChannelBroken(self._broken)
        if self._closed or self._peer_closed:
            raise StreamClosed

    async def send(self, data: bytes) -> None:
        self.write(Kind.DATA, data)
        await self.drain()

    async def receive(self) -> Note | tuple[Kind, bytes] | None:
        """The next note or piece of bytes; None once the stream has closed."""
        while True:
            while not self._inbox:
                if self._broken is not None:
                    raise ChannelBroken(self._broken)
                if self._closed or self._peer_closed:
                    return None
                await self._change()
            kind, payload = self._inbox.popleft()
            self._grant(len(payload) + FRAME_COST)
            if kind not in (Kind.NOTE, Kind.NOTE_PART):
                return kind, payload
            self._note_so_far += payload
            if len(self._note_so_far) > self._carrier.max_note:
                raise ProtocolError(f"a note of more than {self._carrier.max_note} bytes")
            if kind is Kind.NOTE:
                whole = bytes(self._note_so_far)
                self._note_so_far.clear()
                return decode_note(whole)

    async def receive_note(self) -> Note:
        note = await self.receive()
        if not isinstance(note, dict):
            raise ProtocolError("no note where one was due")
        return note

    async def receive_data(self) -> bytes:
        """The next piece of the main bytes; empty at their end."""
        item = await self.receive()
        if item is None:
            raise StreamClosed
        if isinstance(item, dict) or item[0] is not Kind.DATA:
            raise ProtocolError("no data where some was due")
        return item[1]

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
            self._carrier.acknowledge_close(self.id)
        else:
            self._carrier.send(Kind.CLOSE, self.id)

    # The channel calls the rest.

    def deliver(self, kind: Kind, payload: bytes) -> None:
        if self._peer_closed:
            raise ProtocolError("a frame on a stream that it had closed")
        if kind is Kind.CREDIT:
            self._take_credit(payload)
        elif kind is Kind.CLOSE:
            self._end()
            if self._closed:
                self._carrier.forget(self.id)
        else:
            self._may_receive -= len(payload) + FRAME_COST
            if self._may_receive < 0:
                raise ProtocolError("more data than flow control allows")
            if not self._closed:
                self._inbox.append((kind, payload))
                self._changed.set()

    def pump(self) -> None:
        """Send as much of the backlog as the peer's window and the connection have room for."""
        while self._backlog and not self._carrier.congested:
            kind, payload = self._backlog[0]
            if len(payload) + FRAME_COST > self._may_send:
                return
            self._may_send -= len(payload) + FRAME_COST
            self._backlog.popleft()
            self._carrier.send(kind, self.id, payload)
            if not self._backlog:
                self._changed.set()

    def abort(self, reason: str) -> None:
        """The channel is gone. What has already arrived can still be read."""
        self._broken = reason
        if not self._peer_closed:
            self._end()

    def _end(self) -> None:
        self._peer_closed = True
        self._backlog.clear()
        self._changed.set()
        if self.on_peer_close is not None and not self._closed:
            self.on_peer_close()

    def _take_credit(self, payload: bytes) -> None:
        amount = CREDIT.unpack(payload)[0] if len(payload) == CREDIT.size else 0
        if not 0 < amount <= WINDOW - self._may_send:
            raise ProtocolError("credit for data that was never sent")
        self._may_send += amount
        self.pump()

    def _grant(self, cost: int) -> None:
        self._consumed += cost
        if self._consumed >= WINDOW // 4 and not self._peer_closed:
            self._carrier.send(Kind.CREDIT, self.id, CREDIT.pack(self._consumed))
            self._may_receive += self._consumed
            self._consumed = 0

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
