"""Tells from a connection's first bytes whether it is TLS, HTTP or something else."""

import asyncio
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from agent_sandbox._gateway.access import Blocked
from agent_sandbox._gateway.wires import GuestWire

_LONGEST = 32 * 1024
_MAX_RECORDS, _HANDSHAKE, _SERVER_NAME = 64, 0x16, b"\0\0"
_REQUEST_LINE = re.compile(rb"\s*[A-Za-z-]{1,32}\s+\S+\s+HTTP/1\.")
_START_OF_REQUEST_LINE = re.compile(
    rb"[A-Z-]{1,32}( ((/|https?:)[!-~]*( (H(T(T(P(/1?)?)?)?)?)?)?)?)?"
)
# Some other protocol may be waiting for an answer to these few bytes.
_PATIENCE_SECONDS = 1


class Opening(NamedTuple):
    kind: Literal["tls", "http", "other"]
    tls_name: str | None = None


def opening_of(data: bytes) -> Opening | None:
    """None while more bytes are needed."""
    if b"\x16\x03".startswith(data[:2]):
        return _tls_opening(data)
    if _REQUEST_LINE.match(data):
        return Opening("http")
    return None if _START_OF_REQUEST_LINE.fullmatch(data) else Opening("other")


async def read_opening(wire: GuestWire) -> Opening:
    """What it reads is put back."""
    data = b""

    while (opening := opening_of(data)) is None:
        if len(data) > _LONGEST:
            raise Blocked("its first message is too long")
        more = b""
        with suppress(TimeoutError):
            async with asyncio.timeout(None if data[:1] in b"\x16" else _PATIENCE_SECONDS):
                more = await wire.read()
        if not more:
            opening = Opening("other")
            break
        data += more
    wire.put_back(data)
    return opening


def _tls_opening(data: bytes) -> Opening | None:
    """A hello may be cut into any number of records."""
    hello, at = bytearray(), 0
    for _ in range(_MAX_RECORDS):
        end = at + 5 + int.from_bytes(data[at + 3 : at + 5])
        if len(data) < end:
            return None
        if data[at] != _HANDSHAKE:
            break
        hello += data[at + 5 : end]
        if len(hello) >= (size := 4 + int.from_bytes(hello[1:4])):
            with suppress(ValueError):
                if len(names := [*_names_in(bytes(hello[4:size]))]) <= 1:
                    return Opening("tls", *names)
            break
        at = end
    raise Blocked("its TLS hello cannot be read")


def _names_in(hello: bytes) -> Iterator[str]:
    rest = hello[34:]  # after the version and the random bytes
    for width in (1, 2, 1):  # the session, the ciphers and the compression methods
        _, rest = _vector(rest, width)
    extensions = _vector(rest, 2)[0] if rest else b""
    while extensions:
        kind, (body, extensions) = extensions[:2], _vector(extensions[2:], 2)
        names = _vector(body, 2)[0] if kind == _SERVER_NAME else b""
        while names:
            name, names = _vector(names[1:], 2)
            yield name.decode("latin-1")


def _vector(data: bytes, width: int) -> tuple[bytes, bytes]:
    """What a length of that many bytes introduces, and what follows it."""
    if len(data) < (end := width + int.from_bytes(data[:width])):
        raise ValueError
    return data[width:end], data[end:]
