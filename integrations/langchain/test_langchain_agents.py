"""Who gets which sandbox, in LangChain's real agent loops."""

import asyncio
import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain.messages import HumanMessage
from langchain.tools import tool
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Send

from agent_sandbox import Policy, Pool, scope
from agent_sandbox.integrations.langchain import sandbox_tool


def test_a_parent_and_its_parallel_sub_agents_each_have_their_own(
    backend, options, make_agent, invoke, plans, nothing_left
):
    plans.check_family(invoke(make_agent(sandbox_tool(**options)), plans.family()))
    nothing_left()


def test_sub_agents_do_not_join_their_parents_conversation(
    options, make_agent, invoke, plans, pool
):
    agent = make_agent(sandbox_tool(**options), checkpointer=InMemorySaver(), name="lead")
    with scope("langchain-family") as turn:
        plans.check_family(invoke(agent, plans.family(), thread="t"))
    assert pool.stats().live == 1
    paths = {result.scope for result in turn.results}
    assert paths == {("langchain-family", "lead"), ("langchain-family", "lead", "lead")}


def test_a_thread_finds_its_state_again_and_another_thread_does_not(
    backend, options, make_agent, invoke, plans
):
    agent = make_agent(sandbox_tool(**options), checkpointer=InMemorySaver())
    invoke(agent, plans.of(plans.mark("ann")), thread="ann")
    assert json.loads(invoke(agent, plans.of(plans.LOOK), thread="ann")) == [plans.marked("ann")]
    assert json.loads(invoke(agent, plans.of(plans.LOOK), thread="bob")) == [plans.NOTHING]


def test_a_scopes_key_wins_over_the_thread(options, make_agent, invoke, plans):
    agent = make_agent(sandbox_tool(**options))
    with scope("ann"):
        invoke(agent, plans.of(plans.mark("ann")), thread="1")
    with scope("bob"):
        assert json.loads(invoke(agent, plans.of(plans.LOOK), thread="1")) == [plans.NOTHING]
    with scope("ann"):
        assert json.loads(invoke(agent, plans.of(plans.LOOK), thread="2")) == [plans.marked("ann")]


@pytest.mark.parametrize("batch", ["batch", pytest.param("abatch", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_twenty_users_of_one_agent_see_only_their_own(
    batch, options, make_agent, plans, nothing_left
):
    agent = make_agent(sandbox_tool(**options))
    users = [f"user{n}" for n in range(20)]
    states = getattr(agent, batch)(
        [{"messages": [plans.visit(user)]} for user in users], {"max_concurrency": 20}
    )
    states = asyncio.run(states) if batch == "abatch" else states
    for user, state in zip(users, states, strict=True):
        assert plans.saw_only_itself(state["messages"][-1].text, user)
    nothing_left()


@pytest.mark.parametrize("worker", ["subgraph", "function"])
def test_each_branch_of_a_send_has_its_own(worker, options, make_agent, plans, nothing_left):
    run_code = sandbox_tool(**options)

    def function(state):
        outputs = [run_code.invoke({"code": code}) for code in json.loads(state["messages"][0])]
        return {"messages": [("ai", json.dumps(outputs))]}

    graph = StateGraph(MessagesState)
    graph.add_node("worker", make_agent(run_code) if worker == "subgraph" else function)
    sends = [Send("worker", {"messages": [plans.visit(name)]}) for name in "ab"]
    graph.add_conditional_edges(START, lambda _: sends)
    messages = graph.compile().invoke({"messages": []})["messages"]
    answers = sorted(message.text for message in messages if message.type == "ai" and message.text)
    assert [plans.saw_only_itself(*pair) for pair in zip(answers, "ab", strict=True)] == [True] * 2
    nothing_left()


def test_a_tool_with_a_model_of_its_own_is_a_sub_agent_and_a_mere_wrapper_is_not(
    options, model, make_agent, plans, nothing_left
):
    @tool
    def loop(input: str) -> str:
        """An agent with no graph."""
        messages = [HumanMessage(input)]
        while (reply := model.invoke(messages)).tool_calls:
            messages += [reply, *map(run_code.invoke, reply.tool_calls)]
        return reply.text

    @tool("run_code")
    def wrapper(code: str) -> str:
        """Pass the code on."""
        return run_code.invoke({"code": code})

    run_code = sandbox_tool(**options)
    state = make_agent(loop, wrapper).invoke({"messages": [plans.family("loop")]})
    plans.check_family(state["messages"][-1].text)
    nothing_left()


def test_the_tasks_of_an_entrypoint_share_its_sandbox(options, plans, nothing_left):
    run_code = sandbox_tool(**options)
    call = task(name="call")(lambda code: run_code.invoke({"code": code}))
    agent = entrypoint()(lambda codes: [call(code).result() for code in codes])
    assert agent.invoke([plans.COUNT, plans.COUNT]) == ["1", "2"]
    nothing_left()


def test_a_sub_agent_on_a_bare_thread_is_kept_apart_and_keeps_its_scope_by_the_config(
    options, make_agent, plans
):
    @tool
    def threaded(input: str, config: RunnableConfig) -> str:
        """Run a sub-agent on a thread that inherits no context."""
        with ThreadPoolExecutor() as threads:
            state = threads.submit(agent.invoke, {"messages": [input]}, config).result()
        return state["messages"][-1].text

    agent = make_agent(sandbox_tool(**options), threaded)
    with scope("threaded") as turn:
        state = agent.invoke({"messages": [plans.family("threaded")]})
    plans.check_family(state["messages"][-1].text)
    assert len(turn.results) == 8


def test_a_sub_agent_sees_only_the_inputs_that_its_policy_names(options, make_agent, plans):
    @tool
    def restricted(input: str) -> str:
        """Run a sub-agent that may read one file."""
        with scope(policy=Policy(visible_inputs=["public.*"])):
            return agent.invoke({"messages": [input]})["messages"][-1].text

    agent = make_agent(sandbox_tool(**options), restricted)
    listing = "!ls /inputs"
    plan = plans.of(listing, [["restricted", {"input": plans.of(listing)}]])
    with scope(inputs={"public.csv": b"", "secret.csv": b""}):
        parent, child = json.loads(agent.invoke({"messages": [plan]})["messages"][-1].text)
    assert "secret.csv" in parent
    assert "public.csv" in child and "secret.csv" not in child


def test_runs_that_were_given_one_id_do_not_share(options, make_agent, plans):
    @tool
    async def meet() -> str:
        """Wait until both runs are under way."""
        await both.wait()
        return ""

    async def run(name):
        plan = plans.of([["meet", {}]], plans.mark(name), [["meet", {}]], plans.LOOK)
        state = await agent.ainvoke({"messages": [plan]}, {"run_id": same})
        return json.loads(state["messages"][-1].text)[-1]

    async def main():
        return await asyncio.gather(run("a"), run("b"))

    agent = make_agent(sandbox_tool(**options), meet)
    both = asyncio.Barrier(2)
    same = uuid.uuid4()
    assert asyncio.run(main()) == [plans.NOTHING] * 2


def test_an_error_closes_every_sandbox(options, make_agent, invoke, plans, nothing_left):
    @tool
    def fail() -> str:
        """Raise."""
        raise LookupError

    plan = plans.of("1", [["delegate", {"input": plans.of("1", [["fail", {}]])}]])
    with pytest.raises(LookupError):
        invoke(make_agent(sandbox_tool(**options), fail), plan)
    nothing_left()


async def test_a_cancellation_closes_every_sandbox(
    options, make_agent, plans, pool, eventually, nothing_left
):
    plan = plans.of("1", [["delegate", {"input": plans.of("while True: pass")}]])
    run = asyncio.create_task(make_agent(sandbox_tool(**options)).ainvoke({"messages": [plan]}))
    await asyncio.to_thread(eventually, lambda: pool.stats().live == 2)
    run.cancel()
    await asyncio.wait([run])
    await asyncio.to_thread(eventually, lambda: pool.stats().live == 0)
    nothing_left()


def test_a_stream_that_is_left_early_closes_its_sandbox(options, make_agent, plans, nothing_left):
    stream = make_agent(sandbox_tool(**options)).stream({"messages": [plans.visit("a")]})
    assert "tools" in [next(stream), next(stream)][1]
    stream.close()
    nothing_left()


@pytest.mark.parametrize("suspend_after", [120, None])
def test_a_parent_is_evicted_for_its_children_and_keeps_its_state_or_is_told(
    options, make_agent, plans, monkeypatch, suspend_after
):
    monkeypatch.setattr("agent_sandbox._pool.leases.EVICTION_GRACE_SECONDS", 0.1)
    plan = plans.of(plans.mark("parent"), [["delegate", {"input": plans.visit("a")}]], plans.LOOK)
    with Pool(warm=0, max_live=1, suspend_after=suspend_after) as pool:
        agent = make_agent(sandbox_tool(**options | {"pool": pool}))
        _, child, parent = json.loads(agent.invoke({"messages": [plan]})["messages"][-1].text)
    assert plans.saw_only_itself(child, "a")
    if suspend_after:
        assert parent == "('parent', ['parent'])"
    else:
        assert plans.NOTHING in parent and "the pool was full" in parent
