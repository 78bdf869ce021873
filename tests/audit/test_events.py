import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading

import pytest

from agent_sandbox import Allow, Ask, DeniedError, Deny, FileError, InvalidArgumentError, Sandbox
from agent_sandbox._audit import dispatcher
from agent_sandbox._bridge import in_background, run


def pick(events, *names):
    return [tuple(event.get(name) for name in names) for event in events]


def record_in_background(sandbox, kind, **fields):
    async def work():
        await in_background(sandbox._session.audit_log.record(kind, **fields))

    run(work())


def test_a_sandbox_s_life_is_recorded_in_order(make_sandbox, backend, log):
    with make_sandbox(audit=log, env={"COLOUR": "mauve"}, timeout=50) as sandbox:
        sandbox.run_code("import os; raise KeyError(os.environ['COLOUR'])")
        sandbox.exec("echo $SHADE; cat", env={"SHADE": "taupe"}, stdin="ochre")
    assert log.kinds() == ["start", "call", "result", "call", "result", "end"]
    start, first, raised, second, printed, end = events = log.events()
    assert set(pick(events, "version", "sandbox")) == {(1, sandbox.id)}
    assert (start["backend"], start["env"], start["policy"]["timeout"]) == (backend, ["COLOUR"], 50)
    assert first["code"] == "import os; raise KeyError(os.environ['COLOUR'])"
    assert (raised["status"], raised["error"], raised["exit_code"]) == ("error", "KeyError", 1)
    assert (second["kind"], second["env"], second["stdin_bytes"]) == ("exec", ["SHADE"], 5)
    assert first["operation"] == raised["operation"] != second["operation"] == printed["operation"]
    assert (end["reason"], end["lost"]) == ("it was closed", False)
    assert not any(word in log.path.read_text() for word in ("mauve", "taupe", "ochre"))
    assert log.path.stat().st_mode & 0o777 == 0o600


def test_a_guest_that_dies_while_idle_has_an_end(make_sandbox, log, running_guests, eventually):
    before = set(running_guests())
    sandbox = make_sandbox(audit=log)
    sandbox.run_code("1")
    for pid in set(running_guests()) - before:
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: log.events("end"))
    assert sandbox.run_code("2").state_lost
    sandbox.close()
    assert log.kinds() == ["start", "call", "result", "end"] * 2
    assert pick(log.events("end"), "lost") == [(True,), (False,)]


def test_a_call_is_on_file_while_its_code_runs(audited, log):
    seen = []
    audited(log).run_code("print('now')", on_output=lambda _: seen.extend(log.events("call")))
    assert seen[0]["code"] == "print('now')"


def test_code_is_kept_whole_and_the_guest_s_words_are_not(audited, log):
    code = "#" * 100_000 + "\nraise type('E' * 5000, (Exception,), {})"
    sandbox = audited(log)
    sandbox.run_code(code)
    record_in_background(sandbox, "request", path="/\ud800" + "x" * 100_000)
    assert log.events("call")[0]["code"] == code
    assert len(log.events("result")[0]["error"]) <= 200
    assert log.events("request")[0]["path"] == "/\\ud800" + "x" * 1022 + "…"


def test_each_gate_decision_and_denial_is_recorded(audited, log):
    decisions = {"1": Allow(), "2": Deny("not two"), "3": Ask("three?"), None: Deny()}
    sandbox = audited(log, gate=lambda request: decisions[request.code])
    for code in "123":
        sandbox.run_code(code)
    with pytest.raises(DeniedError):
        sandbox.files.write("a", "b")
    assert pick(log.events("gate"), "decision", "reason") == [
        ("allow", None),
        ("deny", "not two"),
        ("ask", "three?"),
        ("deny", None),
    ]
    denied = [("2", None), ("3", None), (None, "/workspace/a")]
    assert pick(log.events("denial"), "code", "path") == denied
    assert pick(log.events("call", "transfer"), "code") == [("1",)]


def test_each_transfer_is_recorded_with_its_size(audited, log, tmp_path):
    (tmp_path / "up").write_text("12345")
    sandbox = audited(log, inputs=[tmp_path / "up"], outputs=tmp_path / "out")
    sandbox.files.write("a", "abc")
    sandbox.files.read("a")
    sandbox.files.list()
    sandbox.files.upload(tmp_path / "up", "b")
    sandbox.files.download(".", tmp_path / "down")
    sandbox.files.remove("a")
    with pytest.raises(FileNotFoundError):
        sandbox.files.read("a")
    sandbox.exec("printf hi > /outputs/c")
    results = {event["operation"]: event for event in log.events("result")}
    transfers = [event | results[event["operation"]] for event in log.events("transfer")]
    assert pick(transfers, "kind", "status", "bytes") == [
        ("inputs", "ok", None),
        ("write", "ok", 3),
        ("read", "ok", 3),
        ("list", "ok", None),
        ("upload", "ok", 5),
        ("download", "ok", 8),
        ("remove", "ok", None),
        ("read", "failed", None),
        ("outputs", "ok", 2),
    ]
    assert transfers[0]["files"] == [{"path": "/inputs/up", "host_path": str(tmp_path / "up")}]
    assert transfers[-1]["files"] == [{"path": "/outputs/c", "host_path": f"{tmp_path}/out/c"}]


def test_a_background_process_and_its_forward_are_recorded(audited, log):
    sandbox = audited(log)
    serve = "import socket; s = socket.create_server(('127.0.0.1', 81 * 100)); print(flush=True); s.accept()[0].send(b'!'); exit(3)"
    process = sandbox.spawn(["python3", "-c", serve])
    process.stdout.readline()
    port = sandbox.forward(8100)
    with socket.create_connection(("127.0.0.1", port)) as connection:
        assert connection.recv(1) == b"!"
    process.wait()
    sandbox.close()
    openings = log.events("call", "transfer")
    assert pick(openings, "kind", "port") == [
        ("spawn", None),
        ("forward", 8100),
        ("connection", 8100),
    ]
    results = {event["operation"]: event for event in log.events("result")}
    spawned, forwarded, _ = (results[event["operation"]] for event in openings)
    assert (spawned["exit_code"], forwarded["host_port"]) == (3, port)


@pytest.mark.slow
def test_each_limit_that_is_reached_is_named(audited, log, tmp_path):
    sandbox = audited(log, limits={"max_output_bytes": 100, "max_outputs_mb": 0}, outputs=tmp_path)
    sandbox.run_code("while True: pass", timeout=0.2)
    sandbox.run_code("print('x' * 1000)")
    sandbox.exec("echo > /outputs/a")
    sandbox.run_code("bytearray(1 << 50)")
    audited(log, limits={"max_lifetime": 0.5}).run_code("import time; time.sleep(50)")
    assert pick(log.events("limit"), "limit", "value") == [
        ("timeout", 0.2),
        ("max_output_bytes", 100),
        ("max_outputs_mb", 0),
        ("memory_mb", 256),
        ("max_lifetime", 0.5),
    ]


async def test_a_cancelled_call_has_a_result(audited, log):
    sandbox = audited(log)
    started = asyncio.Event()
    code = "print(flush=True); import time; time.sleep(50)"
    call = asyncio.create_task(sandbox.arun_code(code, on_output=lambda _: started.set()))
    await started.wait()
    call.cancel()
    await asyncio.wait([call])
    await sandbox.arun_code("1")
    assert pick(log.events("result"), "status") == [("cancelled",), ("ok",)]


def test_an_event_from_the_background_goes_to_the_call_under_way(audited):
    events = []
    sandbox = audited(events.append)

    def meanwhile(_):
        record_in_background(sandbox, "request", host="during")
        sandbox.files.write("go", "")

    sandbox.exec("echo; until [ -e go ]; do sleep 0.01; done", on_output=meanwhile)
    record_in_background(sandbox, "request", host="after")
    requests = [event for event in events if event["event"] == "request"]
    assert pick(requests, "host", "operation") == [
        ("during", events[1]["operation"]),
        ("after", None),
    ]


@pytest.mark.slow
@pytest.mark.guest
def test_a_sandbox_that_is_left_open_ends_with_its_process(log):
    program = f"from agent_sandbox import *; s = Sandbox(Policy(memory_mb=256), image=Image.minimal(), backend='gvisor', audit={str(log.path)!r}); s.run_code('1')"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert pick(log.events("end"), "reason", "lost") == [("its process exited", False)]


def test_a_pool_s_sandbox_is_audited(options, log):
    with options.pop("pool").acquire(**options, audit=log) as sandbox:
        sandbox.run_code("1")
    assert log.kinds() == ["start", "call", "result", "end"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_function_gets_each_event_away_from_the_core(audited, is_async):
    seen = []

    def note(event):
        seen.append((event["event"], threading.current_thread().name))

    async def anote(event):
        await asyncio.sleep(0)
        note(event)

    with audited(anote if is_async else note) as sandbox:
        sandbox.run_code("1")
    assert seen == [(kind, "agent-sandbox-audit") for kind in ("start", "call", "result", "end")]


def test_nothing_happens_while_the_function_raises(audited):
    events = []
    failing = False

    def audit(event):
        if failing:
            raise ConnectionError
        events.append(event)

    sandbox = audited(audit)
    sandbox.run_code("x = 'untouched'")
    failing = True
    for attempt in (
        lambda: sandbox.run_code("x = 'touched'"),
        lambda: sandbox.exec("touch a"),
        lambda: sandbox.spawn("touch b"),
        lambda: sandbox.files.write("c", ""),
        lambda: sandbox.files.read("/etc/passwd"),
        lambda: sandbox.forward(80),
    ):
        with pytest.raises(FileError, match="audit function: it raised ConnectionError") as caught:
            attempt()
        assert isinstance(caught.value.__cause__, ConnectionError)
    failing = False
    assert sandbox.run_code("import os; x, os.listdir()").value == "('untouched', [])"
    assert pick(events[-2:], "event", "missed") == [("call", 6), ("result", None)]


def test_a_result_survives_a_log_that_fails_after_the_code_ran(audited, tmp_path, caplog):
    def audit(event):
        if event["event"] in ("transfer", "result"):
            raise ConnectionError

    result = audited(audit, outputs=tmp_path).exec("echo done | tee /outputs/a")
    assert (result.text, result.files[0].host_path, list(tmp_path.iterdir())) == (
        "done\n",
        None,
        [],
    )
    assert "audit log cannot be written" in result.notes[0]
    assert "The event 'result' was lost" in caplog.text


def test_no_guest_is_left_when_its_start_cannot_be_recorded(audited, log, running_guests):
    log.path.parent.write_text("a file, where a folder should be")
    before = set(running_guests())
    with pytest.raises(FileError, match=r"audit log .*audit.jsonl: Not a directory"):
        audited(log).run_code("1")
    assert set(running_guests()) <= before


def test_a_function_that_hangs_stops_its_own_sandbox_alone(audited, log, monkeypatch):
    entered = threading.Event()
    release = threading.Event()
    stuck = audited(lambda event: event["event"] == "call" and (entered.set(), release.wait()))
    stuck.files.list()
    monkeypatch.setattr(dispatcher, "WRITE_SECONDS", 0.2)
    with pytest.raises(FileError, match=r"it took over 0\.2 s"):
        stuck.run_code("x = 1")
    monkeypatch.undo()
    assert entered.wait(60) and audited(log).run_code("2").value == "2"
    release.set()
    assert stuck.run_code("x").error.name == "NameError"


@pytest.mark.parametrize(
    ("audit", "problem"),
    [(True, "not bool"), ([], "not list"), ("", "must be a path"), ("/", "is a folder")],
)
def test_a_wrong_audit_is_refused_at_once(audit, problem):
    with pytest.raises(InvalidArgumentError, match=problem):
        Sandbox(audit=audit)
