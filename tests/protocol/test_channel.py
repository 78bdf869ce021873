import asyncio
import socket
from contextlib import ExitStack

import pytest

from agent_sandbox._protocol.channel import GuestChannel, HostChannel
from agent_sandbox._protocol.frames import MAX_PAYLOAD, Kind, ProtocolError, encode, encode_note
from agent_sandbox._protocol.stream import CREDIT, WINDOW, ChannelBroken, StreamClosed

HELLO = encode(Kind.HELLO, 0, encode_note({"version": 1, "session": "one"}))


@pytest.fixture
def pair():
    with ExitStack() as stack:
        yield lambda: tuple(map(stack.enter_context, socket.socketpair()))


class Ends:
    """A host and a guest on one loop. The guest's wait for the host is a hook, not a block."""

    def __init__(self, pair):
        self.pair, self.accepted = pair, asyncio.Queue()
        self.host, self.guest = HostChannel("one"), GuestChannel(lambda: self.waiting_on)
        self.guest.on_stream = self.accepted.put_nowait
        self.listen, self.guest.listen = self.guest.listen, lambda: None
        self.connect(self.host)

    def connect(self, host):
        ours, theirs = self.pair()
        host.connect(ours)
        self.waiting_on = theirs, b""
        self.listen()

    async def stream(self):
        return self.host.open(), await self.accepted.get()


@pytest.fixture
async def ends(pair):
    ends = Ends(pair)
    yield ends
    ends.host.abort("the test is over")
    ends.guest.abort("the test is over")


async def read(stream, size):
    data = b""
    while len(data) < size:
        data += await stream.receive_data()
    return data


async def test_notes_and_bytes_arrive_in_order_on_their_own_streams(ends):
    (first, first_peer), (second, second_peer) = await ends.stream(), await ends.stream()
    first.write_note({"long": "x" * 3 * MAX_PAYLOAD})
    second.write(Kind.DATA, b"second")
    first.write(Kind.STDERR, b"first")
    assert await second_peer.receive() == (Kind.DATA, b"second")
    assert await first_peer.receive() == {"long": "x" * 3 * MAX_PAYLOAD}
    assert await first_peer.receive() == (Kind.STDERR, b"first")


async def test_an_unread_stream_stops_its_writer_and_no_other(ends):
    (slow, slow_peer), (other, other_peer) = await ends.stream(), await ends.stream()
    sending = asyncio.create_task(slow.send(data := bytes(range(256)) * (WINDOW // 64)))
    for _ in range(20):
        await other.send(b"ping")
        assert await other_peer.receive_data() == b"ping"
    assert not sending.done()
    assert slow.backlog_bytes >= len(data) - WINDOW
    assert await read(slow_peer, len(data)) == data
    await sending


async def test_closing_tells_the_peer_and_frees_both_ends(ends):
    for _ in range(50):
        ours, theirs = await ends.stream()
        await theirs.send(b"last")
        theirs.close()
        assert [await ours.receive(), await ours.receive()] == [(Kind.DATA, b"last"), None]
        with pytest.raises(StreamClosed):
            await ours.send(b"more")
        ours.close()
    assert len(ends.host._streams) == 0
    assert len(ends.guest._streams) <= 1


async def test_streams_outlive_a_connection_that_is_replaced(ends):
    ours, theirs = await ends.stream()
    sending = asyncio.create_task(theirs.send(data := bytes(range(256)) * (WINDOW // 100)))
    # A guest blocks to flush, and here it shares a thread with the host, so let the window arrive.
    while not theirs.congested or ends.guest._queued():
        await asyncio.sleep(0)
    ours.write(Kind.DATA, b"before ")
    await ends.host.quiesce()
    ours.write(Kind.DATA, b"between")
    ends.connect(ends.host)
    assert await read(theirs, 14) == b"before between"
    assert await read(ours, len(data)) == data
    await sending


async def test_a_clone_drops_the_streams_of_its_source(ends):
    _, theirs = await ends.stream()
    await ends.host.quiesce()
    theirs.write(Kind.DATA, b"for the source alone")
    ends.connect(clone := HostChannel("two"))
    with pytest.raises(ChannelBroken, match="cloned"):
        await theirs.receive()
    theirs.close()
    ours = clone.open()
    await (await ends.accepted.get()).send(b"fresh")
    assert await ours.receive_data() == b"fresh"
    clone.abort("the test is over")


@pytest.mark.parametrize(
    ("wire", "reason"),
    [
        (encode(Kind.DATA, 1, b"x"), "out of turn"),
        (encode(Kind.HELLO, 0, encode_note({"version": 2, "session": "one"})), "version 1"),
        (encode(Kind.HELLO, 0, encode_note({"version": 1, "session": "two"})), "another session"),
        (HELLO + HELLO, "out of turn"),
        (HELLO + b"\xff" * 9, "unknown kind"),
        (HELLO + encode(Kind.DATA, 3, b"x"), "unknown stream"),
        (HELLO + encode(Kind.OPEN, 2), "may not open"),
        (HELLO + encode(Kind.QUIESCE, 0), "nobody asked"),
        (HELLO + encode(Kind.CREDIT, 1, CREDIT.pack(1)), "never sent"),
        (HELLO + encode(Kind.CLOSE, 1) * 2, "had closed"),
        (HELLO + encode(Kind.DATA, 1, bytes(MAX_PAYLOAD)) * 5, "flow control"),
        (HELLO + encode(Kind.DATA, 1) * 10_000, "flow control"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_guest_that_breaks_the_protocol_breaks_the_channel(pair, wire, reason):
    ours, theirs = pair()
    theirs.setblocking(False)
    host, broken = HostChannel("one"), asyncio.get_running_loop().create_future()
    host.on_broken = broken.set_result
    host.connect(ours)
    host.open()
    sending = asyncio.create_task(asyncio.get_running_loop().sock_sendall(theirs, wire))
    assert reason in await broken
    sending.cancel()
    with pytest.raises(ChannelBroken):
        host.open()


async def test_the_host_takes_no_endless_note(ends):
    ours, theirs = await ends.stream()
    theirs.write_note({"long": "x" * 2 * MAX_PAYLOAD})
    with pytest.raises(ProtocolError, match="a note of more than"):
        await ours.receive()
