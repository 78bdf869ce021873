"""A guest that abuses the streams that last: its own, a process's and a forward's."""

import socket

import pytest

from agent_sandbox import SandboxLostError
from tests.hostile.cases import cases

pytestmark = pytest.mark.slow

KILLED = 137


@cases(
    "script, reason",
    {
        "too many": ("for n in count(2, 2): frame(OPEN, on=n)", "more than 128 streams"),
        "a flood": ("frame(OPEN, on=2)\nwhile True: frame(DATA, bytes(99999), on=2)", "flow control"),
    },
    {"a flood of nothing": ("frame(OPEN, on=2)\nwhile True: raw(encode(DATA, 2) * 999)", "flow control")},
)  # fmt: skip
def test_a_guest_that_overruns_its_own_streams_is_lost(hostile, script, reason):
    result = hostile({"run_code": script}).run_code("1", timeout=600)
    assert (result.status, reason in result.error.message) == ("lost", True)


def test_nonsense_for_the_gateway_ends_only_its_stream(hostile):
    script = r"""
requests = [b"", b"[" * 9999, b"{}", message([]), message("GatewayRequest"), message("Done"), message("Ping")]
requests += [message("OpenConnection", host=1, port={}), message("ResolveHost", host="\ud800")]
requests += [message("OpenConnection", host="a" * 99999, port=port) for port in (True, -1, 2**70, 80)]
requests += [message("OpenPackageIndex")]
for first in requests:
    for kind, rest in ((DATA, b"\0" * 99), (DATA, b"GET /../ HTTP/1.1\r\n\r\n"), (BLOB, b""), (MESSAGE, b"{}")):
        with channel.open() as own:
            own.write(MESSAGE, first); own.write(kind, rest); own.write(DATA, b"")
            while await own.receive(): pass
end()"""
    result = hostile({"run_code": script}).run_code("1", timeout=600)
    assert (result.status, result.state_lost) == ("ok", False)
    assert len(result.notes) <= 6 and all(note.isprintable() for note in result.notes)


@pytest.mark.only_on("gvisor")
def test_streams_that_are_held_open_with_bulky_requests_cost_little(hostile):
    script = """
with channel.open() as refused:
    refused.write(MESSAGE, message("OpenPackageIndex", padding=["ab"] * 40_000))
    assert await refused.receive() is None
while channel.own_streams: await sleep(0.001)
bulky = message("OpenPackageIndex") + b" " * 250_000
for _ in range(128):
    own = channel.open()
    own.write(MESSAGE, bulky)
    await own.send(b"GET /")
await own.send(b" HTTP/1.1\\r\\nHost: a\\r\\n\\r\\n")
await stream.send(await own.receive_data())
end()"""
    assert (
        hostile({"run_code": script}).run_code("1", timeout=600).stdout.startswith("HTTP/1.1 403")
    )


@pytest.mark.only_on("gvisor")
def test_streams_that_come_and_go_leave_nothing_behind(hostile, eventually):
    script = """
for _ in range(30):
    for _ in range(100): channel.open().close()
    while channel.own_streams: await sleep(0.001)
end()"""
    sandbox = hostile({"run_code": script})
    assert sandbox.run_code("1", timeout=600).ok
    eventually(lambda: not sandbox._session.gateway._tasks)
    assert len(sandbox._session.lifecycle.running_guest.channel._streams) <= 1


@pytest.mark.only_on("gvisor")
def test_a_guest_that_never_lets_a_stream_go_is_lost(hostile, monkeypatch):
    monkeypatch.setattr("agent_sandbox._protocol.channel.MAX_STREAMS", 20)
    sandbox = hostile({"remove": "stream.close = lambda: None; done()"})
    with pytest.raises(SandboxLostError, match="left open"):
        for _ in range(21):
            sandbox.files.remove("a")


@cases(
    "script, reason",
    {"a flood": ("while True: frame(DATA, bytes(99999))", "flow control")},
    {
        "no exit code": ("pass", "without an exit code"),
        "a display": ("stream.write(BLOB, b'x')", "without an exit code"),
        "an exit code past 255": (
            "say('ProcessExited', exit_code=256)",
            "exit code that no process has",
        ),
        "an exit code in words": ("say('ProcessExited', exit_code='0')", "'exit_code'"),
    },
)
def test_a_process_that_misbehaves_ends_with_its_guest(hostile, script, reason):
    sandbox = hostile({"spawn": script}, max_output_bytes=2**20)
    process = sandbox.spawn("true")
    assert process.wait(300) == KILLED
    assert len(process.stdout.read()) <= 2**20
    assert reason in sandbox._session.lifecycle._guest.channel.broken


@cases(
    "script",
    {"a pretence": ("done()",)},
    {"a refusal": ("fail(errno=1, problem='no')",), "silence": ("hang()",)},
)
def test_a_process_that_is_killed_ends_whatever_the_guest_says(hostile, impatient, script):
    impatient("Kill")
    impatient("_sandbox.process_relay.ANSWER_SECONDS")
    process = hostile({"spawn": "await sleep(3600)", "kill": script}).spawn("true")
    process.kill()
    assert process.wait(30) == KILLED


@cases(
    "script, reason",
    {"a message among the bytes": ("done(); done(); await sleep(3600)", "no data")},
    {
        "no answer": ("await stream.send(b'x')", "no message"),
        "silence": ("hang()", "stopped answering"),
        "a flood": ("done()\nwhile True: frame(DATA, bytes(99999))", "flow control"),
    },
)
def test_a_forward_that_misbehaves_ends_with_its_guest(
    hostile, impatient, eventually, script, reason
):
    if script == "hang()":
        impatient("_sandbox.forwards.ANSWER_SECONDS")
    sandbox = hostile({"connect": script})
    with socket.create_connection(("127.0.0.1", sandbox.forward(80)), 300) as client:
        assert reason in eventually(lambda: sandbox._session.lifecycle._guest.channel.broken, 30)
        while client.recv(2**20):
            pass
