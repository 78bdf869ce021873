"""The host's end of a pod's link: one ordered byte stream over a series of exec streams.

It does no I/O. The link shares a pod with the code, so nothing that it sends is trusted.
"""

import asyncio
import os
from collections import deque

from agent_sandbox._protocol.byte_stream import Receiver
from agent_sandbox._protocol.codec import ProtocolError, decode_message, encode_message
from agent_sandbox._protocol.frames import MAX_PAYLOAD, Decoder, Frame, Kind, encode
from agent_sandbox._protocol.pod_link import InputsChanged, LinkHello, LinkReady, ReplayBuffer


class GuestEnded(Exception):
    """The link has passed on the guest program's last bytes."""


class LinkStream:
    def __init__(self, lease_seconds: float) -> None:
        loop = asyncio.get_running_loop()
        self.ready: asyncio.Future[LinkReady] = loop.create_future()
        """The link's first answer. Only that one is known to come before any code has run."""
        self.inputs_changed: asyncio.Future[InputsChanged] | None = None
        self.has_output = asyncio.Event()
        self.is_drained = asyncio.Event()
        self._lease_seconds = lease_seconds
        self._session = os.urandom(16).hex()
        self._replay = ReplayBuffer()
        self._receiver: Receiver | None = None
        self._unsent: deque[bytes] = deque()
        self._unsent_bytes = 0
        self._decoder = Decoder()
        self._output = b""
        self._is_greeted = False
        self._owes_heartbeat = False

    # These make it a `ByteStream`.

    @property
    def queued_bytes(self) -> int:
        return self._unsent_bytes

    def attach(self, receiver: Receiver) -> None:
        self._receiver = receiver

    def detach(self) -> None:
        self._receiver = None

    def write(self, data: bytes | bytearray, *, urgent: bool = True) -> None:
        with memoryview(data) as view:
            for start in range(0, len(view), MAX_PAYLOAD):
                self._queue(encode(Kind.DATA, 0, view[start : start + MAX_PAYLOAD]))
        if urgent:
            self.has_output.set()

    def send(self, kind: Kind, payload: bytes) -> None:
        """Queue a frame for the link itself."""
        self._queue(encode(kind, 0, payload))
        self.has_output.set()

    # Whoever holds the exec stream calls these.

    def start_connection(self) -> None:
        self._decoder = Decoder()
        self._is_greeted = False
        hello = LinkHello(
            session=self._session, received=self._replay.received, lease_seconds=self._lease_seconds
        )
        self._output = encode(Kind.HELLO, 0, encode_message(hello))
        self.has_output.set()

    def send_heartbeat(self) -> None:
        self._owes_heartbeat = True
        self.has_output.set()

    def take_output(self) -> bytes:
        self.has_output.clear()
        pieces = [self._output]
        self._output = b""
        if self._is_greeted:
            if self._owes_heartbeat or self._replay.owes_acknowledgement:
                self._owes_heartbeat = False
                pieces.append(self._replay.acknowledgement())
            pieces += self._frames_that_fit()
        return b"".join(pieces)

    def feed(self, data: bytes) -> None:
        for frame in self._decoder.feed(data):
            if (frame.kind is Kind.HELLO) == self._is_greeted:
                raise ProtocolError("a frame of its link's out of turn")
            self._take(frame)
        if self._replay.owes_acknowledgement:
            self.has_output.set()

    def _queue(self, frame: bytes) -> None:
        self._unsent.append(frame)
        self._unsent_bytes += len(frame)
        self.is_drained.clear()

    def _frames_that_fit(self) -> list[bytes]:
        frames = []
        while self._unsent and self._replay.has_room:
            frame = self._unsent.popleft()
            self._unsent_bytes -= len(frame)
            self._replay.keep(frame)
            frames.append(frame)
        if not self._unsent:
            self.is_drained.set()
        if frames and self._receiver is not None:
            self._receiver.resume_writing()
        return frames

    def _take(self, frame: Frame) -> None:
        if frame.kind is Kind.HELLO:
            self._take_hello(decode_message(frame.payload, LinkReady))
        elif frame.kind is Kind.CREDIT:
            self._replay.take_acknowledgement(frame)
            if self._unsent:
                self.has_output.set()
        else:
            self._replay.count(frame)
            self._deliver(frame)

    def _take_hello(self, ready: LinkReady) -> None:
        self._output += self._replay.resume(ready.received)
        self._is_greeted = True
        self.has_output.set()
        if not self.ready.done():
            self.ready.set_result(ready)

    def _deliver(self, frame: Frame) -> None:
        awaited = self.inputs_changed
        if frame.kind is Kind.DATA:
            if self._receiver is not None:
                self._receiver.data_received(frame.payload)
        elif frame.kind is Kind.CLOSE:
            raise GuestEnded
        elif frame.kind is Kind.MESSAGE and awaited is not None and not awaited.done():
            awaited.set_result(decode_message(frame.payload, InputsChanged))
        else:
            raise ProtocolError("a frame of its link's that nobody asked for")
