"""A program waits, where it stands, for a person's answer about its call of a tool."""

import asyncio
import contextvars
import time
from dataclasses import replace

import pytest

from agent_sandbox import Allow, Ask, InvalidArgumentError, Policy, Pool, scope
from agent_sandbox._agents.pauses import Paused
from agent_sandbox._agents.runs import APPLICATION
from agent_sandbox._gate import Approved, Rejected
from agent_sandbox._host_tools.definition import EndsTheCall, NeedsAnswer
from agent_sandbox._host_tools.functions import from_function

pytestmark = pytest.mark.slow
request_id = contextvars.ContextVar("request_id", default=None)
CODE = "kept = read(1)\nprint('before')\nwrite(2)\nprint('after')\nread(3)"


def ask_to_write(request):
    return Ask("It writes.") if request.tool == "write" else Allow()


@pytest.fixture
def made():
    return []


@pytest.fixture
def make_asking(make_tool, made):
    def read(n: int):
        made.append(("read", n, request_id.get()))
        return n

    def write(n: int):
        made.append(("write", n, request_id.get()))

    return lambda **changes: make_tool(**{"tools": [read, write], "gate": ask_to_write} | changes)


def call_of(tool, code=CODE):
    return tool.parse({"code": code}, APPLICATION)


def resume(tool, paused, answer):
    return call_of(tool).resume(paused.token, answer, paused.calls_made)


@pytest.mark.contract
def test_it_goes_on_for_the_next_caller_and_runs_nothing_twice(make_asking, made, backend, key):
    tool = make_asking(policy=Policy(memory_mb=256, timeout=5))
    later_output = []
    request_id.set("first")
    with scope(key):
        tool("1")
        paused = call_of(tool).start(Allow())
    assert paused.question.reason == "It writes."
    assert (paused.question.request.tool, paused.question.request.arguments) == ("write", {"n": 2})
    time.sleep(5.5)  # The code's clock must stand still.
    request_id.set("second")
    with scope(key, on_output=later_output.append) as turn:
        result = resume(tool, paused, Approved()).result
    assert (result.stdout, result.value) == ("before\nafter\n", "3")
    assert made == [("read", 1, "first"), ("write", 2, "second"), ("read", 3, "second")]
    assert "".join(later_output).endswith("after\n")
    assert turn.results == [result]


def test_a_no_is_an_exception_and_an_answer_counts_once(make_asking, made, key):
    tool = make_asking()
    with scope(key):
        paused = call_of(tool).start(Allow())
        assert "Denied: not now" in resume(tool, paused, Rejected("not now")).text
        again = resume(tool, paused, Approved())
    assert again.result.status == "lost"
    assert "read(n=1)" in again.text
    assert [name for name, *_ in made] == ["read"]


def test_another_conversation_cannot_answer(make_asking, made, key):
    tool = make_asking()
    with scope(key):
        paused = call_of(tool).start(Allow())
    with scope("another " + key):
        assert resume(tool, paused, Approved()).result.status == "lost"
    with scope(key):
        assert resume(tool, paused, Approved()).result.ok


def test_a_tool_that_the_resuming_turn_forbids_does_not_run(make_asking, made, key):
    tool = make_asking()
    with scope(key):
        paused = call_of(tool).start(Allow())
    with scope(key, policy=Policy(allow_tools=["read"])):
        assert resume(tool, paused, Approved()).result.tool_calls[-1].status == "denied"
    assert [name for name, *_ in made] == ["read"]


def test_threads_are_asked_about_one_by_one_across_event_loops(make_asking, made, key):
    async def slow(n: int):
        await asyncio.sleep(0.5)
        return n

    def write(n: int):
        made.append(n)

    tool = make_asking(tools=[slow, write])
    code = (
        "from concurrent.futures import ThreadPoolExecutor\nwith ThreadPoolExecutor(3) as p:\n"
        "    jobs = [p.submit(slow, 7), p.submit(write, 1), p.submit(write, 2)]\njobs[0].result()"
    )
    with scope(key):
        outcome = asyncio.run(call_of(tool, code).astart(Allow()))
        while isinstance(outcome, Paused):
            answer = Approved() if outcome.question.request.arguments == {"n": 2} else Rejected()
            outcome = asyncio.run(call_of(tool, code).aresume(outcome.token, answer, ""))
    assert (outcome.result.value, made) == ("7", [2])


def test_the_next_call_ends_a_program_that_nobody_answered(make_asking, made, key):
    tool = make_asking()
    with scope(key) as turn:
        paused = call_of(tool).start(Allow())
        turn.sandbox.files.write("given", "yes")
        with pytest.raises(InvalidArgumentError, match="waiting for a person"):
            turn.sandbox.run_code("1")
        result = tool("kept, open('given').read()")
        assert result.value == "(1, 'yes')"
        assert "read(n=1)" in result.render()
        assert resume(tool, paused, Approved()).result.status == "lost"
    assert [name for name, *_ in made] == ["read"]


def test_a_paused_program_expires_with_its_pools_idle_timeout(make_asking, key, eventually):
    with Pool(warm=0, idle_timeout=1) as pool, scope(key):
        tool = make_asking(pool=pool)
        paused = call_of(tool).start(Allow())
        eventually(lambda: pool.stats().live == 0)
        assert "read(n=1)" in resume(tool, paused, Approved()).text


def test_a_sandbox_that_closes_meanwhile_reports_the_calls(make_asking, key):
    tool = make_asking()
    with scope(key) as turn:
        paused = call_of(tool).start(Allow())
        turn.close()
        reply = resume(tool, paused, Approved())
    assert [call.status for call in reply.result.tool_calls] == ["ok", "denied"]
    assert reply.result.status == "lost"
    assert "read(n=1)" in reply.text


def test_a_tools_own_question_and_its_frameworks_exceptions_pass_through(make_asking, key):
    def colour():
        """Unused."""

    def call(invocation):
        if not invocation.answers:
            raise NeedsAnswer("Which colour?")
        if invocation.answers == ["stop"]:
            raise EndsTheCall(LookupError("for the framework"))
        return invocation.answers

    tool = make_asking(tools=[replace(from_function(colour), call=call)])
    with scope(key):
        paused = call_of(tool, "colour()").start(Allow())
        assert (paused.question.is_tools_own, paused.question.content) == (True, "Which colour?")
        assert resume(tool, paused, "red").text == "['red']"
        paused = call_of(tool, "colour()").start(Allow())
        with pytest.raises(LookupError):
            resume(tool, paused, "stop")
        assert "nobody to ask" in tool("colour()").error.message
