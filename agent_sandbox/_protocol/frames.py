"""The wire format, with no I/O: a frame is a kind, a stream id, a length and a payload."""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from .codec import ProtocolError

VERSION = 2
MAX_PAYLOAD = 256 * 1024
HEADER = struct.Struct("!BII")


class Kind(IntEnum):
    """The kinds before MESSAGE control the channel. The others carry a stream's content."""

    HELLO = 1  # starts or resumes the channel
    QUIESCE = 2  # the sender's last frame until the next hello
    OPEN = 3
    CLOSE = 4  # the sender's last frame on this stream
    CREDIT = 5  # the receiver has consumed this much, so the sender may send as much again
    MESSAGE = 6  # a message, or the last piece of one
    MESSAGE_PART = 7
    DATA = 8  # the stream's main bytes; an empty payload ends them
    STDERR = 9
    BLOB = 10  # bytes that the next message describes


class Frame(NamedTuple):
    kind: Kind
    stream: int
    payload: bytes


_KINDS = {kind.value: kind for kind in Kind}


def encode(kind: Kind, stream: int, payload: bytes | memoryview = b"") -> bytes:
    return HEADER.pack(kind, stream, len(payload)) + payload


class Decoder:
    """Turns bytes into frames. It keeps less than one frame between calls."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> Iterator[Frame]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= HEADER.size:
            code, stream, length = HEADER.unpack_from(buffer)
            if code not in _KINDS:
                raise ProtocolError(f"a frame of unknown kind {code}")
            if length > MAX_PAYLOAD:
                raise ProtocolError(f"a frame of {length} bytes")
            end = HEADER.size + length
            if len(buffer) < end:
                return
            payload = bytes(memoryview(buffer)[HEADER.size : end])
            del buffer[:end]
            yield Frame(_KINDS[code], stream, payload)
