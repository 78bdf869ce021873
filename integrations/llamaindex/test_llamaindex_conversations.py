"""A stored Context names a sandbox's state. A new pool and tool stand for another worker."""

import asyncio
import copy
import json

import pytest
from llama_index.core.agent.workflow import CodeActAgent, ToolCallResult
from llama_index.core.llms import ChatMessage
from llama_index.core.llms.mock import MockFunctionCallingLLM
from workflows import Context, Workflow, step
from workflows.events import HumanResponseEvent, InputRequiredEvent, StartEvent, StopEvent

from agent_sandbox import Allow, Result, Store, scope
from agent_sandbox.integrations.llamaindex import code_executor, sandbox_tool

ADD = "x = globals().get('x', 0) + 1; x"
RANDOM = "import os; x += 1; x, os.urandom(8).hex()  # risky"


def restored(workflow, text):
    return Context(workflow) if text is None else Context.from_dict(workflow, json.loads(text))


def from_elsewhere(text):
    """A token takes over a live sandbox, but only in the process that made it."""
    stored = json.loads(text)
    stored["state"]["state_data"]["_data"]["agent_sandbox_ticket"] = '"of another process"'
    return json.dumps(stored)


@pytest.fixture
def say(plans):
    async def say(agent, text, *turns):
        """What the tools returned, and the Context as JSON."""
        handler = agent.run(user_msg=plans.of(*turns), ctx=restored(agent, text))
        return json.loads(str(await handler)), json.dumps(handler.ctx.to_dict())

    return say


async def stopped_at(handler, kind=InputRequiredEvent):
    """Store the Context at the first such event, and end the run."""
    async for event in handler.stream_events():
        if isinstance(event, kind):
            break
    text = json.dumps(handler.ctx.to_dict())
    memory = await handler.ctx.store.get("memory", default=None)  # which to_dict() leaves out
    await handler.cancel_run()
    await asyncio.gather(handler, return_exceptions=True)
    return from_elsewhere(text), memory


async def resumed(workflow, stopped, response="yes"):
    text, memory = stopped
    handler = workflow.run(ctx=restored(workflow, text))
    await handler.ctx.store.set("memory", copy.deepcopy(memory))
    if response is not None:
        handler.ctx.send_event(HumanResponseEvent(response=response))
    return json.loads(str(await handler))


def edit(code):
    return {"type": "edit", "edited_action": {"name": "run_code", "args": {"code": code}}}


async def test_any_worker_goes_on_and_an_older_context_branches(
    backend, worker, store, make_agent, say
):
    one, two = (make_agent(sandbox_tool(**worker())) for _ in range(2))
    _, first = await say(one, None, ADD)
    seen, second = await say(two, first, ADD)
    assert seen == ["2"]
    seen, branch = await say(two, first, "x += 100; x")
    assert seen == ["101"]
    assert (await say(one, second, "x"))[0] == ["2"]
    assert (await say(one, branch, "x"))[0] == ["101"]
    assert len(Store(store).conversations()) == 1


@pytest.mark.slow
async def test_runs_side_by_side_from_one_context_see_only_their_own(worker, make_agent, say):
    agent = make_agent(sandbox_tool(**worker()))
    _, first = await say(agent, None, "x = 1")
    runs = await asyncio.gather(*(say(agent, first, f"x += {n}", "x") for n in (10, 20)))
    assert [seen[1] for seen, _ in runs] == ["11", "21"]


@pytest.mark.slow
async def test_a_context_that_the_agent_made_itself_goes_on_too(worker, make_agent, plans, say):
    agent = make_agent(sandbox_tool(**worker()))
    handler = agent.run(user_msg=plans.of(ADD))
    await handler
    assert (await say(agent, json.dumps(handler.ctx.to_dict()), ADD))[0] == ["2"]


@pytest.mark.slow
async def test_in_a_scope_an_older_context_rewinds_and_a_new_one_goes_on(worker, make_agent, say):
    agent = make_agent(sandbox_tool(**worker()))

    async def turn(text):
        async with scope("ann"):
            return await say(agent, text, ADD)

    _, first = await turn(None)
    await turn(first)
    assert (await turn(first))[0] == ["2"]
    assert (await turn(None))[0] == ["3"]


async def test_without_a_store_each_wrong_state_is_told(options, make_agent, say):
    agent = make_agent(sandbox_tool(**options))
    async with scope() as turns:
        _, first = await say(agent, None, ADD)
        _, second = await say(agent, first, ADD)
        await say(agent, first, ADD, ADD)
        await say(agent, from_elsewhere(second), ADD)
    assert [result.state_lost for result in turns.results] == [False, False, True, False, True]


@pytest.mark.slow
async def test_a_context_from_the_last_release_is_told_and_then_goes_on(worker, make_agent, say):
    one, two = (make_agent(sandbox_tool(**worker())) for _ in range(2))
    stored = json.loads(from_elsewhere((await say(one, None, "x = 10"))[1]))
    del stored["state"]["state_data"]["_data"]["agent_sandbox_progress"]
    (seen,), text = await say(two, json.dumps(stored), ADD)
    assert "fresh sandbox" in seen
    assert (await say(one, text, ADD))[0] == ["2"]


@pytest.mark.slow
async def test_an_approval_that_several_workers_get_runs_once_on_the_state_shown(
    backend, worker, make_agent, gate, plans
):
    def agent():
        return make_agent(sandbox_tool(**worker(), gate=gate))

    stopped = await stopped_at(agent().run(user_msg=plans.of("x = 10", RANDOM, ADD)))
    one = await resumed(agent(), stopped)
    assert one[1].startswith("(11, ") and one[2] == "12"
    assert await resumed(agent(), stopped) == one
    assert (await resumed(agent(), stopped, edit("x += 5")))[2] == "16"


@pytest.mark.slow
async def test_a_no_counts_after_a_restart_though_the_gate_has_changed(
    worker, make_agent, gate, plans
):
    agent = make_agent(sandbox_tool(**worker(), gate=gate))
    stopped = await stopped_at(agent.run(user_msg=plans.of("x = 10", plans.COUNT, "x")))
    lenient = make_agent(sandbox_tool(**worker(), gate=lambda request: Allow()))
    assert (await resumed(lenient, stopped, "no"))[2] == "10"


@pytest.mark.parametrize(("code", "after"), [("x += 5  # risky", "15"), ("x = 'forbidden'", "10")])
async def test_edited_code_goes_through_the_gate(code, after, options, make_agent, gate, plans):
    agent = make_agent(sandbox_tool(**options, gate=gate))
    handler = agent.run(user_msg=plans.of("x = 10", plans.COUNT, "x"))
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            handler.ctx.send_event(HumanResponseEvent(response=edit(code)))
    assert json.loads(str(await handler))[2] == after
    assert code in [request.code for request in gate.seen]


@pytest.mark.slow
async def test_a_context_stored_at_a_tools_result_does_not_repeat_the_call(
    worker, make_agent, plans
):
    handler = make_agent(sandbox_tool(**worker())).run(user_msg=plans.of(ADD, ADD))
    stopped = await stopped_at(handler, ToolCallResult)
    assert await resumed(make_agent(sandbox_tool(**worker())), stopped, None) == ["1", "2"]


@pytest.mark.slow
async def test_a_step_that_is_replayed_on_another_worker_runs_nothing_twice(worker, gate, plans):
    def workflow():
        tool = sandbox_tool(**worker(), gate=gate)

        class Counting(Workflow):
            @step
            async def count(self, event: StartEvent) -> StopEvent:
                codes = [ADD, ADD, plans.COUNT, ADD]
                return StopEvent(json.dumps([(await tool.acall(code=c)).content for c in codes]))

        return Counting(timeout=None)

    assert await resumed(workflow(), await stopped_at(workflow().run())) == ["1", "2", "3", "4"]


@pytest.mark.slow
async def test_a_plain_steps_parallel_and_blocking_calls_are_all_kept(worker):
    def workflow():
        tool = sandbox_tool(**worker())

        class Counting(Workflow):
            @step
            async def count(self, event: StartEvent) -> StopEvent:
                await asyncio.to_thread(tool.call, code=ADD)
                await asyncio.gather(*(tool.acall(code=ADD) for _ in range(3)))
                return StopEvent((await asyncio.to_thread(tool.call, code=ADD)).content)

        return Counting(timeout=None)

    handler = workflow().run()
    assert await handler == "5"
    other = workflow()
    assert await other.run(ctx=restored(other, json.dumps(handler.ctx.to_dict()))) == "10"


@pytest.mark.slow
async def test_a_code_act_agent_goes_on_on_another_worker(worker):
    def respond(messages, **options):
        last = messages[-1].content
        return ChatMessage(f"<execute>{ADD}</execute>" if last == "Go." else last, role="assistant")

    llm = MockFunctionCallingLLM(response_generator=respond, is_chat_model=True)
    text = None
    for count in "12":
        agent = CodeActAgent(code_executor(**worker()), llm=llm)
        handler = agent.run(user_msg="Go.", ctx=restored(agent, text))
        assert str(await handler).split()[-1] == count
        text = json.dumps(handler.ctx.to_dict())


def appending(plans, count):
    return [plans.code(f"ran = [*globals().get('ran', []), {n}]") for n in range(count)]


async def test_the_calls_of_a_message_run_in_its_order(options, make_agent, plans, say):
    delays = [0.01 * n for n in range(7)]

    async def gate(request):
        await asyncio.sleep(delays.pop() if delays else 0)
        return Allow()

    agent = make_agent(sandbox_tool(**options, gate=gate))
    seen, _ = await say(agent, None, appending(plans, 6), "ran")
    assert seen[-1] == "[0, 1, 2, 3, 4, 5]"


@pytest.mark.slow
async def test_later_calls_wait_for_an_approval_through_a_restart(worker, make_agent, gate, plans):
    calls = appending(plans, 7)
    calls[1][1]["code"] += "  # risky"
    one, two = (make_agent(sandbox_tool(**worker(), gate=gate)) for _ in range(2))
    stopped = await stopped_at(one.run(user_msg=plans.of(calls, "ran")))
    assert (await resumed(two, stopped))[-1] == "[0, 1, 2, 3, 4, 5, 6]"


async def test_a_stored_context_holds_little_of_a_large_result(options, make_agent, gate, plans):
    agent = make_agent(sandbox_tool(**options, gate=gate))
    large = "import os; print(os.urandom(3_000_000).hex())"
    async with scope() as turn:
        handler = agent.run(user_msg=plans.of(large, plans.COUNT))
        async for event in handler.stream_events():
            if isinstance(event, ToolCallResult) and event.tool_kwargs["code"] == large:
                live = event.tool_output.raw_output
            if isinstance(event, InputRequiredEvent):
                text = json.dumps(handler.ctx.to_dict())
                handler.ctx.send_event(HumanResponseEvent(response="yes"))
        await handler
    assert max(len(text), len(json.dumps(handler.ctx.to_dict()))) < 200_000
    assert isinstance(live, Result) and len(live.stdout) == 6_000_001
    assert live.model_dump() == turn.results[0].model_dump()
    (call,) = await restored(agent, text).store.get("current_tool_calls")
    assert call.tool_output.raw_output["dropped_bytes"] > 5_900_000


async def test_a_pause_that_the_last_release_stored_can_be_resumed(options, gate, plans):
    tool = sandbox_tool(**options, gate=gate)

    class Counting(Workflow):
        @step
        async def count(self, event: StartEvent) -> StopEvent:
            return StopEvent([(await tool.acall(code=plans.COUNT)).content for _ in range(2)])

    workflow = Counting(timeout=None)
    handler = workflow.run()
    events = handler.stream_events()
    await anext(event async for event in events if isinstance(event, InputRequiredEvent))
    handler.ctx.send_event(HumanResponseEvent(response="yes"))
    await anext(event async for event in events if isinstance(event, InputRequiredEvent))
    text = json.dumps(handler.ctx.to_dict())
    await handler.cancel_run()
    await asyncio.gather(handler, return_exceptions=True)

    older = text.replace("_llamaindex.approvals._NeverSent", "_llamaindex_approvals._NeverSent")
    assert older != text
    handler = workflow.run(ctx=restored(workflow, older))
    handler.ctx.send_event(HumanResponseEvent(response="yes"))
    assert await handler == ["1", "2"]
