"""Tells from a connection's first bytes whether it is TLS, HTTP or something else."""

import asyncio
import re
import ssl
from contextlib import suppress
from typing import Literal, NamedTuple

from agent_sandbox._gateway.access import Blocked
from agent_sandbox._gateway.wires import GuestWire

_LONGEST = 64 * 1024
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
    """OpenSSL reads the hello, however it is cut into records, and stops at the name."""
    if len(data) < 5 or len(data) < 5 + int.from_bytes(data[3:5]):
        return None
    names: list[str | None] = []

    def take_name(_: object, name: str | None, __: object) -> int:
        names.append(name)
        return ssl.ALERT_DESCRIPTION_INTERNAL_ERROR

    context, hello = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO()
    context.sni_callback = take_name
    hello.write(data)
    try:
        context.wrap_bio(hello, ssl.MemoryBIO(), server_side=True).do_handshake()
    except ssl.SSLWantReadError:
        return None
    except ssl.SSLError:
        pass
    if not names:
        raise Blocked("its TLS hello cannot be read")
    return Opening("tls", names[0])
