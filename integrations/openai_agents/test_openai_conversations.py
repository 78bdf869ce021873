"""Sessions and RunStates name a sandbox's state. A new pool and tool stand for another worker."""

import asyncio
import io
import json
from pathlib import Path

import pytest
from agents import (
    RunConfig,
    RunHooks,
    Runner,
    RunState,
    SessionSettings,
    ShellTool,
    SQLiteSession,
)

from agent_sandbox import Allow, Store, scope
from agent_sandbox.integrations.openai_agents import SandboxClient, sandbox_tool, shell_executor

ADD = "x = globals().get('x', 0) + 1; x"
RANDOM = "import os; x += 1; x, os.urandom(8).hex()  # risky"


@pytest.fixture
def say(plans):
    async def say(agent, session, *turns, **arguments):
        result = await Runner.run(agent, plans.of(*turns), session=session, **arguments)
        return json.loads(result.final_output)

    return say


def shell(*commands):
    call = {"type": "shell_call", "id": "item", "status": "completed"}
    return [[None, call | {"action": {"commands": commands}}]]


async def go_back(session, turns):
    """Leave only the session's first turns."""
    while sum(item.get("role") == "user" for item in await session.get_items()) > turns:
        await session.pop_item()


async def approved(agent, text):
    state = await RunState.from_string(agent, text)
    for item in state.get_interruptions():
        state.approve(item)
    return state


def test_a_session_needs_no_scope(options, make_agent, run, plans):
    def turn(session):
        return json.loads(run(agent, plans.of(ADD), session=session).final_output)

    agent = make_agent(sandbox_tool(**options))
    ann = SQLiteSession("ann")
    assert [turn(ann), turn(SQLiteSession("bob")), turn(ann)] == [["1"], ["1"], ["2"]]


async def test_the_session_is_found_from_a_generator_and_without_task_spans(
    options, make_agent, say
):
    async def stream(**arguments):
        yield await say(agent, session, ADD, **arguments)

    agent = make_agent(sandbox_tool(**options))
    session = SQLiteSession("ann")
    config = RunConfig(tracing={"include_task_and_turn_spans": False})
    assert [part async for part in stream()] == [["1"]]
    assert [part async for part in stream(run_config=config)] == [["2"]]


async def test_two_workers_take_turns_and_an_edit_rewinds(backend, worker, store, make_agent, say):
    one, two = (make_agent(sandbox_tool(**worker())) for _ in range(2))
    session = SQLiteSession("ann")
    assert [await say(agent, session, ADD) for agent in (one, two, one)] == [["1"], ["2"], ["3"]]
    await go_back(session, 1)
    assert await say(one, session, "x") == ["1"]
    await go_back(session, 0)
    assert await say(two, session, "'x' in globals()") == ["False"]
    assert [kept.key for kept in Store(store).conversations()] == ["ann"]


async def test_without_a_store_each_wrong_state_is_told(worker, make_agent, say):
    one, two = (make_agent(sandbox_tool(**worker(store=None))) for _ in range(2))
    session = SQLiteSession("ann")
    async with scope("ann") as turns:
        for agent in (one, one, two, two, one):
            await say(agent, session, ADD)
        await go_back(session, 1)
        await say(one, session, ADD)
    lost = [result.state_lost for result in turns.results]
    assert lost == [False, False, True, False, True, True]


@pytest.mark.parametrize("has_store", [True, False])
@pytest.mark.slow
async def test_two_sessions_with_one_id_share_nothing(has_store, worker, make_agent, say):
    agent = make_agent(sandbox_tool(**(worker() if has_store else worker(store=None))))
    ann = SQLiteSession("chat")
    await say(agent, ann, "secret = 'of ann'")
    (seen,) = await say(agent, SQLiteSession("chat"), "mine = 'of bob'; globals().get('secret')")
    assert "of ann" not in seen
    assert "of bob" not in (await say(agent, ann, "globals().get('mine')"))[0]


async def test_a_later_turn_is_not_misled_by_another_agents_calls(options, make_agent, say):
    tool = sandbox_tool(**options)
    a, b, c = (make_agent(tool, name=name) for name in "abc")
    a.handoffs = [b]
    session = SQLiteSession("ann")
    await say(a, session, "x = 'a'", [["transfer_to_b", {}]], "x = 'b'")
    assert [await say(agent, session, "x") for agent in (a, b)] == [["'a'"], ["'b'"]]
    assert "fresh sandbox" in (await say(c, session, "x"))[0]


async def test_a_list_of_items_without_a_name_is_told_of_the_loss(options, make_agent, plans):
    agent = make_agent(sandbox_tool(**options))
    items = (await Runner.run(agent, plans.of(ADD))).to_input_list()
    async with scope() as turn:
        await Runner.run(agent, [*items, {"role": "user", "content": plans.of(ADD, ADD)}])
    assert [result.state_lost for result in turn.results] == [True, False]


@pytest.mark.parametrize("has_store", [True, False])
@pytest.mark.slow
async def test_calls_that_did_not_run_do_not_count(has_store, worker, make_agent, gate, plans, say):
    agent = make_agent(sandbox_tool(**(worker() if has_store else worker(store=None)), gate=gate))
    session = SQLiteSession("ann")
    await say(agent, session, "x = 1; print('Denied: no funds')", "forbidden", [["run_code", {}]])
    paused = await Runner.run(agent, plans.of(plans.COUNT), session=session)
    state = paused.to_state()
    # Only a store knows that a call with the application's own words for a no did not run.
    state.reject(paused.interruptions[0], rejection_message="Not today." if has_store else None)
    await Runner.run(agent, state, session=session)
    assert await say(agent, session, "x") == ["1"]


@pytest.mark.slow
async def test_a_summary_or_a_window_keeps_the_latest_state(worker, make_agent, say):
    agent = make_agent(sandbox_tool(**worker()))
    session = SQLiteSession("ann")
    await say(agent, session, ADD)
    window = RunConfig(session_settings=SessionSettings(limit=1))
    assert await say(agent, session, "x += 1; x", run_config=window) == ["2"]
    await session.clear_session()
    await session.add_items([{"role": "assistant", "content": "So far: x was set."}])
    assert await say(agent, session, "x") == ["2"]


@pytest.mark.slow
async def test_an_approval_that_two_workers_get_runs_once_on_the_state_shown(
    backend, worker, make_agent, gate, plans
):
    first, *others = (make_agent(sandbox_tool(**worker(), gate=gate)) for _ in range(3))
    paused = (await Runner.run(first, plans.of("x = 10", RANDOM, ADD))).to_state().to_string()
    one, two = [
        json.loads((await Runner.run(agent, await approved(agent, paused))).final_output)
        for agent in others
    ]
    assert one == two and one[1].startswith("(11, ") and one[2] == "12"


@pytest.mark.slow
async def test_a_sub_agents_approval_is_answered_on_another_worker(
    worker, store, model, make_agent, gate, plans
):
    def family():
        child = make_agent(sandbox_tool(**worker(), gate=gate))
        return child.clone(name="parent", tools=list(child.tools))

    session = SQLiteSession("ann")
    plan = plans.of("x = 1", [["delegate", {"input": plans.of("x = 10", plans.COUNT)}]], "x")
    paused = (await Runner.run(family(), plan, session=session)).to_state().to_string()
    agent = family()
    result = await Runner.run(agent, await approved(agent, paused), session=session)
    _, child, parent = json.loads(result.final_output)
    assert (json.loads(child)[1], parent) == ("11", "1")
    assert [kept.key for kept in Store(store).conversations()] == ["ann"]


@pytest.mark.parametrize("is_from_last_release", [False, True])
async def test_an_approval_whose_state_is_gone_is_told(
    is_from_last_release, worker, make_agent, gate, plans
):
    one, two = (make_agent(sandbox_tool(**worker(store=None), gate=gate)) for _ in range(2))
    stored = (await Runner.run(one, plans.of("x = 10", plans.COUNT))).to_state().to_json()
    approvals = stored["context"]["approvals"]
    approvals["agent_sandbox_tickets"]["rejected"] = ["of another process"]
    if is_from_last_release:
        del approvals["agent_sandbox_progress"]
    async with scope() as turn:
        await Runner.run(two, await approved(two, json.dumps(stored)))
    assert [result.state_lost for result in turn.results] == [True]


@pytest.mark.slow
async def test_the_shell_and_the_tool_share_one_history(worker, make_agent, say):
    def agent():
        options = worker()
        return make_agent(sandbox_tool(**options), ShellTool(shell_executor(**options)))

    session = SQLiteSession("ann")
    read = "open('log').read()"
    await say(agent(), session, "x = 1", shell("printf a >>log", "printf b >>log"))
    await say(agent(), session, shell("printf c >>log"))
    other = agent()
    assert await say(other, session, read) == ["'abc'"]
    await go_back(session, 1)
    assert await say(other, session, read) == ["'ab'"]


@pytest.mark.slow
async def test_a_shell_approval_is_answered_on_another_worker(worker, make_agent, plans):
    async def is_risky(context, action, call_id):
        return "risky" in action.commands[0]

    one, two = (
        make_agent(ShellTool(shell_executor(**worker()), needs_approval=is_risky)) for _ in range(2)
    )
    risky = shell("printf b >>log  # risky", "printf b >>log  # risky", "cat log")
    paused = (await Runner.run(one, plans.of(shell("printf a >log"), risky))).to_state().to_string()
    result = await Runner.run(two, await approved(two, paused))
    assert json.loads(result.final_output)[1][2]["stdout"] == "abb"


@pytest.mark.slow
async def test_a_client_resumes_the_whole_sandbox_on_another_worker(worker):
    client = SandboxClient(**worker())
    async with await client.create() as first:
        await first.write(Path("note"), io.BytesIO(b"a"))
        await first.exec("printf b >/tmp/outside")
    stored = json.dumps(client.serialize_session_state(first.state))
    for _ in range(2):
        client = SandboxClient(**worker())
        state = client.deserialize_session_state(json.loads(stored))
        async with await client.resume(state) as resumed:
            done = await resumed.exec("cat note /tmp/outside; printf later >>note")
        assert (done.stdout, done.stderr) == (b"ab", b"")


async def test_a_client_with_nothing_to_resume_from_says_so(options):
    client = SandboxClient(**options)
    async with await client.create() as first:
        await first.write(Path("note"), io.BytesIO(b"a"))
    async with await client.resume(first.state) as resumed:
        assert b"fresh sandbox" in (await resumed.exec("true")).stderr
        assert (await resumed.exec("true")).stderr == b""


@pytest.mark.parametrize("delayed_by", ["gate", "hook"])
async def test_the_calls_of_a_message_run_in_its_order(delayed_by, options, make_agent, plans, say):
    delays = [0.01 * n for n in range(7)]

    async def gate(request):
        await asyncio.sleep(delays.pop() if delays else 0)
        return Allow()

    class Hooks(RunHooks):
        async def on_tool_start(self, *_):
            await gate(None)

    agent = make_agent(sandbox_tool(**options, gate=gate if delayed_by == "gate" else None))
    calls = [plans.code(f"ran = [*globals().get('ran', []), {n}]") for n in range(6)]
    hooks = Hooks() if delayed_by == "hook" else None
    assert (await say(agent, None, calls, "ran", hooks=hooks))[-1] == "[0, 1, 2, 3, 4, 5]"
