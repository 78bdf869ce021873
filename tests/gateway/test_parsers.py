"""What the gateway reads of a hostile peer, with plain bytes and no guest."""

import asyncio
import ssl
from contextlib import suppress

import h11
import pytest

from agent_sandbox._bridge import run_to_completion
from agent_sandbox._gateway.access import Blocked
from agent_sandbox._gateway.messages import Peer
from agent_sandbox._gateway.sniffing import Sniffed, sniff
from agent_sandbox._gateway.streams import AsyncStream

HEAD = b"POST / HTTP/1.1\r\nHost: a\r\n"
CHUNKED = HEAD + b"Transfer-Encoding: chunked\r\n\r\n"


class Recording(AsyncStream):
    def __init__(self, *pieces):
        self.pieces = list(pieces)

    async def read(self):
        return self.pieces.pop(0) if self.pieces else b""

    async def write(self, data):
        raise AssertionError("nothing is answered")

    finish = None


async def body_of(*pieces):
    peer = Peer(Recording(*pieces), h11.SERVER)
    body = b""
    while not isinstance(event := await peer.receive(), h11.EndOfMessage):
        body += getattr(event, "data", b"")
    return body


@pytest.mark.parametrize(
    "message",
    [
        HEAD + b"X:" + b" " * 200_000 + b"\0\r\n\r\n",
        HEAD + b"X:" + b"\r\n " * 60_000 + b"\0\r\n\r\n",
        CHUNKED + b"1;" + b"\t" * 200_000 + b"\n\r\n",
        CHUNKED + b"0\r\nX:" + b" " * 200_000 + b"\0\r\n\r\n",
    ],
    ids=["header", "folded", "chunk", "trailer"],
)
async def test_white_space_that_would_take_minutes_to_parse_is_refused(message):
    with pytest.raises(h11.RemoteProtocolError, match="white space"):
        await body_of(message)


async def test_a_body_may_be_all_white_space():
    body = b" \r\n" * 5000
    assert await body_of(HEAD + b"Content-Length: 15000\r\n\r\n" + body) == body
    assert await body_of(CHUNKED + b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)) == body


async def test_reading_ahead_holds_one_read_at_most():
    wire = Recording(b"a", b"b")
    peer = Peer(wire, h11.SERVER)
    assert await peer.read_ahead() and await peer.read_ahead()
    assert wire.pieces == [b"b"]


def hello(name):
    out = ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), out, server_hostname=name).do_handshake()
    return out.read()


@pytest.mark.parametrize("name", ["api.example.com", None])
def test_a_tls_name_is_found_however_the_hello_is_cut(name):
    whole = hello(name)
    parts = whole[5:7], whole[7:90], whole[90:]
    in_records = b"".join(whole[:3] + len(part).to_bytes(2) + part for part in parts)
    for data in (whole, in_records):
        assert {sniff(data[:size]) for size in range(len(data))} == {None}
        assert sniff(data) == Sniffed("tls", name)


def test_a_hello_that_cannot_be_read_is_blocked():
    with pytest.raises(Blocked):
        sniff(hello("a.example").replace(b"\0\x09a.example", b"\xff\x09a.example"))


@pytest.mark.parametrize(
    ("data", "kind"),
    [(b"GET /a HTTP/1.1", "http"), (b"\r\nget / HTTP/1.0", "http"), (b"GET key\r\n", "other")],
)
def test_http_is_told_from_other_protocols(data, kind):
    assert sniff(data).kind == kind


async def test_a_guest_that_hangs_up_does_not_free_its_place_before_the_work_ends():
    over = asyncio.Event()
    task = asyncio.create_task(run_to_completion(over.wait()))
    for _ in range(5):
        await asyncio.sleep(0)
        task.cancel()
    assert not task.done()
    over.set()
    with pytest.raises(asyncio.CancelledError):
        await task
