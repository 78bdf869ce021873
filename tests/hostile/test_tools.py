"""A guest that forges, floods or abandons its requests for the application's tools."""

import threading

import pytest

from agent_sandbox._client.tool_requests import MAX_PARALLEL
from tests.hostile.cases import cases

pytestmark = pytest.mark.slow

REQUEST = """
def request(name="note", arguments=b"[[], {}]"):
    stream.write(BLOB, arguments)
    say("CallTool", id=0, name=name)
"""
WAIT = "await sleep(3600)"
FLOOD = "while True:\n    request({})\n    await stream.drain()\n    await sleep(0)"


@pytest.fixture
def notes():
    return []


@pytest.fixture
def with_tools(hostile, notes, impatient):
    """The script runs on the stream for tools, while the call itself never ends."""

    def note(text=""):
        notes.append(len(text))

    def large():
        return bytes(2**20)

    def forbidden():
        notes.append("forbidden")

    def make(script, *, call=WAIT, extra=(), **arguments):
        impatient("_client.calls._GRACE_SECONDS")
        traps = {"serve_tools": f"{REQUEST}{script}\n{WAIT}", "run_code": call}
        allowed = ["note", "large", *(tool.__name__ for tool in extra)]
        tools = [note, large, forbidden, *extra]
        return hostile(traps, tools=tools, allow_tools=allowed, **arguments)

    return make


@cases(
    "script, reason",
    {
        "endless arguments": (
            "while True: stream.write(BLOB, bytes(99999)); await stream.drain()",
            "no tool takes",
        )
    },
    {
        "a long name": ("request('x' * 999)", "no tool has"),
        "another message": ("end()", "unexpected type"),
        "output": ("stream.write(DATA, b'x')", "no tool takes"),
    },
)
def test_a_request_that_breaks_the_protocol_ends_the_guest(with_tools, notes, script, reason):
    result = with_tools(script).run_code("1")
    assert (result.status, notes) == ("lost", [])
    assert reason in result.error.message


def test_forged_requests_run_nothing(with_tools, notes):
    script = """
for name in ("forbidden", "__import__", "", "note.__globals__"):
    request(name)
for arguments in (b"", b"\\xff", b"{}", b"[" * 100000, b"[[1, 2], {}]", b'[[{"\\\\u0000bytes": "!"}], {}]',
                  b"[[" + b"[]," * 3000000 + b"1], {}]", b"[[" + b"9" * 100000 + b"], {}]"):
    request(arguments=arguments)
request(arguments=b'[["ok"], {}]')"""
    result = with_tools(script).run_code("1", timeout=8)
    assert notes == [2]
    assert [call.status for call in result.tool_calls] == ["denied"] * 4 + ["error"] * 8 + ["ok"]


@cases(
    "arguments",
    {"small requests": ("",)},
    {
        "large requests": ("arguments=b'[[\"' + b'x' * 8_000_000 + b'\"], {}]'",),
        "results that it never reads": ("'large'",),
    },
)
def test_a_flood_meets_the_limits_and_the_clock(with_tools, notes, arguments):
    events = []
    sandbox = with_tools(FLOOD.format(arguments), max_tool_calls=40, audit=events.append)
    result = sandbox.run_code("1", timeout=2)
    assert result.status == "timeout"
    assert 0 < len(result.tool_calls) <= 40
    assert len(notes) <= 40
    assert len(events) < 100


def test_a_flood_runs_only_so_many_tools_at_once(with_tools):
    lock, running, peaks, never = threading.Lock(), [], [], threading.Event()

    def slow():
        with lock:
            running.append(1)
            peaks.append(len(running))
        never.wait(1)
        running.pop()

    sandbox = with_tools(FLOOD.format("'slow'"), extra=[slow], max_tool_calls=3 * MAX_PARALLEL)
    sandbox.run_code("1", timeout=2)
    assert (max(peaks), len(peaks), running) == (16, 48, [])


def test_a_tool_that_it_abandons_is_waited_for_and_later_requests_are_not_taken(with_tools, notes):
    def slow():
        sandbox.files.write("/tmp/began", "")
        threading.Event().wait(2)
        notes.append("slow")

    began = "import os\nwhile not os.path.exists('/tmp/began'): await sleep(0.01)\n"
    script = f"request('slow')\nstream.on_peer_close = None\n{began}await sleep(1)\nrequest()"
    sandbox = with_tools(script, call=f"{began}end()", extra=[slow])
    result = sandbox.run_code("1")
    assert [(call.name, call.status) for call in result.tool_calls] == [("slow", "ok")]
    assert notes == ["slow"]
