"""What the host and a pod's link container say over an exec stream, which may drop at any time.

Each connection starts with a HELLO in both directions. CREDIT frames carry how many other frames
have arrived, and the host's also serve as heartbeats. Those other frames are kept until they are
acknowledged, and sent again on the next connection: DATA is the guest's channel, BLOB and MESSAGE
change the inputs, and CLOSE says that the guest program has ended.
"""

import struct
from collections import deque
from typing import Annotated, Literal

from .codec import Message, ProtocolError, max_length
from .frames import HEADER, Frame, Kind, encode

WINDOW_BYTES = 4 * 1024 * 1024
MAX_PROBLEM_LENGTH = 2000
_ACKNOWLEDGE_BYTES = 256 * 1024
_COUNT = struct.Struct("!Q")

_Text = Annotated[str, max_length(MAX_PROBLEM_LENGTH, "a text that is too long")]


class LinkHello(Message):
    session: str
    received: int
    lease_seconds: float
    """The pod ends once the host has been silent for this long."""


class LinkReady(Message):
    """The link's answer. What it says of the pod was found out before any code ran there."""

    received: int
    tag: _Text
    kernel: Literal["gvisor", "kata", "unknown"]
    reachable: _Text | None
    """An address outside the pod that accepted a connection."""
    problem: _Text | None
    """Why the interpreter could not be started."""


class InputChange(Message):
    """A file's content is in the BLOB frames before this. `end` asks for `InputsChanged`."""

    action: Literal["remove", "folder", "file", "end"]
    path: str = ""
    is_executable: bool = False
    mtime_ns: int = 0


class InputsChanged(Message):
    problem: _Text | None


class ReplayBuffer:
    """One end's count of the frames that it has received, and its unacknowledged frames."""

    def __init__(self) -> None:
        self.received = 0
        self._bytes_to_acknowledge = 0
        self._acknowledged = 0
        self._frames: deque[bytes] = deque()
        self._frame_bytes = 0

    @property
    def has_room(self) -> bool:
        return self._frame_bytes < WINDOW_BYTES

    @property
    def owes_acknowledgement(self) -> bool:
        return self._bytes_to_acknowledge >= _ACKNOWLEDGE_BYTES

    def keep(self, frame: bytes) -> None:
        self._frames.append(frame)
        self._frame_bytes += len(frame)

    def resume(self, received_by_peer: int) -> bytes:
        """Return what the peer has missed."""
        self._forget(received_by_peer)
        return b"".join(self._frames)

    def count(self, frame: Frame) -> None:
        self.received += 1
        self._bytes_to_acknowledge += HEADER.size + len(frame.payload)

    def acknowledgement(self) -> bytes:
        self._bytes_to_acknowledge = 0
        return encode(Kind.CREDIT, 0, _COUNT.pack(self.received))

    def take_acknowledgement(self, frame: Frame) -> None:
        if len(frame.payload) != _COUNT.size:
            raise ProtocolError("an acknowledgement of the wrong length")
        self._forget(_COUNT.unpack(frame.payload)[0])

    def _forget(self, received_by_peer: int) -> None:
        if not 0 <= received_by_peer - self._acknowledged <= len(self._frames):
            raise ProtocolError("an acknowledgement of frames that were never sent")
        while self._acknowledged < received_by_peer:
            self._frame_bytes -= len(self._frames.popleft())
            self._acknowledged += 1
