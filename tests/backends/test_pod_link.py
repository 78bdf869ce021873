"""A pod's real link and the host's end of it, joined by sockets that the tests cut at will."""

import asyncio
import os
import random
import socket
import struct
import threading
from functools import partial

import pytest

from agent_sandbox._backends.kubernetes.inputs import InputSender
from agent_sandbox._backends.kubernetes.link_stream import GuestEnded, LinkStream
from agent_sandbox._backends.outages import Outages
from agent_sandbox._client.clock import Clock
from agent_sandbox._client.deadlines import DeadlineMissed, deadline
from agent_sandbox._protocol.codec import ProtocolError, encode_message
from agent_sandbox._protocol.frames import MAX_PAYLOAD, Kind, encode
from agent_sandbox._protocol.pod_link import WINDOW_BYTES, LinkReady
from runtime.pod import inputs, link

READY = partial(LinkReady, tag="t", kernel="unknown", reachable=None, problem=None)
HELLO = encode(Kind.HELLO, 0, encode_message(READY(received=0)))


class Host:
    """Holds a LinkStream, as a Connection does, and cuts each exec after some bytes."""

    max_read_bytes = MAX_PAYLOAD

    def __init__(self, seed=0, cut_after=None):
        self.stream = LinkStream(lease_seconds=1)
        self.stream.attach(self)
        self.received = bytearray()
        self.execs = 0
        self._random = random.Random(seed)
        self._cut_after = cut_after
        self.task = asyncio.create_task(self._run())

    def data_received(self, data):
        self.received += data

    def resume_writing(self):
        pass

    async def _run(self):
        while True:
            self.execs += 1
            ours, theirs = socket.socketpair()
            with ours, theirs, socket.socket(socket.AF_UNIX) as attached:
                attached.connect(link.LINK_ADDRESS)
                socket.send_fds(attached, [b"."], [theirs.fileno()] * 2)
                ours.setblocking(False)
                self.stream.start_connection()
                writing = asyncio.create_task(self._write(ours))
                try:
                    await self._read(ours)
                finally:
                    writing.cancel()
                    await asyncio.wait([writing])

    async def _read(self, sock):
        left = self._random.randrange(1, self._cut_after) if self._cut_after else 1 << 40
        while left:
            data = await asyncio.get_running_loop().sock_recv(sock, min(left, MAX_PAYLOAD))
            left -= len(data)
            self.stream.feed(data)

    async def _write(self, sock):
        while True:
            await self.stream.has_output.wait()
            await asyncio.get_running_loop().sock_sendall(sock, self.stream.take_output())


@pytest.fixture
def guest(tmp_path, monkeypatch):
    """The guest program's socket, with a link behind it that ends when its lease does."""
    monkeypatch.chdir(tmp_path)  # The path of a Unix socket must be short.
    monkeypatch.setattr(link, "LINK_ADDRESS", "link")
    monkeypatch.setattr(link, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(inputs, "INPUTS", str(tmp_path / "in-pod"))
    (tmp_path / "in-pod").mkdir()
    ours, theirs = socket.socketpair()
    running = link.Link(theirs, READY, lease_seconds=60)
    thread = threading.Thread(target=running.run, daemon=True)
    thread.start()
    with ours, theirs:
        yield ours
        thread.join(30)
    assert not thread.is_alive(), "the link outlived its lease"


def echo(sock, size):
    while size:
        data = sock.recv(MAX_PAYLOAD)
        sock.sendall(data)
        size -= len(data)
    sock.shutdown(socket.SHUT_WR)


@pytest.mark.parametrize("seed", range(2))
async def test_every_byte_arrives_once_and_in_order_wherever_the_execs_are_cut(guest, seed):
    sent = random.Random(seed).randbytes(2 * WINDOW_BYTES + 1)
    host = Host(seed, cut_after=3 * MAX_PAYLOAD)
    host.stream.write(sent)
    threading.Thread(target=echo, args=(guest, len(sent)), daemon=True).start()
    with pytest.raises(GuestEnded):
        await asyncio.wait_for(host.task, 60)
    assert host.execs > 10
    assert host.received == sent


async def test_the_pods_inputs_follow_the_hosts(guest, tmp_path):
    def contents(folder):
        paths = sorted(folder.rglob("*"))
        return {
            p.relative_to(folder): p.is_file() and (p.read_bytes(), os.access(p, os.X_OK))
            for p in paths
        }

    staged = tmp_path / "staged"
    (staged / "folder/empty").mkdir(parents=True)
    for name, content in {
        "folder/é": b"",
        "large": os.urandom(MAX_PAYLOAD + 1),
        "same": b"1",
        "gone": b"2",
        "turns": b"3",
    }.items():
        (staged / name).write_bytes(content)
    (staged / "large").chmod(0o755)
    host = Host()
    sender = InputSender(host.stream, tmp_path)
    assert await sender.send(staged, lambda: None) is None
    assert contents(tmp_path / "in-pod") == contents(staged)
    unchanged = (tmp_path / "in-pod/same").stat().st_ino

    for name in ("gone", "turns", "large"):
        (staged / name).unlink()
    (staged / "turns").mkdir()
    (staged / "large").write_bytes(b"new")
    assert await sender.send(staged, lambda: None) is None
    assert contents(tmp_path / "in-pod") == contents(staged)
    assert (tmp_path / "in-pod/same").stat().st_ino == unchanged

    (tmp_path / "in-pod/turns").rmdir()
    (staged / "turns/file").touch()
    assert "No such file" in await sender.send(staged, lambda: None)
    host.task.cancel()


@pytest.mark.parametrize(
    "sent",
    [
        encode(Kind.DATA, 0, b"before its hello"),
        HELLO + HELLO,
        encode(Kind.HELLO, 0, encode_message(READY(received=1))),
        encode(Kind.HELLO, 0, encode_message(READY(received=-1))),
        encode(Kind.HELLO, 0, b"[]"),
        HELLO + encode(Kind.CREDIT, 0, struct.pack("!Q", 1)),
        HELLO + encode(Kind.CREDIT, 0, b"short"),
        HELLO + encode(Kind.MESSAGE, 0, b"{}"),
        HELLO + encode(Kind.OPEN, 0),
        HELLO + encode(Kind.DATA, 0, bytes(MAX_PAYLOAD + 1))[:100],
    ],
    ids=lambda _: "",
)
async def test_a_hostile_link_breaks_the_protocol(sent):
    with pytest.raises(ProtocolError):
        LinkStream(lease_seconds=1).feed(sent)


async def test_a_link_that_acknowledges_nothing_is_sent_only_a_window():
    stream = LinkStream(lease_seconds=1)
    stream.feed(HELLO)
    stream.write(bytes(3 * WINDOW_BYTES))
    assert WINDOW_BYTES <= len(stream.take_output()) <= WINDOW_BYTES + MAX_PAYLOAD
    assert stream.take_output() == b""


async def test_a_later_hello_cannot_change_what_the_pod_is():
    stream = LinkStream(lease_seconds=1)
    stream.feed(HELLO)
    stream.start_connection()
    stream.feed(encode(Kind.HELLO, 0, encode_message(READY(received=0, kernel="kata"))))
    assert stream.ready.result().kernel == "unknown"


async def test_outages_postpone_a_deadline_but_not_for_ever():
    outages = Outages(max_seconds=100)
    with pytest.raises(DeadlineMissed):
        async with deadline(1000, outages) as timer:
            first = timer.when()
            delays = []
            for _ in range(3):
                outages.record(60)
                delays.append(round(timer.when() - first))
            timer.reschedule(0)
            await asyncio.sleep(60)
    assert delays == [60, 100, 100]


async def test_a_host_tool_does_not_undo_a_postponement():
    outages = Outages(max_seconds=100)
    clock = Clock()
    async with clock.deadline(1000, outages):
        first = clock._timer.when()
        outages.record(60)
        with clock.stopped():
            assert clock._timer.when() is None
        assert clock._timer.when() >= first + 60
