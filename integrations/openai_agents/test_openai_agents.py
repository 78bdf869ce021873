"""Who gets which sandbox, in the SDK's real agent loops. These also pin its private names."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from agents import (
    MaxTurnsExceeded,
    RunConfig,
    RunContextWrapper,
    Runner,
    SQLiteSession,
    function_tool,
    get_current_span,
    set_trace_provider,
)
from agents.tracing import get_trace_provider
from agents.tracing.provider import DefaultTraceProvider
from langgraph.func import entrypoint

import agent_sandbox.integrations.langchain  # noqa: F401
from agent_sandbox import Pool, PoolStats, scope
from agent_sandbox.integrations.openai_agents import sandbox_tool


@pytest.fixture
def tracing():
    """Real spans, which go to no processor."""
    earlier = get_trace_provider()
    provider = DefaultTraceProvider()
    provider.set_disabled(False)
    set_trace_provider(provider)
    yield
    set_trace_provider(earlier)


def test_a_parent_and_its_parallel_sub_agents_each_have_their_own(
    backend, options, make_agent, run, plans, nothing_left
):
    plans.check_family(run(make_agent(sandbox_tool(**options)), plans.family()).final_output)
    nothing_left()


async def test_nested_runs_do_not_join_the_conversation_with_tracing_on(
    tracing, options, make_agent, plans, pool
):
    @function_tool
    async def nested(context: RunContextWrapper, input: str) -> str:
        assert get_current_span().span_id != "no-op"
        return (await Runner.run(agent, input, context=context.context)).final_output

    agent = make_agent(sandbox_tool(**options), nested)
    async with scope("openai-family") as turn:
        plans.check_family((await Runner.run(agent, plans.family("nested"))).final_output)
    assert pool.stats().live == 1
    assert {result.scope[1:] for result in turn.results} == {("lead",), ("lead", "lead")}


async def test_a_nested_run_without_task_spans_is_not_taken_for_its_parent(
    options, make_agent, plans, nothing_left
):
    @function_tool
    async def nested(input: str) -> str:
        config = RunConfig(tracing={"include_task_and_turn_spans": False})
        return (await Runner.run(agent, input, run_config=config)).final_output

    agent = make_agent(sandbox_tool(**options), nested)
    plans.check_family((await Runner.run(agent, plans.family("nested"))).final_output)
    nothing_left()


async def test_without_the_private_link_between_spans_no_call_shares(
    options, make_agent, plans, monkeypatch, nothing_left
):
    monkeypatch.setattr(
        "agents.tracing.spans.NoOpSpan._prev_span_token", property(lambda _: None, lambda *_: None)
    )
    with scope():
        result = await Runner.run(make_agent(sandbox_tool(**options)), plans.visit("a"))
        assert json.loads(result.final_output)[2] == plans.NOTHING
        nothing_left()


def test_a_session_finds_its_state_under_a_key_and_another_does_not(
    backend, options, make_agent, run, plans
):
    def turn(session, code):
        with scope(session.session_id):
            return json.loads(run(agent, plans.of(code), session=session).final_output)

    agent = make_agent(sandbox_tool(**options))
    ann = SQLiteSession("ann")
    turn(ann, plans.mark("ann"))
    assert turn(ann, plans.LOOK) == [plans.marked("ann")]
    assert turn(SQLiteSession("bob"), plans.LOOK) == [plans.NOTHING]


@pytest.mark.slow
async def test_twenty_users_of_one_agent_and_one_context_see_only_their_own(
    options, make_agent, plans, nothing_left
):
    agent = make_agent(sandbox_tool(**options))
    users = [f"u{n}" for n in range(20)]
    shared = {}
    runs = [Runner.run(agent, plans.visit(user), context=shared) for user in users]
    for user, result in zip(users, await asyncio.gather(*runs), strict=True):
        assert plans.saw_only_itself(result.final_output, user)
    nothing_left()


@pytest.mark.slow
def test_twenty_users_on_threads_leave_only_the_warm_guest(
    options, make_agent, plans, running_guests, eventually
):
    before = set(running_guests())
    users = [f"u{n}" for n in range(20)]
    with Pool(warm=1) as pool, ThreadPoolExecutor(20) as threads:
        agent = make_agent(sandbox_tool(**options | {"pool": pool}))
        results = threads.map(lambda user: Runner.run_sync(agent, plans.visit(user)), users)
        for user, result in zip(users, results, strict=True):
            assert plans.saw_only_itself(result.final_output, user)
        eventually(lambda: pool.stats() == PoolStats(warm=1, live=0))
        eventually(lambda: len(set(running_guests()) - before) == 1)


async def test_runs_side_by_side_in_one_turn_do_not_share(options, make_agent, plans, pool):
    agent = make_agent(sandbox_tool(**options))
    async with scope("side-by-side"):
        results = await asyncio.gather(*(Runner.run(agent, plans.visit(name)) for name in "ab"))
    for name, result in zip("ab", results, strict=True):
        assert plans.saw_only_itself(result.final_output, name)
    assert pool.stats().live == 1


async def test_under_another_frameworks_agent_it_is_a_sub_agent(
    options, make_agent, plans, nothing_left
):
    @entrypoint()
    async def parent(names):
        return [(await Runner.run(agent, plans.visit(name))).final_output for name in names]

    agent = make_agent(sandbox_tool(**options))
    async with scope("mixed"):
        first, second = await parent.ainvoke("ab")
    assert plans.saw_only_itself(first, "a") and plans.saw_only_itself(second, "b")
    nothing_left()


def test_after_a_hand_off_each_agent_has_its_own_and_finds_it_again(
    options, make_agent, run, plans, nothing_left
):
    tool = sandbox_tool(**options)
    a = make_agent(tool, name="a")
    b = make_agent(tool, name="b")
    a.handoffs = [b]
    b.handoffs = [a]
    to_a = [["transfer_to_a", {}]]
    to_b = [["transfer_to_b", {}]]
    plan = plans.of(plans.mark("a"), to_b, plans.LOOK, to_a, plans.LOOK)
    _, _, other, _, own = json.loads(run(a, plan).final_output)
    assert plans.NOTHING in other and "interpreter is new" in other
    assert own == plans.marked("a")
    nothing_left()


def test_an_error_closes_the_sandbox(options, make_agent, run, plans, nothing_left):
    with pytest.raises(MaxTurnsExceeded):
        run(make_agent(sandbox_tool(**options)), plans.visit("a"), max_turns=2)
    nothing_left()


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_cancellation_closes_every_sandbox(
    streamed, options, make_agent, plans, pool, eventually, nothing_left
):
    agent = make_agent(sandbox_tool(**options))
    plan = plans.of("1", [["delegate", {"input": plans.of("while True: pass")}]])
    run = (
        Runner.run_streamed(agent, plan)
        if streamed
        else asyncio.create_task(Runner.run(agent, plan))
    )
    await asyncio.to_thread(eventually, lambda: pool.stats().live == 2)
    run.cancel()
    await asyncio.to_thread(eventually, lambda: pool.stats().live == 0, 20)
    nothing_left()
