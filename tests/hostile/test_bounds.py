"""Each bound of docs/limits.md that honest use can reach, and that no other test does."""

import asyncio
import io
import socket
import zipfile
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from agent_sandbox import (
    Display,
    ErrorInfo,
    FileError,
    InvalidArgumentError,
    OutputFile,
    Policy,
    Result,
    Sandbox,
    scope,
)
from agent_sandbox._checkpoints import trees
from agent_sandbox._client import guest
from agent_sandbox._gateway.access import Blocked
from agent_sandbox._gateway.index.pip.pages import Distribution
from agent_sandbox._gateway.index.pip.service import PipIndex
from agent_sandbox._gateway.messages import serve
from agent_sandbox._gateway.reports import Attempt, Reports
from agent_sandbox._gateway.sniffing import sniff_stream
from agent_sandbox._protocol.byte_stream import SocketStream
from agent_sandbox._protocol.channel import HostChannel
from agent_sandbox._protocol.codec import encode_message
from agent_sandbox._protocol.frames import VERSION, Kind, encode
from agent_sandbox._protocol.messages import Hello
from tests.fuzz.streams import NO_LOG, Script
from tests.images.samples import file, layer


@pytest.fixture(scope="module")
def shared(small):
    with Sandbox(**small) as sandbox:
        sandbox.run_code("x = 1")
        yield sandbox
        assert sandbox.run_code("x").value == "1"


@pytest.mark.slow
def test_code_or_a_command_past_32_mib_is_refused(shared):
    for call in (shared.run_code, shared.exec, shared.spawn):
        with pytest.raises(InvalidArgumentError, match=r"the most is 33554432.*files\.write"):
            call("#" * 2**25)


@pytest.mark.slow
def test_one_operation_too_many_is_refused_and_a_process_can_still_be_killed(shared, monkeypatch):
    monkeypatch.setattr(guest, "MAX_REQUESTS", 2)
    processes = [shared.spawn(["sleep", "600"]) for _ in range(2)]
    for operation in (shared.run_code, shared.spawn, shared.files.read):
        with pytest.raises(InvalidArgumentError, match=r"has 2 calls.* under way"):
            operation("x")
    for process in processes:
        process.kill()
        assert shared.exec("true").ok


@pytest.mark.slow
@pytest.mark.only_on("gvisor")
async def test_a_burst_of_operations_does_not_cost_the_sandbox(shared):
    reads = [shared.files.aread("/etc/hostname") for _ in range(9000)]
    outcomes = await asyncio.gather(*reads, return_exceptions=True)
    assert {type(outcome) for outcome in outcomes} <= {bytes, InvalidArgumentError}
    assert outcomes[: guest.MAX_REQUESTS] == [b"sandbox\n"] * guest.MAX_REQUESTS


@pytest.mark.slow
@pytest.mark.only_on("gvisor")
def test_outputs_past_ten_thousand_are_left_and_the_model_is_told(shared):
    result = shared.run_code("for n in range(10_005): open(f'/outputs/{n}', 'w').close()")
    assert (result.status, len(result.files)) == ("ok", 10_000)
    assert "first 10000 files" in result.notes[0]
    assert shared.exec("find /outputs -type f -delete").ok


@pytest.mark.slow
def test_a_folder_with_too_many_entries_is_refused(shared, monkeypatch, tmp_path):
    monkeypatch.setattr("agent_sandbox._client.transfers.MAX_ENTRIES", 3)
    shared.exec("mkdir many; touch many/{a,b,c}")
    assert shared.files.list("many") == ["a", "b", "c"]
    shared.files.write("many/d", "")
    with pytest.raises(FileError, match="more than 3 entries"):
        shared.files.list("many")
    with pytest.raises(FileError, match="more than 3 entries"):
        shared.files.download("many", tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_display_past_8_mib_is_left_out_in_words(shared):
    result = shared.run_code("class Big: _repr_html_ = lambda _: 'x' * (2**23 + 1)\nBig()")
    assert (result.displays, "too large to display" in result.stderr) == ([], True)


@pytest.mark.slow
def test_a_connection_too_many_through_a_forward_is_closed(shared, monkeypatch):
    monkeypatch.setattr("agent_sandbox._sandbox.forwards.MAX_CONNECTIONS", 2)
    greeter = "import socket\ns = socket.create_server(('127.0.0.1', 8000)); print(flush=True); held = []\nwhile True: held.append(s.accept()[0]); held[-1].send(b'hi')"
    (server := shared.spawn(["python", "-c", greeter])).stdout.readline()
    address = ("127.0.0.1", shared.forward(8000))
    with ExitStack() as stack:
        clients = (stack.enter_context(socket.create_connection(address, 300)) for _ in range(3))
        assert [client.recv(2) for client in clients] == [b"hi", b"hi", b""]
    server.kill()


async def test_a_request_head_past_its_bound_is_refused_in_words():
    wire = Script([b"GET / HTTP/1.1\r\nHost: a\r\nX: " + b"a" * 2**17 + b"\r\n\r\n"])
    await serve(wire, None, Attempt(Reports(NO_LOG), "a"))
    assert wire.heard.startswith(b"HTTP/1.1 403") and b"headers are over 64 KiB" in wire.heard


async def test_a_tls_hello_past_its_bound_is_refused_in_words():
    with pytest.raises(Blocked, match="first message is too long"):
        await sniff_stream(Script([b"\x16\x03\x01\xff\xff", *[bytes(4096)] * 9]))


async def test_a_package_larger_than_the_guests_disk_is_cut_off():
    async def files_of(name):
        return {"a-1.zip": Distribution("a-1.zip", "")}

    async def content_of(file):
        while True:
            yield bytes(1000)

    index, reports = PipIndex(Policy(disk_mb=128, allow_install=["*"])), Reports(NO_LOG)
    assert index._max_file_bytes == 128 * 2**20
    index._sources = SimpleNamespace(files_of=files_of, content_of=content_of)
    index._max_file_bytes = 5000
    wire = Script([b"GET /files/a/a-1.zip HTTP/1.1\r\nHost: a\r\n\r\n"])
    await index.serve(wire, Attempt(reports, "the package index"))
    assert not wire.heard.endswith(b"0\r\n\r\n")
    assert "larger than the sandbox's disk" in reports.take_notes()[0]


def test_a_save_with_too_many_members_is_not_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(trees, "_MAX_MEMBERS", 3)
    with pytest.raises(ValueError):
        trees.unpack(io.BytesIO(layer(*map(file, "abcdefg"))), tmp_path, links=False)
    assert len(list(tmp_path.iterdir())) <= 4


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({}, 100),
        ({"value": "x" * 2**23}, 8),
        ({"text": "\U0001f600" * 2**21}, 8),
        ({"error": ErrorInfo(name="E", message="x" * 2**23)}, 8),
        ({"displays": [Display(mime="a/b", data=bytes(2**23))]}, 8),
        ({"files": [OutputFile(path="x" * 3072, size=0)] * 2048}, 8),
    ],
    ids=["small", "value", "wide", "message", "display", "files"],
)
def test_a_scope_keeps_fewer_results_whichever_part_of_them_is_large(fields, kept):
    conversation, result = scope(), Result(**fields)
    for _ in range(101):
        conversation._record(result)
    assert len(conversation.results) == kept


async def test_a_request_that_never_arrives_loses_its_connection(monkeypatch):
    monkeypatch.setattr("agent_sandbox._gateway.messages._IDLE_SECONDS", 0.01)
    wire = Script([])
    wire.read = asyncio.Event().wait
    with pytest.raises(TimeoutError):
        await serve(wire, None, Attempt(Reports(NO_LOG), "a"))


async def test_past_a_burst_a_guests_audit_events_wait_their_turn(monkeypatch):
    async def sleep(seconds):
        delays.append(seconds)

    async def record(event):
        recorded.append(event)

    delays, recorded = [], []
    clock = SimpleNamespace(time=lambda: 1000.0)
    still = SimpleNamespace(sleep=sleep, get_running_loop=lambda: clock)
    monkeypatch.setattr("agent_sandbox._gateway.rate_limit.asyncio", still)
    reports = Reports(SimpleNamespace(is_on=True, record=record))
    for _ in range(1100):
        await reports.record("denial")
    assert (len(recorded), delays[999], delays[-1]) == pytest.approx((1100, 0, 1), abs=1e-6)


async def test_a_guest_that_provokes_answers_and_reads_none_is_cut_off(monkeypatch):
    monkeypatch.setattr("agent_sandbox._protocol.channel._MAX_QUEUED_BYTES", 1000)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        host, streams = HostChannel("one"), []
        host.on_stream = streams.append
        host.connect(SocketStream(ours))
        hello = encode_message(Hello(version=VERSION, channel_id="one"))
        host.data_received(encode(Kind.HELLO, 0, hello))
        for _ in range(200):  # The loop does not run meanwhile, so nothing is sent.
            if host.broken is None:
                host.data_received(encode(Kind.OPEN, 2) + encode(Kind.CLOSE, 2))
                streams.pop().close()
        assert host.broken == "it stopped reading the channel"


def test_a_save_whose_manifest_is_too_large_is_refused(tmp_path, monkeypatch):
    with zipfile.ZipFile(path := tmp_path / "save", "w") as save:
        save.writestr("manifest.json", '{"format": "agent-microvm save", "version": 99}')
    with pytest.raises(InvalidArgumentError, match="version 99"):
        Sandbox.load(path)
    monkeypatch.setattr("agent_sandbox._checkpoints.archive._MAX_MANIFEST_BYTES", 10)
    with pytest.raises(InvalidArgumentError, match="not a saved sandbox"):
        Sandbox.load(path)
