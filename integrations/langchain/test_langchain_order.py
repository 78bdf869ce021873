"""The calls of one message run in its order, and none waits for ever."""

import asyncio
import inspect
import json
import threading

import pytest
from langchain.agents.middleware import AgentMiddleware, HumanInTheLoopMiddleware
from langchain.messages import ToolMessage
from langchain.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from agent_sandbox import Allow
from agent_sandbox.integrations._langchain import order
from agent_sandbox.integrations.langchain import sandbox_tool

pytestmark = pytest.mark.usefixtures("endless_patience")


def appends(*items, name="run_code"):
    """One message's calls. An item that is a string is risky."""
    code = "ran = [*globals().get('ran', []), {!r}]; ran"
    return [[name, {"code": code.format(item)}] for item in items]


def test_four_dependent_calls_run_in_order(options, either_agent, invoke, plans):
    async def slow_at_first(request):
        await asyncio.sleep(0.1 if "1]" in request.code else 0)
        return Allow()

    agent = either_agent(sandbox_tool(**options, gate=slow_at_first))
    assert json.loads(invoke(agent, plans.of(appends(1, 2, 3, 4)), "t"))[-1] == "[1, 2, 3, 4]"


def test_so_do_calls_that_middleware_delays_and_that_a_wrapper_passes_on(
    options, make_agent, reversing, invoke, plans
):
    @tool
    def wrapper(code: str) -> str:
        """Pass the code on."""
        return run_code.invoke({"code": code})

    run_code = sandbox_tool(**options)
    agent = make_agent(run_code, wrapper, middleware=[reversing])
    calls = appends(1, 2) + appends(3, 4, name="wrapper")
    assert json.loads(invoke(agent, plans.of(calls)))[-1] == "[1, 2, 3, 4]"


def test_calls_after_one_that_needs_approval_wait_for_its_answer(
    options, either_agent, gate, invoke, plans
):
    agent = either_agent(sandbox_tool(**options, gate=gate))
    (pause,) = invoke(agent, plans.of(appends(1, "risky", 3, 4)), "t")
    assert "risky" in pause.value["args"]["code"]
    assert json.loads(invoke(agent, Command(resume=True), "t"))[-1] == "[1, 'risky', 3, 4]"


def test_calls_that_are_approved_together_run_in_order(
    options, make_agent, reversing, gate, invoke, plans
):
    run_code = sandbox_tool(**options, gate=gate)
    agent = make_agent(run_code, middleware=[reversing], checkpointer=InMemorySaver())
    pauses = invoke(agent, plans.of(appends("risky a", 2, "risky b")), "t")
    answer = invoke(agent, Command(resume={pause.id: True for pause in pauses}), "t")
    assert json.loads(answer)[-1] == "['risky a', 2, 'risky b']"


def test_a_later_call_that_is_approved_first_is_not_asked_about_again(
    options, make_agent, gate, invoke, plans
):
    agent = make_agent(sandbox_tool(**options, gate=gate), checkpointer=InMemorySaver())
    pauses = invoke(agent, plans.of(appends("risky a", "risky b")), "t")
    first, second = sorted(pauses, key=lambda pause: pause.value["tool_call_id"])
    (pause,) = invoke(agent, Command(resume={second.id: True}), "t")
    assert pause.id == first.id
    assert json.loads(invoke(agent, Command(resume=True), "t"))[0] == "['risky b', 'risky a']"


# Early releases ask about all of a message's calls at once, and have no other way.
HAS_MODES = "interrupt_mode" in inspect.signature(HumanInTheLoopMiddleware).parameters


@pytest.mark.parametrize("mode", ["batched", "per_call"] if HAS_MODES else ["batched"])
def test_no_call_waits_for_one_that_middleware_rejects(mode, options, make_agent, invoke, plans):
    review = {"allowed_decisions": ["approve", "reject"]}
    if mode == "per_call":
        review["when"] = lambda request: "risky" in request.tool_call["args"]["code"]
        middleware = HumanInTheLoopMiddleware({"run_code": review}, interrupt_mode=mode)
        answer = {"type": "reject"}
    else:
        middleware = HumanInTheLoopMiddleware({"run_code": review})
        answer = {"decisions": [{"type": kind} for kind in ("approve", "reject", "approve")]}
    run_code = sandbox_tool(**options)
    agent = make_agent(run_code, middleware=[middleware], checkpointer=InMemorySaver())
    invoke(agent, plans.of(appends(1, "risky", 3)), "t")
    assert json.loads(invoke(agent, Command(resume=answer), "t"))[-1] == "[1, 3]"


def test_no_call_waits_for_one_that_is_invalid_or_denied(
    options, either_agent, gate, invoke, plans
):
    calls = [["run_code", {}], plans.code("forbidden"), ["no_such_tool", {}], *appends(1)]
    agent = either_agent(sandbox_tool(**options, gate=gate))
    assert json.loads(invoke(agent, plans.of(calls), "t"))[-1] == "[1]"


@pytest.mark.parametrize("method", ["invoke", "ainvoke"])
def test_one_call_at_a_time_is_no_deadlock(method, options, either_agent, plans):
    run = getattr(either_agent(sandbox_tool(**options)), method)
    config = {"max_concurrency": 1, "configurable": {"thread_id": "t"}}
    state = run({"messages": [plans.of(appends(1, 2, 3))]}, config)
    state = asyncio.run(state) if method == "ainvoke" else state
    assert state["messages"][-2].text == "[1, 2, 3]"


def test_a_call_that_never_starts_loses_its_place(options, graph_of, plans, monkeypatch):
    def only_the_last(state):
        *skipped, last = state["messages"][-1].tool_calls
        answers = [ToolMessage("skipped", tool_call_id=call["id"]) for call in skipped]
        return {"messages": [*answers, run_code.invoke(last)]}

    monkeypatch.setattr(order, "PATIENCE_SECONDS", 0.05)
    run_code = sandbox_tool(**options)
    config = {"configurable": {"thread_id": "t"}}
    state = graph_of(only_the_last).invoke({"messages": [plans.of(appends(1, 2))]}, config)
    assert state["messages"][-2].text == "[2]"


def test_so_does_one_behind_a_lock_that_a_later_call_holds(options, make_agent, plans, monkeypatch):
    class SecondFirst(AgentMiddleware):
        def wrap_tool_call(self, request, handler):
            if request.tool_call["id"].endswith("0"):
                second_is_over.wait()
            try:
                return handler(request)
            finally:
                second_is_over.set()

    monkeypatch.setattr(order, "PATIENCE_SECONDS", 0.05)
    second_is_over = threading.Event()
    agent = make_agent(sandbox_tool(**options), middleware=[SecondFirst()])
    state = agent.invoke({"messages": [plans.of(appends(1, 2))]})
    assert json.loads(state["messages"][-1].text) == ["[2, 1]", "[2]"]


def test_a_call_that_is_slow_in_the_sandbox_keeps_its_place(
    options, make_agent, invoke, plans, monkeypatch
):
    async def gate(request):
        if "1]" in request.code:
            # The second call runs out of patience several times meanwhile.
            await asyncio.sleep(1.5)
        return Allow()

    monkeypatch.setattr(order, "PATIENCE_SECONDS", 0.5)
    agent = make_agent(sandbox_tool(**options, gate=gate))
    assert json.loads(invoke(agent, plans.of(appends(1, 2))))[-1] == "[1, 2]"


async def test_a_blocking_call_on_the_event_loop_does_not_wait(options, make_agent, plans):
    @tool
    async def blocking(code: str) -> str:
        """Pass the code on, and hold up the loop."""
        return run_code.invoke({"code": code})

    run_code = sandbox_tool(**options)
    plan = plans.of([plans.code("1"), ["blocking", {"code": "2"}]])
    state = await make_agent(run_code, blocking).ainvoke({"messages": [plan]})
    assert json.loads(state["messages"][-1].text) == ["1", "2"]


def test_calls_to_different_sandboxes_still_run_side_by_side(options, make_agent, plans):
    def gate(request):
        both.wait()
        return Allow()

    both = threading.Barrier(2)
    agent = make_agent(sandbox_tool(**options, gate=gate, per="call"))
    state = agent.invoke({"messages": [plans.of(appends(1, 2))]})
    assert json.loads(state["messages"][-1].text) == ["[1]", "[2]"]
