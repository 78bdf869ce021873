"""A sandbox follows its conversation: to other workers, through restarts, and back in time."""

import asyncio
import json
from functools import partial
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    SummarizationMiddleware,
    before_agent,
)
from langchain.tools import ToolRuntime, tool
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import messages_from_dict, messages_to_dict
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command

from agent_sandbox import Allow, Ask, scope
from agent_sandbox.integrations._langchain import steps

COUNT = "n = globals().get('n', 0) + 1; n"
RISKY = "n *= 10; n  # risky"
LOOK = "globals().get('n') or 'nothing'"
NOTHING = "'nothing'"
APPROVE = Command(resume={"type": "approve"})
THREAD = {"configurable": {"thread_id": "t"}}
pytestmark = pytest.mark.slow


@pytest.fixture
def worker(workers, make_agent):
    def start(*, middleware=(), **options):
        tool = workers.tool(**options)
        return make_agent(tool, checkpointer=workers.saver, middleware=middleware)

    return start


@pytest.fixture
def say(plans):
    """Has an agent run code in one turn, and gives the last result's message."""

    def say(agent, *codes, thread="t", at=None, **options):
        config = {"configurable": {"thread_id": thread, "checkpoint_id": at}}
        return agent.invoke({"messages": [plans.of(*codes)]}, config, **options)["messages"][-2]

    return say


def head(agent):
    return agent.get_state(THREAD).config["configurable"]["checkpoint_id"]


def summarising():
    """It leaves only the latest message, so no earlier result."""
    writer = FakeListChatModel(responses=["They counted."])
    return SummarizationMiddleware(writer, trigger=("messages", 5), keep=("messages", 1))


def test_a_counter_goes_on_over_two_workers(backend, worker, say):
    agents = [worker(), worker()]
    messages = [say(agents[turn], COUNT) for turn in (0, 1, 0, 0, 1)]
    assert [message.text for message in messages] == ["1", "2", "3", "4", "5"]
    assert all(message.artifact.checkpoint for message in messages)


def test_without_a_store_each_wrong_count_comes_with_a_notice(workers, worker, say):
    workers.store = None
    agents = [worker(), worker()]
    messages = [say(agents[turn], COUNT) for turn in (0, 0, 1, 1, 0)]
    assert [message.artifact.value for message in messages] == ["1", "2", "1", "2", "3"]
    for message, is_told in zip(messages, [False, False, True, False, True], strict=True):
        assert message.artifact.state_lost == is_told
        assert (message.text != message.artifact.value) == is_told


def test_going_back_to_a_checkpoint_restores_its_state(workers, either_agent, invoke, plans):
    agent = either_agent(workers.tool())
    invoke(agent, plans.of("rows = list(range(200_000))"), "t")
    loaded = head(agent)
    invoke(agent, plans.of("rows = rows[:5]"), "t")
    filtered = head(agent)
    for checkpoint, count in [(loaded, "200000"), (filtered, "5")]:
        answer = invoke(agent, plans.of("len(rows)"), "t", checkpoint_id=checkpoint)
        assert json.loads(answer) == [count]


def test_without_a_store_going_back_comes_with_one_notice(workers, worker, say):
    workers.store = None
    agent = worker()
    say(agent, COUNT)
    first = head(agent)
    say(agent, COUNT)
    message = say(agent, LOOK, at=first)
    assert message.artifact.state_lost and "not in the conversation" in message.text
    assert not say(agent, LOOK).artifact.state_lost


def test_replaying_a_step_runs_its_call_again_from_the_state_before_it(worker, say):
    agent = worker()
    say(agent, COUNT, COUNT)
    second, first = (s for s in agent.get_state_history(THREAD) if s.next == ("tools",))
    for step in (second, first):
        assert json.loads(agent.invoke(None, step.config)["messages"][-1].text) == ["1", "2"]


@pytest.mark.parametrize("has_store", [True, False])
def test_going_back_to_before_the_first_call_gives_an_empty_sandbox(
    has_store, workers, worker, invoke, plans
):
    workers.store = workers.store if has_store else None
    agent = worker()
    invoke(agent, plans.of(), "t")
    before = head(agent)
    invoke(agent, plans.of(COUNT), "t")
    assert json.loads(invoke(agent, plans.of(LOOK), "t", checkpoint_id=before)) == [NOTHING]


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_a_summarised_history_keeps_its_state(durability, worker, say):
    agents = [worker(middleware=[summarising()]) for _ in range(2)]
    for count in (1, 2, 3):
        assert say(agents[count % 2], COUNT, durability=durability).text == str(count)
        messages = agents[0].get_state(THREAD).values["messages"]
        assert sum(message.type == "tool" for message in messages) == 1


def test_going_back_to_a_summarised_history_restores_what_the_summary_hides(workers, plans, model):
    async def main():
        async with AsyncSqliteSaver.from_conn_string(":memory:") as saver:
            tools = [workers.tool()]
            agent = create_agent(model, tools, middleware=[summarising()], checkpointer=saver)
            await agent.ainvoke({"messages": [plans.of(COUNT)]}, THREAD)
            await agent.ainvoke({"messages": [plans.of()]}, THREAD)
            state = await agent.ainvoke({"messages": [plans.of()]}, THREAD)
            assert not [message for message in state["messages"] if message.type == "tool"]
            summarised = (await agent.aget_state(THREAD)).config
            await agent.ainvoke({"messages": [plans.of(COUNT)]}, THREAD)
            return await agent.ainvoke({"messages": [plans.of(LOOK)]}, summarised)

    assert asyncio.run(main())["messages"][-2].text == "1"


def test_without_a_store_a_summary_is_no_loss(workers, worker, say):
    workers.store = None
    agent = worker(middleware=[summarising()])
    assert [say(agent, COUNT).text for _ in range(3)] == ["1", "2", "3"]


def test_results_without_marks_leave_the_latest_state(worker, say, monkeypatch):
    agent = worker()
    with monkeypatch.context() as patch:
        patch.setattr(steps.GraphMarks, "write", lambda *_: None)
        say(agent, COUNT)
    assert say(agent, COUNT).text == "2"


def test_messages_that_the_application_keeps_as_json_name_the_state(workers, make_agent, plans):
    def turn(history):
        with scope("kept-by-the-application"):
            given = [*messages_from_dict(json.loads(history)), plans.of(COUNT)]
            messages = make_agent(workers.tool()).invoke({"messages": given})["messages"]
        return json.dumps(messages_to_dict(messages)), messages[-2].text

    first, _ = turn("[]")
    assert [turn(first)[1], turn(first)[1], turn("[]")[1]] == ["2", "2", "3"]


@pytest.mark.parametrize("has_store", [True, False])
def test_calls_that_no_message_records_are_kept(has_store, workers, model, say):
    def after(state):
        run_code.invoke({"code": "n *= 10"})

    workers.store = workers.store if has_store else None
    run_code = workers.tool()
    graph = StateGraph(MessagesState).add_node("tools", ToolNode([run_code])).add_node(after)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_edge(START, "model").add_edge("tools", "model")
    graph.add_conditional_edges("model", lambda s: "after" if s["messages"][-1].text else "tools")
    agent = graph.compile(workers.saver)
    assert say(agent, COUNT).text == "1"
    assert say(agent, COUNT).text == "11"
    assert say(agent, COUNT).text == "111"


def test_a_call_before_the_models_is_kept_after_going_back(workers, make_agent, say):
    @before_agent
    def count_turns(state, runtime):
        run_code.invoke(COUNT)

    run_code = workers.tool()
    agent = make_agent(run_code, middleware=[count_turns], checkpointer=workers.saver)
    assert say(agent, LOOK).text == "1"
    first = head(agent)
    assert say(agent, LOOK).text == "2"
    assert say(agent, LOOK, at=first).text == "2"


def test_a_graph_without_messages_goes_on_from_the_latest_state(workers):
    def start():
        run_code = workers.tool()
        graph = StateGraph(dict).add_node("count", lambda _: {"n": run_code.invoke(COUNT)})
        return graph.add_edge(START, "count").compile(workers.saver)

    agents = [start(), start()]
    assert [agents[turn].invoke({}, THREAD)["n"] for turn in (0, 1, 0)] == ["1", "2", "3"]


def test_messages_under_another_key_name_the_state_too(workers, model, plans):
    class State(TypedDict):
        chat: Annotated[list, add_messages]

    graph = StateGraph(State).add_node("tools", ToolNode([workers.tool()], messages_key="chat"))
    graph.add_node("model", lambda state: {"chat": [model.invoke(state["chat"])]})
    graph.add_edge(START, "model").add_edge("tools", "model")
    graph.add_conditional_edges("model", partial(tools_condition, messages_key="chat"))
    agent = graph.compile(workers.saver)
    agent.invoke({"chat": [plans.of(COUNT)]}, THREAD)
    first = agent.get_state(THREAD).config
    for config in (THREAD, first):
        assert agent.invoke({"chat": [plans.of(COUNT)]}, config)["chat"][-2].text == "2"


def test_an_approval_after_a_restart_runs_once_on_the_state_that_was_shown(
    backend, workers, worker, gate, invoke, plans
):
    invoke(worker(gate=gate), plans.of(COUNT, RISKY, LOOK), "t")
    workers.stop()
    assert json.loads(invoke(worker(gate=gate), APPROVE, "t")) == ["1", "10", "10"]


def test_without_a_store_it_comes_with_a_notice(workers, worker, gate, plans):
    workers.store = None
    worker(gate=gate).invoke({"messages": [plans.of(COUNT, RISKY)]}, THREAD)
    workers.stop()
    assert worker(gate=gate).invoke(APPROVE, THREAD)["messages"][-2].artifact.state_lost


def test_siblings_run_once_and_nobody_is_asked_twice_whichever_worker_resumes(
    workers, either_agent, gate, invoke, plans
):
    def restarted():
        workers.stop()
        return either_agent(workers.tool(gate=gate), checkpointer=workers.saver)

    calls = [COUNT, RISKY, COUNT, "n = 0  # risky", "n += 5; n  # risky"]
    outcome = invoke(restarted(), plans.of(list(map(plans.code, calls)), LOOK), "t")
    asked = []
    while not isinstance(outcome, str):
        pause = min(outcome, key=lambda pause: pause.value["tool_call_id"])
        asked.append(pause.value["args"]["code"])
        outcome = invoke(restarted(), Command(resume={pause.id: "n = 0" not in asked[-1]}), "t")
    assert asked == [code for code in calls if "risky" in code]
    *before, denied, after, last = json.loads(outcome)
    assert [*before, after, last] == ["1", "10", "11", "16", "16"] and "Denied" in denied


@pytest.mark.parametrize("has_store", [True, False])
def test_a_sibling_that_ran_is_remembered_when_the_other_call_is_rejected(
    has_store, workers, either_agent, gate, plans, say
):
    workers.store = workers.store if has_store else None
    agent = either_agent(workers.tool(gate=gate))
    agent.invoke({"messages": [plans.of(COUNT, [plans.code(COUNT), plans.code(RISKY)])]}, THREAD)
    agent.invoke(Command(resume="no"), THREAD)
    assert say(agent, LOOK).text == "2"


def test_an_answer_stays_with_its_call_when_a_restart_changes_the_gate(workers, graph_of, plans):
    def agent(asks_about):
        workers.stop()
        tool = workers.tool(gate=lambda request: Ask() if asks_about in request.code else Allow())
        return graph_of(ToolNode([tool]), workers.saver)

    agent("first").invoke(
        {"messages": [plans.of([plans.code("'first'"), plans.code("'last'")])]}, THREAD
    )
    (pause,) = agent("last").invoke(APPROVE, THREAD)["__interrupt__"]
    assert pause.value["args"]["code"] == "'last'"


@pytest.mark.parametrize("asker", ["gate", "middleware"])
def test_a_sub_agents_approval_survives_a_restart(asker, workers, worker, gate, plans):
    review = {
        "allowed_decisions": ["approve"],
        "when": lambda request: "risky" in request.tool_call["args"]["code"],
    }
    middleware = HumanInTheLoopMiddleware({"run_code": review}, interrupt_mode="per_call")
    asking = {"gate": gate} if asker == "gate" else {"middleware": [middleware]}
    children = [["delegate", {"input": plans.of(f"n = {n}", RISKY)}] for n in (2, 3)]
    state = worker(**asking).invoke({"messages": [plans.of(COUNT, children, LOOK)]}, THREAD)
    workers.stop()
    answers = Command(resume={pause.id: {"type": "approve"} for pause in state["__interrupt__"]})
    _, *children, parent = json.loads(worker(**asking).invoke(answers, THREAD)["messages"][-1].text)
    assert [json.loads(child)[1] for child in children] == ["20", "30"] and parent == "1"


@pytest.mark.parametrize("has_store", [True, False])
def test_agents_that_share_a_scopes_sandbox_do_not_undo_each_other(
    has_store, workers, worker, plans, say
):
    workers.store = workers.store if has_store else None
    with scope(f"shared-{has_store}"):
        child = [["delegate", {"input": plans.of(COUNT)}]]
        assert say(worker(per="scope"), COUNT, child, COUNT).text == "3"


def test_nor_do_they_within_one_tool_call(workers, make_agent, plans, say):
    @tool
    def around() -> str:
        """Count before and after a sub-agent does."""
        run_code.invoke(COUNT)
        agent.invoke({"messages": [plans.of(COUNT)]})
        return run_code.invoke(COUNT)

    run_code = workers.tool(per="scope")
    agent = make_agent(run_code, around, checkpointer=workers.saver)
    with scope("shared-within-a-call"):
        assert say(agent, [["around", {}]]).text == "3"


@pytest.mark.parametrize("has_store", [True, False])
def test_the_first_call_after_a_hand_off_is_told_that_its_interpreter_is_new(
    has_store, workers, model, plans
):
    workers.store = workers.store if has_store else None
    tools = [workers.tool()]
    graph = StateGraph(MessagesState).add_sequence(
        [
            ("loader", create_agent(model, tools, name="loader")),
            ("hand_off", lambda state: {"messages": [plans.of("n", "1")]}),
            ("analyst", create_agent(model, tools, name="analyst")),
        ]
    )
    agent = graph.add_edge(START, "loader").compile(workers.saver)
    state = agent.invoke({"messages": [plans.of(COUNT)]}, THREAD)
    first, second = json.loads(state["messages"][-1].text)
    assert "NameError" in first and "This interpreter is new" in first and second == "1"


def test_a_sub_agent_with_its_parents_name_and_messages_has_none_of_its_state(
    workers, model, plans, say
):
    @tool
    def fork(runtime: ToolRuntime) -> str:
        """Run a sub-agent that has read the conversation."""
        messages = [*runtime.state["messages"][:-1], plans.of(LOOK)]
        return agent.invoke({"messages": messages})["messages"][-2].text

    agent = create_agent(model, [workers.tool(), fork], checkpointer=workers.saver)
    assert say(agent, COUNT, [["fork", {}]]).text.startswith(NOTHING)
    assert say(agent, LOOK).text == "1"


def test_a_mark_from_another_conversation_opens_nothing(worker, plans, say):
    agent = worker()
    say(agent, "n = 'secret'", thread="victim")
    stolen = agent.get_state({"configurable": {"thread_id": "victim"}}).values["messages"]
    assert stolen[2].response_metadata
    message = agent.invoke({"messages": [*stolen, plans.of(LOOK)]}, THREAD)["messages"][-2]
    assert message.artifact.value == NOTHING and message.artifact.state_lost
    assert say(agent, LOOK, thread="victim").text == "'secret'"


@pytest.mark.parametrize("forged", [1, [None], [{"version": 1}], {"state": "../.."}], ids=str)
def test_metadata_that_is_no_mark_is_ignored(forged, worker, plans):
    message = {"role": "ai", "content": "", "response_metadata": {"agent_sandbox": forged}}
    state = worker().invoke({"messages": [message, plans.of(COUNT)]}, THREAD)
    assert state["messages"][-2].text == "1"
