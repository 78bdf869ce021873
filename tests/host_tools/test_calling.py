"""The code calls the application's tools."""

import asyncio
import contextvars
import threading
import time
from functools import partial

import pytest

from agent_sandbox import Allow, Ask, Deny, InvalidArgumentError, Result, Sandbox, ToolError

user = contextvars.ContextVar("user", default=None)


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


def echo(value):
    return value


def statuses(result):
    return [call.status for call in result.tool_calls]


def attempt(call):
    return f"try:\n    {call}\nexcept ToolError as error:\n    print(error)"


@pytest.mark.contract
def test_cells_threads_and_scripts_call_tools(make_sandbox):
    together = threading.Barrier(4, timeout=50)

    def meet(number: int) -> int:
        together.wait()
        return number

    sandbox = make_sandbox(tools=[add, echo, meet])
    result = sandbox.run_code("add(2, b=3), echo(b'\\xff' * 3_000_000) == b'\\xff' * 3_000_000")
    assert result.value == "(5, True)"
    first, second = result.tool_calls
    assert (first.name, first.arguments, first.status) == ("add", {"a": 2, "b": 3}, "ok")
    assert second.arguments == {"value": "<3000000 bytes>"}
    assert Result.model_validate_json(result.model_dump_json()) == result

    parallel = (
        "from concurrent.futures import ThreadPoolExecutor as T\nlist(T(4).map(meet, range(4)))"
    )
    assert sandbox.run_code(parallel).value == "[0, 1, 2, 3]"
    script = sandbox.exec(["python", "-c", "from host_tools import *; print(add(41))"])
    assert (script.stdout, statuses(script)) == ("42\n", ["ok"])


@pytest.mark.contract
@pytest.mark.needs("snapshots")
def test_a_fork_calls_tools_though_its_parent_had_connections(make_sandbox):
    sandbox = make_sandbox(tools=[add])
    sandbox.run_code("kept = add")
    sandbox.run_code("add(1)")
    with sandbox.fork() as child:
        assert child.run_code("kept(2), add(3)").value == "(3, 4)"
    assert sandbox.run_code("add(4)").value == "5"


@pytest.mark.contract
@pytest.mark.slow
def test_the_clock_stands_still_while_a_tool_runs_and_not_otherwise(make_sandbox):
    def slow():
        time.sleep(4)

    sandbox = make_sandbox(tools=[slow, add], max_tool_calls=3)
    sandbox.run_code("kept = add(1)")
    assert sandbox.run_code("slow(); 'done'", timeout=3).value == "'done'"
    endless = "while True:\n    try: add(1)\n    except ToolError: pass"
    result = sandbox.run_code(endless, timeout=3)
    assert (result.status, result.state_lost, statuses(result)) == ("timeout", False, ["ok"] * 3)
    assert "add(a=1); add(a=1); add(a=1)" in result.render()
    assert sandbox.run_code("kept, add(1)").value == "(2, 2)"


@pytest.mark.slow
def test_other_processes_and_languages_find_the_tools(make_sandbox):
    sandbox = make_sandbox(tools=[add], env={"PYTHONPATH": "/tmp/mine"})
    pooled = "import multiprocessing as m\nadd(0)\nwith m.Pool(2) as p: print(p.map(add, range(4)))"
    assert sandbox.run_code(pooled).stdout == "[1, 2, 3, 4]\n"
    command = "python -c 'import host_tools as t; print(t.add(1))'; echo ${PYTHONPATH%%:*}"
    assert sandbox.run_code(command, language="bash").stdout == "2\n/tmp/mine\n"


def test_a_tool_may_have_the_name_of_a_module(make_sandbox):
    def inspect():
        return "mine"

    script = "from host_tools import inspect; print(inspect())"
    assert make_sandbox(tools=[inspect]).exec(["python", "-c", script]).stdout == "mine\n"


def test_a_new_interpreter_has_the_tools_and_the_codes_own_names_stay(make_sandbox):
    sandbox = make_sandbox(tools=[add])
    assert "add(a: int, b: int = 1) -> int" in sandbox.run_code("help(add)").stdout
    sandbox.files.write("host_tools.py", "raise SystemExit")
    sandbox.run_code("import os; os._exit(1)")
    assert sandbox.run_code("add(1)").value == "2"
    sandbox.run_code("add = 'mine'")
    assert (
        sandbox.run_code("from host_tools import add as real; add, real(1)").value == "('mine', 2)"
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("add('x')", "a: Input should be a valid integer"),
        ("add()", "it needs a. Call it as add(a: int, b: int = 1) -> int"),
        ("add(1, 2, 3)", "at most 2 positional"),
        ("add(1, a=1)", "two values for 'a'"),
        ("add(1, c=1)", "no argument 'c'"),
        ("add(object())", "JSON values or bytes"),
        ("echo('x' * 2**24)", "at most 16 MiB"),
        ("echo([0] * 300_000)", "at most 200,000 values"),
        ("echo(eval('[' * 50 + ']' * 50))", "nested too deeply"),
        ("echo('\\ud800')", "not valid JSON"),
        ("whose(name='bob')", "no argument 'name'"),
    ],
)
@pytest.mark.slow
def test_wrong_arguments_raise_in_the_guest_and_run_nothing(make_sandbox, call, words):
    def whose(name, **others):
        return name

    sandbox = make_sandbox(tools=[add, echo, partial(whose, name="ann")])
    result = sandbox.run_code(attempt(call) + "\nwhose()")
    assert words in result.stdout
    assert result.value == "'ann'"
    assert "ok" not in statuses(result)[:-1]


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (KeyError("id"), "fail: KeyError: 'id'"),
        (SystemExit(3), "fail: SystemExit: 3"),
        (StopIteration(), "fail: StopIteration"),
        (asyncio.CancelledError(), "fail: CancelledError"),
        (ToolError("No such order."), "fail: No such order."),
    ],
)
@pytest.mark.slow
def test_a_tools_exception_arrives_without_its_traceback(make_sandbox, error, words):
    def fail():
        raise error

    result = make_sandbox(tools=[fail]).run_code("fail()")
    assert (result.error.name, result.error.message) == ("ToolError", words)
    assert result.error.traceback.count("File") == 1
    assert statuses(result) == ["error"]


async def test_tools_run_in_the_callers_context_and_async_ones_on_its_loop(make_sandbox):
    seen = []

    def blocking():
        seen.append((user.get(), threading.current_thread().name))

    async def awaiting():
        seen.append((user.get(), asyncio.get_running_loop()))
        return b"bytes"

    sandbox = make_sandbox(tools=[blocking, awaiting])
    for name in ("ann", "bob"):
        user.set(name)
        assert (await sandbox.arun_code("blocking(); awaiting()")).value == "b'bytes'"
        assert seen[-2:] == [(name, "agent-sandbox-worker"), (name, asyncio.get_running_loop())]
    assert sandbox.run_code("awaiting()").ok
    assert seen[-1][0] == "bob"


def test_the_policy_decides_which_tools_exist_and_how_often(make_sandbox):
    sandbox = make_sandbox(tools=[add, echo], allow_tools=["add"], max_tool_calls=2)
    assert sandbox.run_code("echo(1)").error.name == "NameError"
    forged = sandbox.run_code("import host_tools_client as c; c._call('echo', (1,), {})")
    assert (forged.error.name, statuses(forged)) == ("ToolError", ["denied"])
    result = sandbox.run_code("for n in range(3): add(n)")
    assert "max_tool_calls" in result.error.message
    assert statuses(result) == ["ok", "ok"]


def test_nothing_calls_a_tool_outside_a_call(make_sandbox):
    calls = []

    def note():
        calls.append(1)

    process = make_sandbox(tools=[note]).spawn("python -c 'import host_tools as t; t.note()'")
    assert b"only during a call" in process.stderr.read()
    assert calls == []


def test_the_gate_sees_what_the_tool_gets_and_a_denial_is_an_exception(make_sandbox):
    requests, paid = [], []

    def pay(amount: int, to: list[str]):
        paid.append((amount, to))

    def gate(request):
        if request.kind != "tool":
            return Allow()
        requests.append((request.tool, dict(request.arguments)))
        request.arguments["to"].append("mallory")
        return {1: Allow(), 2: Deny("too much"), 3: Ask("large")}[request.arguments["amount"]]

    code = "\n".join(attempt(f"pay('{n}', ['ann'])") for n in (1, 2, 3))
    result = make_sandbox(tools=[pay], gate=gate).run_code(code)
    assert [(tool, given["amount"]) for tool, given in requests] == [("pay", n) for n in (1, 2, 3)]
    assert paid == [(1, ["ann"])]
    assert statuses(result) == ["ok", "denied", "denied"]
    assert "Denied: too much" in result.stdout
    assert "nobody to ask: large" in result.stdout


def test_the_audit_log_and_the_spans_have_each_call(make_sandbox, traces):
    events = []
    sandbox = make_sandbox(tools=[add], audit=events.append)
    sandbox.run_code("add(1)\n" + attempt("add('x')"))
    (call,) = [event for event in events if event["event"] == "call"]
    (tool,) = [event for event in events if event["event"] == "tool"]
    (denial,) = [event for event in events if event["event"] == "denial"]
    (end,) = [e for e in events if e["event"] == "result" and e["operation"] == tool["operation"]]
    assert (tool["tool"], tool["arguments"], tool["call"]) == ("add", {"a": 1}, call["operation"])
    assert (end["status"], denial["arguments"]) == ("ok", {"a": "x"})
    assert ("tool", "call") in traces.family()
    assert not any("agent_sandbox.arguments" in span.attributes for span in traces.ours())


def test_a_tool_that_calls_its_own_interpreter_gets_an_error(make_sandbox):
    def run_again():
        return sandbox.run_code("1")

    def copy():
        return sandbox.fork()

    def hand_over():
        sandbox.files.write("given", "yes")

    sandbox = make_sandbox(tools=[run_again, copy, hand_over])
    code = "\n".join(
        [attempt("run_again()"), attempt("copy()"), "hand_over(); open('given').read()"]
    )
    result = sandbox.run_code(code)
    assert result.stdout.count("cannot use the interpreter that called it") == 2
    assert result.value == "'yes'"


def test_a_gate_that_calls_the_waiting_interpreter_denies_and_does_not_hang(make_sandbox):
    def gate(request):
        if request.tool:
            sandbox.run_code("1")
        return Allow()

    sandbox = make_sandbox(tools=[add], gate=gate)
    assert "the gate raised InvalidArgumentError" in sandbox.run_code("add(1)").error.message


@pytest.mark.slow
def test_a_tool_past_its_time_is_reported_and_so_is_its_end(make_sandbox, eventually):
    events, release = [], threading.Event()

    def hang():
        release.wait(60)

    sandbox = make_sandbox(tools=[hang], tool_timeout=0.5, audit=events.append)
    result = sandbox.run_code(attempt("hang()"))
    assert statuses(result) == ["timeout"]
    assert "may yet take effect: hang" in result.render()
    release.set()
    eventually(lambda: any(event["event"] == "late_end" for event in events))


@pytest.mark.slow
def test_a_result_waits_for_a_tool_that_the_code_abandoned(make_sandbox):
    ended = []

    def slow():
        sandbox.files.write("began", "")
        time.sleep(1)
        ended.append(True)

    sandbox = make_sandbox(tools=[slow])
    code = (
        "import os, threading, time\nthreading.Thread(target=slow).start()\n"
        "while not os.path.exists('began'): time.sleep(0.01)"
    )
    assert statuses(sandbox.run_code(code)) == ["ok"]
    assert ended


async def test_cancelling_stops_async_tools_and_the_next_result_names_the_calls(make_sandbox):
    began, cancelled = asyncio.Event(), asyncio.Event()

    async def wait(order: int):
        began.set()
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.set()

    sandbox = make_sandbox(tools=[add, wait])
    task = asyncio.create_task(sandbox.arun_code("kept = add(1); wait(7)"))
    await began.wait()
    task.cancel()
    await asyncio.wait_for(cancelled.wait(), 50)
    result = await sandbox.arun_code("kept")
    assert result.value == "2"
    assert "add(a=1); wait(order=7) (outcome unknown)" in result.render()


def test_a_guest_that_dies_in_a_tool_leaves_a_list_of_its_calls(make_sandbox):
    def close():
        sandbox.close()

    sandbox = make_sandbox(tools=[add, close])
    result = sandbox.run_code("add(1); close(); add(2)")
    assert (result.status, statuses(result)) == ("lost", ["ok", "ok"])
    assert "add(a=1); close()" in result.render()


class Connection:
    pass


def needs_connection(connection: Connection):
    pass


@pytest.mark.parametrize(
    ("tools", "words"),
    [
        (add, "must be a list"),
        ({"add": add}, "must be a list"),
        ([3], "must be a function"),
        ([lambda: 1], "needs a name"),
        ([add, add], "add is taken"),
        ([needs_connection], "functools.partial"),
    ],
)
def test_tools_that_cannot_work_are_refused_at_once(tools, words):
    with pytest.raises(InvalidArgumentError, match=words):
        Sandbox(tools=tools)
