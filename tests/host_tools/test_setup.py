"""`setup` runs once in each interpreter, before any call."""

import pytest

from agent_sandbox import Allow, Deny, InvalidArgumentError

pytestmark = pytest.mark.slow
COUNTED = "runs = globals().get('runs', 0) + 1; open('/outputs/log', 'a').write('x'); print('hi')"


@pytest.mark.contract
def test_each_new_interpreter_runs_it_once(make_sandbox):
    sandbox = make_sandbox(setup=COUNTED)
    first = sandbox.exec("cat /outputs/log")
    assert (first.text, [file.path for file in first.files]) == ("x", ["/outputs/log"])
    assert sandbox.run_code("runs").text == "1"
    sandbox.run_code("import os; os._exit(1)")
    assert sandbox.run_code("runs, open('/outputs/log').read()").text == "(1, 'xx')"


def test_a_death_between_calls_is_still_reported(make_sandbox):
    sandbox = make_sandbox(setup=COUNTED)
    pid = sandbox.run_code("import os; os.getpid()").value
    sandbox.exec(f"kill -9 {pid}; while [ -e /proc/{pid} ]; do sleep 0.01; done")
    result = sandbox.run_code("runs")
    assert (result.value, result.state_lost) == ("1", True)


@pytest.mark.needs("snapshots")
def test_a_copy_does_not_run_it_again(make_sandbox):
    sandbox = make_sandbox(setup=COUNTED)
    sandbox.run_code("runs += 10")
    sandbox.restore(sandbox.checkpoint())
    with sandbox.fork() as child:
        assert (child.run_code("runs").value, sandbox.run_code("runs").value) == ("11", "11")


def test_its_failure_is_the_applications_error_and_no_code_runs(make_sandbox):
    sandbox = make_sandbox(setup="settings = open('settings').read()")
    with pytest.raises(InvalidArgumentError, match=r"(?s)setup failed.*FileNotFoundError"):
        sandbox.run_code("open('ran', 'w')")
    assert sandbox.files.list() == []
    sandbox.files.write("settings", "now")
    assert sandbox.run_code("settings").value == "'now'"
    with pytest.raises(InvalidArgumentError, match="ZeroDivisionError"), make_sandbox(setup="1/0"):
        pass


def test_it_can_call_tools_and_is_audited_but_not_gated(make_sandbox):
    def limit():
        return 7

    events = []
    sandbox = make_sandbox(
        setup="LIMIT = limit()",
        tools=[limit],
        audit=events.append,
        gate=lambda request: Deny() if "limit" in (request.code or "") else Allow(),
    )
    assert sandbox.run_code("LIMIT").value == "7"
    assert [e["kind"] for e in events if e["event"] == "call"] == ["setup", "code"]
