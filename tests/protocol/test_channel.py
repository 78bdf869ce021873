import asyncio
import socket
from contextlib import ExitStack

import pytest

from agent_sandbox._protocol.byte_stream import SocketStream
from agent_sandbox._protocol.channel import GuestChannel, HostChannel
from agent_sandbox._protocol.codec import ProtocolError, encode_message
from agent_sandbox._protocol.frames import MAX_PAYLOAD, VERSION, Kind, encode
from agent_sandbox._protocol.messages import Done, FileSize, Hello, Ping, ReadFile, ResolveHost
from agent_sandbox._protocol.stream import CREDIT, WINDOW, ChannelBroken, StreamClosed


def hello(version, channel_id):
    return encode(Kind.HELLO, 0, encode_message(Hello(version=version, channel_id=channel_id)))


HELLO = hello(VERSION, "one")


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
        host.connect(SocketStream(ours))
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


async def test_messages_and_bytes_arrive_in_order_on_their_own_streams(ends):
    (first, first_peer), (second, second_peer) = await ends.stream(), await ends.stream()
    first.write_message(ReadFile(path="x" * 3 * MAX_PAYLOAD))
    second.write(Kind.DATA, b"second")
    first.write(Kind.STDERR, b"first")
    assert await second_peer.receive() == (Kind.DATA, b"second")
    assert await first_peer.receive() == ReadFile(path="x" * 3 * MAX_PAYLOAD)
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
    while not theirs.congested or ends.guest._queued_bytes():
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
        (hello(VERSION - 1, "one"), f"version {VERSION}"),
        (hello(VERSION, "two"), "another channel"),
        (encode(Kind.HELLO, 0, encode_message(Done())), "unexpected type"),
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
    host.connect(SocketStream(ours))
    host.open()
    sending = asyncio.create_task(asyncio.get_running_loop().sock_sendall(theirs, wire))
    assert reason in await broken
    sending.cancel()
    with pytest.raises(ChannelBroken) as raised:
        host.open()
    assert raised.value.reason == host.broken


async def test_the_host_takes_no_endless_message(ends):
    ours, theirs = await ends.stream()
    theirs.write_message(ResolveHost(host="x" * 2 * MAX_PAYLOAD))
    with pytest.raises(ProtocolError, match="a message of more than"):
        await ours.receive()


async def test_each_end_takes_only_the_messages_of_its_direction(ends):
    ours, theirs = await ends.stream()
    for stream in (ours, theirs):
        stream.write_message(Ping())
        stream.write_message(Done())
    assert await theirs.receive() == Ping()
    for stream in (theirs, ours):
        with pytest.raises(ProtocolError, match="unexpected type"):
            await stream.receive()
    assert await ours.receive() == Done()


async def test_only_the_expected_message_is_taken_where_one_is_due(ends):
    ours, theirs = await ends.stream()
    theirs.write_message(Done())
    theirs.write_message(FileSize(size=1))
    theirs.write(Kind.DATA, b"x")
    theirs.close()
    assert await ours.receive_message(Done) == Done()
    for reason in ("unexpected type", "no message", "no message"):
        with pytest.raises(ProtocolError, match=reason):
            await ours.receive_message(Done)
