"""The wire format, with no I/O: a frame is a kind, a stream id, a length and a payload."""

import json
import struct
from collections.abc import Iterator
from enum import IntEnum
from itertools import accumulate
from typing import Any, NamedTuple

VERSION = 1
MAX_PAYLOAD = 256 * 1024
HEADER = struct.Struct("!BII")
# The parser recurses in C, and overflows the stack where the application has raised Python's limit.
_DEEPEST = 32
# Each list or object is work for the garbage collector, while every other sandbox waits.
_MAX_CONTAINERS = 8192
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))

Note = dict[str, Any]


class ProtocolError(Exception):
    """The peer sent something that a correct peer never sends."""


class Kind(IntEnum):
    HELLO = 1  # starts or resumes a session
    QUIESCE = 2  # the sender's last frame until the next hello
    OPEN = 3
    CLOSE = 4  # the sender's last frame on this stream
    CREDIT = 5  # the receiver has consumed this much, so the sender may send as much again
    NOTE = 6  # a JSON object, or the last piece of one
    NOTE_PART = 7
    DATA = 8  # the stream's main bytes; an empty payload ends them
    STDERR = 9
    BLOB = 10  # bytes that the next note describes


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


def encode_note(note: Note) -> bytes:
    return json.dumps(note).encode()


def decode_note(payload: bytes) -> Note:
    if payload.count(b"[") + payload.count(b"{") > _DEEPEST:
        _check_structure(payload)
    try:
        note = json.loads(payload.decode())
    except ValueError:
        raise ProtocolError("a note that is not JSON") from None
    if not isinstance(note, dict):
        raise ProtocolError("a note that is not a JSON object")
    return note


def _check_structure(text: bytes) -> None:
    between_strings = text.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2]
    brackets = b"".join(between_strings).translate(None, _NOT_BRACKETS)
    steps = (1 if bracket in b"[{" else -1 for bracket in brackets[: 2 * _MAX_CONTAINERS])
    if max(accumulate(steps), default=0) > _DEEPEST:
        raise ProtocolError("a note that is nested too deeply")
    if len(brackets) > 2 * _MAX_CONTAINERS:
        raise ProtocolError("a note with too many lists and objects")
