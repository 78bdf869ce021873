"""Tells from a connection's first bytes whether it is TLS, HTTP or something else."""

import asyncio
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from agent_sandbox._gateway.access import Blocked
from agent_sandbox._gateway.streams import GuestStream

_MAX_SNIFFED_BYTES = 32 * 1024
_MAX_RECORDS = 64
_RECORD_HEADER_BYTES = 5
_HANDSHAKE_HEADER_BYTES = 4
_HANDSHAKE_RECORD = 0x16
_SERVER_NAME_EXTENSION = b"\0\0"
_REQUEST_LINE = re.compile(rb"\s*[A-Za-z-]{1,32}\s+\S+\s+HTTP/1\.")
_START_OF_REQUEST_LINE = re.compile(
    rb"[A-Z-]{1,32}( ((/|https?:)[!-~]*( (H(T(T(P(/1?)?)?)?)?)?)?)?)?"
)
# Some other protocol may be waiting for an answer to these few bytes.
_UNDECIDED_SECONDS = 1


class Sniffed(NamedTuple):
    kind: Literal["tls", "http", "other"]
    tls_name: str | None = None


def sniff(data: bytes) -> Sniffed | None:
    """Identify the protocol, or return None if more bytes are needed."""
    if b"\x16\x03".startswith(data[:2]):
        return _sniff_tls(data)
    if _REQUEST_LINE.match(data):
        return Sniffed("http")
    return None if _START_OF_REQUEST_LINE.fullmatch(data) else Sniffed("other")


async def sniff_stream(stream: GuestStream) -> Sniffed:
    """Read enough to identify the protocol, and then put it all back."""
    data = b""
    sniffed = None
    while sniffed is None:
        if len(data) > _MAX_SNIFFED_BYTES:
            raise Blocked("its first message is too long")
        # TLS is always waited for, or a slow hello would escape the check of its name.
        may_be_tls = not data or data[0] == _HANDSHAKE_RECORD
        more = b""
        with suppress(TimeoutError):
            async with asyncio.timeout(None if may_be_tls else _UNDECIDED_SECONDS):
                more = await stream.read()
        data += more
        sniffed = sniff(data) if more else Sniffed("other")
    stream.put_back(data)
    return sniffed


def _sniff_tls(data: bytes) -> Sniffed | None:
    """Reassemble the ClientHello, which may be split over several records, and read its name."""
    hello = bytearray()
    start = 0
    for _ in range(_MAX_RECORDS):
        body_start = start + _RECORD_HEADER_BYTES
        end = body_start + int.from_bytes(data[start + 3 : body_start])
        if len(data) < end:
            return None
        if data[start] != _HANDSHAKE_RECORD:
            break
        hello += data[body_start:end]
        size = _HANDSHAKE_HEADER_BYTES + int.from_bytes(hello[1:_HANDSHAKE_HEADER_BYTES])
        if len(hello) >= size:
            with suppress(ValueError):
                names = list(_names_in(bytes(hello[_HANDSHAKE_HEADER_BYTES:size])))
                if len(names) <= 1:
                    return Sniffed("tls", names[0] if names else None)
            break
        start = end
    raise Blocked("its TLS hello cannot be read")


def _names_in(hello: bytes) -> Iterator[str]:
    """Yield the server names in a ClientHello, or raise ValueError if it is malformed."""
    rest = hello[34:]  # This skips the version and the random bytes.
    for width in (1, 2, 1):  # These are the session id, the ciphers and the compression methods.
        _, rest = _vector(rest, width)
    if not rest:
        return
    extensions, _ = _vector(rest, 2)
    while extensions:
        kind = extensions[:2]
        body, extensions = _vector(extensions[2:], 2)
        if kind != _SERVER_NAME_EXTENSION:
            continue
        names, _ = _vector(body, 2)
        while names:
            name, names = _vector(names[1:], 2)
            yield name.decode("latin-1")


def _vector(data: bytes, width: int) -> tuple[bytes, bytes]:
    """Split off a value whose length is in the first `width` bytes. Return it and the rest."""
    end = width + int.from_bytes(data[:width])
    if len(data) < end:
        raise ValueError
    return data[width:end], data[end:]
