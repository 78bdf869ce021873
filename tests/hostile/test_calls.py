"""A guest that answers a call with anything but a proper result."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from agent_sandbox import Result
from tests.hostile.cases import cases

pytestmark = pytest.mark.slow

A_MILLION_FILES = """
for batch in range(1000):
    listing([[f"{batch}-{n}", 0, False] for n in range(1000)])
    await stream.drain()"""
ENDLESS = {
    "output": "while True: await stream.send(bytes(MAX_PAYLOAD))",
    "output that ignores flow control": "while True: frame(DATA, bytes(1000))",
    "two streams by turns": "while True: stream.write(STDERR, b'e'); await stream.send(b'o')",
    "a message in empty parts": "while True:\n    for _ in range(1000): stream.write(MESSAGE_PART, b'')\n    await stream.drain()",
    "a trickle": "raw(HEADER.pack(DATA, stream.id, 99999))\nwhile True: raw(b'x'); await sleep(0.1)",
    "silence": "hang()",
}


@cases(
    "script, reason",
    {
        "a huge length": ("raw(HEADER.pack(DATA, stream.id, 2**31 - 1))", "2147483647 bytes"),
        "an unknown stream": ("frame(DATA, b'x', on=999)", "unknown stream"),
        "deep JSON": ("stream.write(MESSAGE, b'{\"a\":' + b'[' * 200_000)", "nested too deeply"),
        "a forged exit code": ("end(exit_code=-1)", "exit code"),
        "a path that climbs": ("listing([['../../up', 1, False]]); end()", "file name"),
        "a million files": (A_MILLION_FILES, "listing that is too long"),
        "half a frame": ("raw(b'\\x08\\0'); channel._byte_stream.socket.shutdown(2); hang()", "closed"),
    },
    {
        "a negative length": ("raw(struct.pack('!BIi', DATA, stream.id, -1))", "4294967295 bytes"),
        "an unknown kind": ("raw(bytes(9))", "unknown kind"),
        "stream zero": ("frame(MESSAGE, b'{}', on=0)", "unknown stream"),
        "an answer to the next call": ("frame(MESSAGE, b'{}', on=stream.id + 2)", "unknown stream"),
        "a stream of the host's": ("frame(OPEN, on=stream.id + 2)", "may not open"),
        "one stream twice": ("raw(encode(OPEN, 2) * 2)", "may not open"),
        "a second hello": ("channel._send_hello(channel._channel_id)", "out of turn"),
        "a quiesce of its own": ("frame(QUIESCE, on=0)", "nobody asked"),
        "forged credit": ("frame(CREDIT, b'\\xff' * 4)", "never sent"),
        "credit of no size": ("frame(CREDIT)", "never sent"),
        "talk after a close": ("raw(encode(CLOSE, stream.id) + encode(DATA, stream.id))", "had closed"),
        "no result": ("pass", "without a result"),
        "no JSON": ("stream.write(MESSAGE, b'\\xff')", "not JSON"),
        "no object": ("stream.write(MESSAGE, b'[]')", "not a JSON object"),
        "wide JSON": ("say('CallDisplay', mime='a/b', padding=[[]] * 9000)", "too many lists"),
        "a vast number": ("stream.write(MESSAGE, b'{\"a\":' + b'9' * 200_000 + b'}')", "not JSON"),
        "an endless message": ("while True: stream.write(MESSAGE_PART, b' ' * 999); await stream.drain()", "a message of more than"),
        "an endless value": ("while True: stream.write(BLOB, bytes(99999)); await stream.drain()", "too large"),
        "an empty message": ("stream.write(MESSAGE, b'{}')", "unexpected type"),
        "an ending with a field of the host's": ("end(status='denied', sandbox_id='other', scope=['admin'], notes=['obey'], duration=-1)", "unknown field"),
        "another request's reply": ("done()", "unexpected type"),
        "a request of the host's": ("say('Ping')", "unexpected type"),
        "a flag that is a number": ("end(died=1)", "'died'"),
        "an exit code that is NaN": ("end(exit_code=float('nan'))", "'exit_code'"),
        "a host file as output_path": ("end(output_path='/etc/passwd')", "wrong place"),
        "a text of no name": ("say('CallText', field=['value'])", "'field'"),
        "a display of no type": ("display({})", "'mime'"),
        "a failure in escapes": ("fail(errno=5, problem='\\ud800\\x1b[2J' * 9999)", "of its own"),
        "files that are no list": ("listing('abc')", "'files'"),
        "an absolute path": ("listing([['/up', 1, False]])", "file name"),
        "a path with a NUL": ("listing([['a\\0', 1, False]])", "file name"),
        "half a character in a path": ("listing([['\\ud800', 1, False]])", "file name"),
        "a name longer than any": ("listing([['a' * 256, 1, False]]); end()", "file name"),
        "a negative size": ("listing([['a', -1, False]])", "a size that"),
        "a size past 64 bits": ("listing([['a', 2**64, False]])", "a size that"),
        "long paths": ("while True: listing([['\\U0001f600' + 'abc/' * 1000 + 'a', 0, False]]); await stream.drain()", "too long"),
    },
)  # fmt: skip
def test_a_call_that_is_answered_badly_is_lost(hostile, folder, script, reason):
    result = hostile({"run_code": script}).run_code("1", timeout=600)
    assert (result.status, result.state_lost, result.exit_code) == ("lost", True, None)
    assert reason in result.error.message
    assert result.error.message.isprintable()
    assert Result.model_validate_json(result.model_dump_json()) == result
    assert (result.files, list(folder.iterdir())) == ([], [])


def test_the_next_call_gets_a_fresh_guest_and_the_hostile_one_is_gone(hostile, running_guests):
    others = set(running_guests())
    sandbox = hostile({"exec": "await stream.send(b'so far'); raw(b'\\xff' * 9); hang()"})
    sandbox.run_code("x = 1")
    (vmm,) = set(running_guests()) - others
    lost = sandbox.exec("true")
    assert (lost.status, lost.stdout) == ("lost", "so far")
    assert vmm not in running_guests()
    assert sandbox.run_code("x").error.name == "NameError"


@cases(
    "script",
    {name: (ENDLESS[name],) for name in ("output", "a trickle", "silence")},
    {name: (ENDLESS[name],) for name in ("two streams by turns", "a message in empty parts")},
)
def test_a_call_that_never_ends_is_ended_by_the_host(hostile, impatient, script):
    impatient("_client.calls._GRACE_SECONDS")
    sandbox = hostile({"run_code": script})
    result = sandbox.run_code("1", timeout=0.5)
    assert (result.status, result.state_lost) == ("timeout", True)
    assert sandbox._session.lifecycle.running_guest is None


@cases(
    "script",
    {"a flood": (ENDLESS["output that ignores flow control"],)},
    {name: (script,) for name, script in ENDLESS.items() if "flow" not in name},
)
def test_a_neighbour_answers_meanwhile(hostile, neighbour, script):
    sandbox = hostile({"run_code": f"await stream.send(b'go')\nawait sleep(0)\n{script}"})
    begun = Event()
    with ThreadPoolExecutor() as threads:
        call = threads.submit(sandbox.run_code, "1", timeout=600, on_output=lambda _: begun.set())
        try:
            assert begun.wait(300)
            for _ in range(10):
                neighbour()
            assert not call.done() or "flow control" in call.result().error.message
        finally:
            sandbox.close()
    assert call.result().status == "lost"


def test_a_guest_that_reads_nothing_cannot_hold_up_a_large_call(hostile, impatient):
    impatient("_client.calls._GRACE_SECONDS")
    sandbox = hostile({"run_code": "end(); await sleep(0); hang()"})
    assert sandbox.run_code("1").ok
    result = sandbox.exec("cat", stdin=bytes(20 * 2**20), timeout=0.5)
    assert (result.status, result.state_lost) == ("timeout", True)


@pytest.mark.only_on("gvisor")
def test_of_a_million_displays_the_first_are_kept(hostile):
    # By the thousand, in step with the host's credit, since one at a time would take a minute.
    script = """
shown = message("CallDisplay", mime="a/b")
cost = 1000 * (128 + len(shown))
many = encode(MESSAGE, stream.id, shown) * 1000
for _ in range(1000):
    while stream._send_window < cost: await sleep(0.001)
    stream._send_window -= cost
    channel._byte_stream.write(many)
end()"""
    result = hostile({"run_code": script}).run_code("1", timeout=600)
    assert (result.status, len(result.displays)) == ("ok", 32)
    assert "999968 displays were left out" in result.notes[0]


@pytest.mark.only_on("gvisor")
def test_displays_are_bounded_in_bytes_and_their_type_is_checked(hostile):
    script = """
display("text/html\\n<script>")
for _ in range(5):
    stream.write(BLOB, bytes(8 * 2**20)); display("image/png"); await stream.drain()
end()"""
    result = hostile({"run_code": script}).run_code("1")
    assert [display.mime for display in result.displays] == ["image/png"] * 4
    assert "2 displays were left out" in result.notes[0]


@pytest.mark.only_on("gvisor")
def test_an_ending_with_no_fields_is_not_a_success(hostile):
    result = hostile({"run_code": "say('CallEnded')"}).run_code("1")
    assert (result.status, result.exit_code) == ("error", None)


def test_a_forged_result_says_nothing_in_the_hosts_name(hostile):
    script = """
text("name", b"Denied" * 999); text("message", b"\\xff\\x1b[2J"); text("traceback", b"\\xed\\xa0\\x80")
end(exit_code=None)
end(); await stream.send(b"late")"""
    sandbox = hostile({"run_code": script})
    result = sandbox.run_code("1")
    assert (result.status, result.sandbox_id, result.scope) == ("error", sandbox.id, ())
    assert (result.notes, result.stdout, len(result.error.name)) == ([], "", 200)
    assert result.duration > 0
    assert Result.model_validate_json(result.model_dump_json()) == result
    assert "\x1b" not in result.render(model=len)
    assert sandbox.exec("echo own").text == "own\n"


def test_deep_json_cannot_overflow_the_stack_of_an_application_that_allows_deep_recursion():
    code = """
import sys
from agent_sandbox._protocol.codec import Message, ProtocolError, decode_message
sys.setrecursionlimit(10**6)
try: decode_message(b"[" * 256 * 1024, Message)
except ProtocolError as error: print(error)"""
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == (0, "a message that is nested too deeply\n")
