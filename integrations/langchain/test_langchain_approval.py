"""The gate, and `Ask` as LangGraph's interrupt."""

import json

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt

from agent_sandbox.integrations.langchain import sandbox_tool

APPROVE = Command(resume={"type": "approve"})


@pytest.fixture
def agent(options, make_agent, gate):
    return make_agent(sandbox_tool(**options, gate=gate), checkpointer=InMemorySaver())


def test_state_survives_a_sub_agents_pause_and_its_code_runs_once(
    backend, agent, invoke, plans, pool
):
    child = plans.of("x = 10", plans.COUNT, "x")
    (pause,) = invoke(agent, plans.of("x = 1", [["delegate", {"input": child}]], "x"), "t")
    assert pause.value["args"] == {"code": plans.COUNT, "language": "python"}
    assert pause.value["description"] == "it is risky"
    _, child, parent = json.loads(invoke(agent, APPROVE, "t"))
    assert (json.loads(child)[1:], parent) == (["11", "11"], "1")
    assert pool.stats().live == 1


def test_parallel_sub_agents_find_their_own_state_after_a_pause(agent, invoke, plans):
    children = [["delegate", {"input": plans.of(f"x = {n}", plans.COUNT)}] for n in (10, 20)]
    pauses = invoke(agent, plans.of(children), "t")
    answer = invoke(agent, Command(resume={pause.id: True for pause in pauses}), "t")
    assert [json.loads(child)[1] for child in json.loads(answer)] == ["11", "21"]


@pytest.mark.parametrize("answer", ["no", {"type": "reject", "message": "too risky"}, 1])
def test_anything_but_a_yes_is_a_denial(answer, agent, plans):
    config = {"configurable": {"thread_id": "t"}}
    agent.invoke({"messages": [plans.of(plans.COUNT)]}, config)
    message = agent.invoke(Command(resume=answer), config)["messages"][-2]
    assert message.status == "error" and message.artifact.status == "denied"


def edit(code, name="run_code", **more):
    return {"type": "edit", "edited_action": {"name": name, "args": {"code": code, **more}}}


@pytest.mark.parametrize(
    "answer",
    [
        edit("x = 7  # risky"),
        {"decisions": [edit("x = 7  # risky")]},
        {"type": "edit", "args": {"code": "```python\nx = 7  # risky\n```"}},
    ],
)
def test_edited_code_passes_the_gate_and_runs_in_place_of_the_models(
    answer, agent, gate, invoke, plans
):
    invoke(agent, plans.of("x = y = 1  # risky", "x, 'y' in globals()"), "t")
    told, after = json.loads(invoke(agent, Command(resume=answer), "t"))
    assert "A person edited your code" in told and "x = 7" in told
    assert after == "(7, False)"
    assert gate.seen[-2].code.strip() == "x = 7  # risky"


def test_an_edit_keeps_the_language_that_was_shown(agent, invoke, plans):
    invoke(agent, plans.of([["run_code", {"code": "echo risky", "language": "bash"}]]), "t")
    (told,) = json.loads(invoke(agent, Command(resume=edit("expr 6 + 36")), "t"))
    assert told.startswith("42")


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (edit("x = 'forbidden'"), "not that"),
        (edit("x = 2", name="delegate"), "another tool"),
        (edit("x = 2", language="cobol"), "no such `language`"),
        (edit(None), "`code` is not a string"),
        ({"type": "edit", "edited_action": "x = 2"}, "gave no code"),
    ],
)
def test_an_edit_that_is_denied_or_invalid_runs_nothing(answer, reason, agent, plans, pool):
    config = {"configurable": {"thread_id": "t"}}
    agent.invoke({"messages": [plans.of(plans.COUNT)]}, config)
    message = agent.invoke(Command(resume=answer), config)["messages"][-2]
    assert message.artifact.status == "denied" and reason in message.text
    assert pool.stats().live == 0


def test_with_nobody_to_ask_it_is_a_denial(options, make_agent, gate, invoke, plans, pool):
    run_code = sandbox_tool(**options, gate=gate)
    asked, denied = json.loads(invoke(make_agent(run_code), plans.of(plans.COUNT, "forbidden")))
    assert "nobody to ask" in asked and "not that" in denied
    assert "nobody to ask" in run_code.invoke({"code": plans.COUNT})


def test_calls_in_one_node_run_once_and_each_answer_goes_to_the_call_that_was_shown(
    options, graph_of, gate, invoke, plans
):
    graph = graph_of(ToolNode([sandbox_tool(**options, gate=gate)]))
    slowly = "import time; time.sleep(0.1); ran.append"
    codes = [f"{slowly}('free')", *(f"{slowly}({n})  # risky" for n in "123")]
    outcome = invoke(graph, plans.of("ran = []", list(map(plans.code, codes)), "ran"), "t")
    shown = []
    while not isinstance(outcome, str):
        code = outcome[0].value["args"]["code"]
        shown.append(code)
        outcome = invoke(graph, Command(resume="no" if "2" in code else "yes"), "t")
    assert shown == codes[1:]
    assert json.loads(outcome)[-1] == "['free', 1, 3]"


def test_an_answer_is_good_for_neither_other_code_nor_another_question(options, gate):
    run_code = sandbox_tool(**options, gate=gate)
    attempts = iter([1, 2, 2, 2])
    outputs = []

    def node(state):
        output = run_code.invoke({"code": f"{next(attempts)}  # risky"})
        outputs.append((output, interrupt("the application's own question")))

    graph = StateGraph(MessagesState).add_node(node).add_edge(START, "node")
    graph = graph.compile(InMemorySaver())
    config = {"configurable": {"thread_id": "t"}}
    graph.invoke({"messages": []}, config)
    (pause,) = graph.invoke(APPROVE, config)["__interrupt__"]
    assert pause.value["args"]["code"] == "2  # risky"
    graph.invoke(APPROVE, config)
    graph.invoke(Command(resume="its answer"), config)
    assert outputs == [("2", "its answer")]


def test_each_task_of_an_entrypoint_is_asked_about_once(options, gate):
    run_code = sandbox_tool(**options, gate=gate)
    call = task(name="call")(lambda code: run_code.invoke({"code": code}))
    agent = entrypoint(InMemorySaver())(lambda codes: [call(code).result() for code in codes])
    config = {"configurable": {"thread_id": "t"}}
    codes = ["1  # risky", "2  # risky"]
    outcome = agent.invoke(codes, config)
    for code in codes:
        assert outcome["__interrupt__"][0].value["args"]["code"] == code
        outcome = agent.invoke(APPROVE, config)
    assert outcome == ["1", "2"]
