"""Code that calls LangChain's tools, pauses in them, and streams; and the agent's other tools."""

import asyncio
import json
import threading
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.tools import InjectedState, InjectedStore, ToolRuntime, tool
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import (
    BaseTool,
    InjectedToolArg,
    InjectedToolCallId,
    StructuredTool,
    Tool,
    ToolException,
)
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import ParentCommand
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt

from agent_sandbox import (
    Allow,
    Ask,
    InvalidArgumentError,
    Policy,
    Sandbox,
    acurrent_sandbox,
    current_sandbox,
    scope,
)
from agent_sandbox.integrations.langchain import sandbox_tool

YES = Command(resume="yes")
ATTEMPT = """
def attempt(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except ToolError as error:
        return f"failed: {error}"
"""


def review(request):
    is_risky = request.tool == "pay" and request.arguments["cents"] >= 100
    return Ask("it is a lot") if is_risky or "risky" in (request.code or "") else Allow()


@pytest.fixture
def paid():
    return []


@pytest.fixture
def paying(paid):
    @tool
    def pay(cents: int) -> int:
        """Pay, and give the total so far."""
        paid.append(cents)
        return sum(paid)

    return {"tools": [pay], "gate": review, "setup": ATTEMPT}


def test_each_kind_of_tool_gives_its_real_value_or_raises(options):
    class Counter(BaseTool):
        name: str = "count"
        description: str = "Count."
        total: int = 0

        def _run(self, by: int = 1) -> dict[str, int]:
            self.total += by
            return {"total": self.total}

    @tool(response_format="content_and_artifact")
    def rows(call_id: Annotated[str, InjectedToolCallId]) -> tuple[str, list[int]]:
        """Rows."""
        return "2 rows", [1, len(call_id) > 0]

    @tool
    def hand_off() -> Command:
        """Hand off."""
        return Command(goto="other", update={"messages": [ToolMessage("ok", tool_call_id="1")]})

    def fail():
        """Fail."""
        raise ToolException("the password is wrong")

    async def remote(runtime: Annotated[object | None, InjectedToolArg()] = None, **arguments):
        artifact = {"structured_content": arguments} if arguments["n"] else None
        return [{"type": "text", "text": "none"}], artifact

    schema = {"properties": {"n": {"type": "integer"}}, "additionalProperties": True}
    counter = Counter()
    tools = [
        counter,
        rows,
        hand_off,
        Tool("shout", str.upper, "Shout."),
        StructuredTool.from_function(fail, handle_tool_error="it is down"),
        StructuredTool(
            name="mcp-get",
            args_schema=schema,
            coroutine=remote,
            response_format="content_and_artifact",
        ),
    ]
    expected = {
        "count(2)": {"total": 2},
        "rows()": [1, True],
        "shout('a')": "A",
        "mcp_get(1, type='tool_call')": {"n": 1, "type": "tool_call"},
        "mcp_get(0)": "none",
        "attempt(fail)": "failed: fail: it is down",
    }
    refused = [
        "count, 'x'",
        "mcp_get, 'x'",
        "mcp_get, 1, runtime=1",
        "rows, call_id=''",
        "hand_off",
    ]
    run_code = sandbox_tool(**options, tools=tools, setup=ATTEMPT)
    calls = [*expected, *(f"attempt({call})" for call in refused)]
    code = f"import json; print(json.dumps([{', '.join(calls)}]))"
    results = json.loads(run_code.invoke({"code": code}))
    assert results[: len(expected)] == list(expected.values())
    assert all(result.startswith("failed: ") for result in results[len(expected) :])
    assert counter.total == 2
    assert "count(by: int = 1) -> dict[str, int]" in run_code.description
    assert "rows() -> list[int]" in run_code.description


def test_what_cannot_run_here_is_refused(model):
    @tool
    def orders(user: Annotated[str, InjectedToolArg]) -> str:
        """Orders."""

    for given, words in [(orders, "inject `user`"), (model, "is not a tool")]:
        with pytest.raises(InvalidArgumentError, match=words):
            Sandbox(tools=[given])


def test_a_tool_gets_the_callers_state_store_context_and_callbacks(options, model, plans):
    @tool
    def whoami(
        runtime: ToolRuntime[dict, dict],
        config: RunnableConfig,
        messages: Annotated[list, InjectedState("messages")],
        store: Annotated[object, InjectedStore()],
    ) -> list:
        """Who."""
        kinds = [message.type for message in runtime.state["messages"]]
        user = config["configurable"]["user"]
        return [runtime.context["plan"], user, kinds, len(messages), store is runtime.store is kept]

    class Names(BaseCallbackHandler):
        def on_tool_start(self, serialized, input_str, *, run_id, parent_run_id, **_):
            started.append((serialized["name"], run_id, parent_run_id))

    started = []
    kept = InMemoryStore()
    run_code = sandbox_tool(**options, tools=[whoami], setup=ATTEMPT)
    agent = create_agent(model, [run_code], store=kept)
    config = {"configurable": {"user": "ann"}, "callbacks": [Names()]}
    plan = plans.of("whoami()", "attempt(whoami, messages=[])")
    state = agent.invoke({"messages": [plan]}, config, context={"plan": "pro"})
    seen, forged = json.loads(state["messages"][-1].text)
    assert seen == "['pro', 'ann', ['human', 'ai'], 2, True]" and "no argument" in forged
    outer, inner, _ = started
    assert (inner[0], inner[2]) == ("whoami", outer[1])
    assert "this call has none" in run_code.invoke({"code": "whoami()"})


def test_a_program_pauses_at_each_call_and_nothing_runs_twice(
    backend, options, make_agent, paying, paid, plans
):
    agent = make_agent(sandbox_tool(**options, **paying), checkpointer=InMemorySaver())
    config = {"configurable": {"thread_id": "t"}}
    code = "[attempt(pay, cents) for cents in (1, 100, 200, '300')]  # risky"
    agent.invoke({"messages": [plans.of(code)]}, config)
    shown = []
    for answer, by_id in [("yes", False), ("yes", True), ("no", False), ("yes", True)]:
        # LangGraph keeps an answer that names no interrupt, and offers it to the next question.
        agent.invoke(Command(resume={"0" * 32: "for another step"}), config)
        (pause,) = agent.invoke(None, config)["__interrupt__"]
        shown.append((pause.value["name"], pause.value["args"].get("cents")))
        state = agent.invoke(Command(resume={pause.id: answer} if by_id else answer), config)
    assert shown == [("run_code", None), ("pay", 100), ("pay", 200), ("pay", 300)]
    assert paid == [1, 100, 300]
    assert "did not approve" in state["messages"][-1].text


def test_the_calls_beside_a_paused_program_keep_their_order(
    options, either_agent, paying, paid, invoke, plans
):
    agent = either_agent(sandbox_tool(**options, **paying))
    codes = ["pay(1)", "pay(100), pay(200)  # risky", "pay(2)  # risky", "pay(3)"]
    outcome = invoke(agent, plans.of(list(map(plans.code, codes))), "t")
    while not isinstance(outcome, str):
        outcome = invoke(agent, Command(resume={pause.id: True for pause in outcome}), "t")
    assert json.loads(outcome) == ["1", "(101, 301)", "303", "306"]
    assert paid == [1, 100, 200, 2, 3]


@pytest.mark.parametrize("has_store", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_worker_without_the_program_starts_nothing_again(
    has_store, workers, either_agent, paying, paid, plans, monkeypatch
):
    def turn(given):
        agent = either_agent(workers.tool(**paying), checkpointer=workers.saver)
        return agent.invoke(given, {"configurable": {"thread_id": "t"}})

    workers.store = workers.store if has_store else None
    turn({"messages": [plans.of([plans.code("pay(1)"), plans.code("pay(2), pay(100)")])]})
    monkeypatch.setattr("agent_sandbox._agents.pauses._paused", {})
    workers.stop()
    first, second = json.loads(turn(YES)["messages"][-1].text)
    assert first == "1" and "no longer waiting" in second and "pay(cents=2)" in second
    assert paid == [1, 2]


def test_without_a_checkpointer_nobody_is_asked(options, make_agent, paying, paid, plans):
    def choose() -> str:
        return interrupt("Which?")

    paying["tools"].append(choose)
    agent = make_agent(sandbox_tool(**options, **paying))
    state = agent.invoke({"messages": [plans.of("pay(100)", "choose()")]})
    assert all("nobody to ask" in told for told in json.loads(state["messages"][-1].text))
    assert paid == []


def test_each_interrupt_of_a_tool_or_its_sub_agent_gets_its_own_answer(
    options, model, make_agent, paying, paid, invoke, plans
):
    def choose(what: str) -> list:
        return [interrupt({"choose": what}), interrupt(f"Really {what}?")]

    @tool
    def confirm(what: str) -> str:
        """Confirm."""
        return interrupt({"confirm": what})

    child = create_agent(model, [confirm, sandbox_tool(**options, **paying)], name="child")

    @tool
    def consult(what: str) -> list:
        """Ask a sub-agent."""
        both = [["confirm", {"what": what + n}] for n in "12"]
        plan = plans.of("x = pay(1)", both, "pay(100) - x")
        return json.loads(child.invoke({"messages": [plan]})["messages"][-1].text)[1:]

    run_code = sandbox_tool(**options, tools=[choose, consult])
    agent = make_agent(run_code, checkpointer=InMemorySaver())
    outcome = invoke(
        agent, plans.of("choose('a') + choose('b') + consult('c') + consult('d')"), "t"
    )
    while not isinstance(outcome, str):
        (asked,) = [pause.value for pause in outcome]
        about = asked.get("choose") or asked.get("confirm") or asked.get("question")
        outcome = invoke(agent, Command(resume=about.upper() if about else "yes"), "t")
    answers = ["A", "REALLY A?", "B", "REALLY B?", "C1", "C2", "100", "D1", "D2", "100"]
    assert "".join(json.loads(outcome)[0].split()) == "".join(repr(answers).split())
    assert paid == [1, 100, 1, 100]


def test_a_command_for_the_parent_graph_ends_the_code_and_is_followed(
    options, graph_of, paying, paid, plans
):
    def escalate():
        raise ParentCommand(Command(graph=Command.PARENT, update={"messages": ["escalated"]}))

    def node(state):
        inner = graph_of(lambda state: run_code.invoke({"code": "attempt(escalate); pay(1)"}))
        return inner.invoke(state)

    paying["tools"].append(escalate)
    run_code = sandbox_tool(**options, **paying)
    graph = (
        StateGraph(MessagesState).add_node(node).add_edge(START, "node").compile(InMemorySaver())
    )
    state = graph.invoke({"messages": [plans.of("")]}, {"configurable": {"thread_id": "t"}})
    assert state["messages"][-1].text == "escalated" and paid == []


@pytest.mark.parametrize("is_async", [False, True])
def test_output_is_streamed_while_the_code_runs_and_after_a_pause(
    is_async, options, make_agent, paying, plans
):
    def wait() -> bool:
        return has_arrived.wait(60)

    def note(event):
        events.append(event)
        has_arrived.set()

    async def astream(given):
        async for event in agent.astream(given, config, stream_mode="custom"):
            note(event)

    events = []
    has_arrived = threading.Event()
    paying["tools"].append(wait)
    agent = make_agent(sandbox_tool(**options, **paying), checkpointer=InMemorySaver())
    config = {"configurable": {"thread_id": "t"}}
    code = "print('a', flush=True); seen = wait(); pay(100); print(seen)"
    for given in [{"messages": [plans.of(code)]}, YES]:
        if is_async:
            asyncio.run(astream(given))
        else:
            list(map(note, agent.stream(given, config, stream_mode="custom")))
    assert "".join(event.pop("text") for event in events) == "a\nTrue\n"
    call = {"tool_call_id": "0-call-0", "name": "run_code"}
    assert events[-1] == {"type": "sandbox_output", **call, "stream": "stdout"}


def test_each_model_reads_its_own_scope(options, model, graph_of, paying, plans, monkeypatch):
    def bind_tools(self, tools, **_):
        read.append(
            json.dumps([convert_to_openai_tool(tools[0]), tools[0].tool_call_schema.__doc__])
        )
        return self

    read = []
    monkeypatch.setattr(type(model), "bind_tools", bind_tools)
    run_code = sandbox_tool(**options, inputs={"secret.csv": b""})
    agent = create_agent(model, [run_code])
    policy = Policy(visible_inputs=["ann.*"])
    with scope(inputs={"ann.csv": b""}, tools=paying["tools"], policy=policy):
        agent.invoke({"messages": [plans.of()]})
    agent.invoke({"messages": [plans.of()]})
    words = ("ann.csv", "pay(cents", "secret.csv")
    assert [[word in text for word in words] for text in read] == [[1, 1, 0], [0, 0, 1]]
    # This graph's model never reads the description in the scope.
    graph = graph_of(ToolNode([run_code]))
    with scope(inputs={"bob.csv": b""}):
        state = graph.invoke({"messages": [plans.of("1")]}, {"configurable": {"thread_id": "t"}})
    assert "bob.csv" in state["messages"][-1].text


def test_other_tools_and_host_tools_reach_their_own_agents_sandbox(
    options, make_agent, endless_patience, invoke, plans
):
    def copy(name: str) -> str:
        """Copy a file."""
        files = current_sandbox(run_code).files
        files.write(f"{name}.copy", files.read(name))
        return "copied"

    async def acopy(name: str) -> str:
        files = (await acurrent_sandbox(run_code)).files
        await files.awrite(f"{name}.copy", await files.aread(name))
        return "copied"

    def visit(name):
        calls = [
            plans.code(f"open('{name}', 'w').close()"),
            ["copy", {"name": name}],
        ]
        return plans.of(calls, f"copy('{name}.copy'); import os; sorted(os.listdir())")

    copier = StructuredTool.from_function(copy, acopy)
    run_code = sandbox_tool(**options, tools=[copier])
    children = [["delegate", {"input": visit(name)}] for name in "ab"]
    answers = json.loads(invoke(make_agent(run_code, copier), plans.of(children)))
    for name, answer in zip("ab", answers, strict=True):
        assert json.loads(answer)[-1] == repr([name, f"{name}.copy", f"{name}.copy.copy"])


def test_parallel_sub_agents_inherit_and_send_back_only_outputs(options, make_agent, invoke, plans):
    def child(n):
        code = f"x += {n}; open('/outputs/{n}', 'w').close(); print(x)"
        return ["delegate", {"input": plans.of(code)}]

    agent = make_agent(sandbox_tool(**options, inherit=True))
    look = "import os; print(x, sorted(os.listdir('/outputs')))"
    _, one, two, parent = json.loads(invoke(agent, plans.of("x = 10", [child(1), child(2)], look)))
    assert one.startswith('["11') and two.startswith('["12')
    assert parent.startswith("10 ['1', '2']")
