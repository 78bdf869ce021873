"""Who gets which sandbox, in LlamaIndex's real agent loops."""

import asyncio
import json

import pytest
from llama_index.core.agent.workflow import AgentWorkflow, CodeActAgent, ReActAgent
from llama_index.core.llms import ChatMessage
from llama_index.core.llms.mock import MockFunctionCallingLLM
from pydantic import BaseModel
from workflows import Context, Workflow, step
from workflows.events import StartEvent, StopEvent

from agent_sandbox import scope
from agent_sandbox.integrations.llamaindex import code_executor, sandbox_tool


async def outputs(agent, plan, **arguments):
    return json.loads(str(await agent.run(user_msg=plan, **arguments)))


def saying(*replies):
    """A model that says each in turn, and then repeats the last message that it got."""
    queue = list(replies)

    def reply(messages, **options):
        text = queue.pop(0) if queue else f"Thought: done\nAnswer: {messages[-1].content}"
        return ChatMessage(text, role="assistant")

    return MockFunctionCallingLLM(response_generator=reply, is_chat_model=True)


async def test_a_parent_and_its_parallel_sub_agents_each_have_their_own(
    backend, options, make_agent, plans, nothing_left
):
    plans.check_family(str(await make_agent(sandbox_tool(**options)).run(user_msg=plans.family())))
    nothing_left()


async def test_sub_agents_that_a_blocking_tool_runs_do_not_join_the_conversation(
    options, make_agent, plans, pool
):
    def blocking(input: str) -> str:
        """Run a sub-agent on a loop of its own."""

        async def run():
            return str(await agent.run(user_msg=input))

        return asyncio.run(run())

    agent = make_agent(sandbox_tool(**options), blocking, name="lead")
    async with scope("llamaindex-family") as turn:
        plans.check_family(str(await agent.run(user_msg=plans.family("blocking"))))
    assert pool.stats().live == 1
    assert {result.scope[1:] for result in turn.results} == {("lead",), ("lead", "lead")}


async def test_a_context_finds_its_state_again_and_another_does_not(
    backend, options, make_agent, plans
):
    agent = make_agent(sandbox_tool(**options))
    ann = Context(agent)
    await outputs(agent, plans.of(plans.mark("ann")), ctx=ann)
    assert await outputs(agent, plans.of(plans.LOOK), ctx=ann) == [plans.marked("ann")]
    assert await outputs(agent, plans.of(plans.LOOK), ctx=Context(agent)) == [plans.NOTHING]


async def test_of_two_runs_restored_from_one_context_only_one_gets_its_sandbox(
    options, make_agent, plans
):
    agent = make_agent(sandbox_tool(**options))
    ctx = Context(agent)
    await outputs(agent, plans.of(plans.mark("ann")), ctx=ctx)
    saved = json.dumps(ctx.to_dict())
    look = plans.of(plans.LOOK)
    (first,) = await outputs(agent, look, ctx=Context.from_dict(agent, json.loads(saved)))
    (second,) = await outputs(agent, look, ctx=Context.from_dict(agent, json.loads(saved)))
    assert first == plans.marked("ann")
    assert plans.NOTHING in second and "fresh sandbox" in second


async def test_a_scopes_key_wins_over_the_context(options, make_agent, plans):
    agent = make_agent(sandbox_tool(**options))
    async with scope("ann"):
        ctx = Context(agent)
        await outputs(agent, plans.of(plans.mark("ann")), ctx=ctx)
    async with scope("bob"):
        (seen,) = await outputs(agent, plans.of(plans.LOOK), ctx=ctx)
        assert plans.NOTHING in seen and "fresh sandbox" in seen
    async with scope("ann"):
        assert await outputs(agent, plans.of(plans.LOOK)) == [plans.marked("ann")]


@pytest.mark.slow
async def test_twenty_users_of_one_agent_see_only_their_own(
    options, make_agent, plans, nothing_left
):
    agent = make_agent(sandbox_tool(**options))
    users = [f"user{n}" for n in range(20)]
    answers = await asyncio.gather(*(agent.run(user_msg=plans.visit(user)) for user in users))
    for user, answer in zip(users, answers, strict=True):
        assert plans.saw_only_itself(str(answer), user)
    nothing_left()


async def test_after_a_hand_off_each_agent_has_its_own_and_finds_it_again(
    options, make_agent, plans, nothing_left
):
    def to(name):
        return [["handoff", {"to_agent": name, "reason": "-"}]]

    tool = sandbox_tool(**options)
    team = [make_agent(tool, name=name, description=name) for name in "ab"]
    plan = plans.of(plans.mark("a"), to("b"), plans.LOOK, to("a"), plans.LOOK)
    _, _, other, _, own = await outputs(AgentWorkflow(team, root_agent="a"), plan)
    assert plans.NOTHING in other and "interpreter is new" in other
    assert own == plans.marked("a")
    nothing_left()


async def test_a_react_agent_keeps_its_state(options, nothing_left):
    steps = [
        f"Thought: go\nAction: run_code\nAction Input: {json.dumps({'code': code})}"
        for code in ("x = 6", "x * 7")
    ]
    agent = ReActAgent(llm=saying(*steps), tools=[sandbox_tool(**options)])
    assert "42" in str(await agent.run(user_msg="Go."))
    nothing_left()


async def test_a_code_act_agent_keeps_its_state(options, nothing_left):
    llm = saying("<execute>x = 6</execute>", "<execute>x * 7</execute>")
    agent = CodeActAgent(code_executor(**options), llm=llm)
    assert "42" in str(await agent.run(user_msg="Go."))
    nothing_left()


class Typed(BaseModel):
    count: int = 0


async def test_each_run_of_a_plain_workflow_has_its_own(options, plans, nothing_left):
    tool = sandbox_tool(**options)

    class Counting(Workflow):
        @step
        async def count(self, ctx: Context[Typed], event: StartEvent) -> StopEvent:
            await tool.acall(code=plans.COUNT)
            return StopEvent((await asyncio.to_thread(tool.call, code=plans.COUNT)).content)

    workflow = Counting(timeout=None)
    assert await asyncio.gather(workflow.run(), workflow.run()) == ["2", "2"]
    nothing_left()


async def test_an_error_closes_the_sandbox(options, make_agent, plans, nothing_left):
    with pytest.raises(Exception, match="Max iterations"):
        await make_agent(sandbox_tool(**options)).run(user_msg=plans.visit("a"), max_iterations=2)
    nothing_left()


async def test_a_cancellation_closes_every_sandbox(
    options, make_agent, plans, pool, eventually, nothing_left
):
    plan = plans.of("1", [["delegate", {"input": plans.of("while True: pass")}]])
    handler = make_agent(sandbox_tool(**options)).run(user_msg=plan)
    await asyncio.to_thread(eventually, lambda: pool.stats().live == 2)
    await handler.cancel_run()
    await asyncio.gather(handler, return_exceptions=True)
    await asyncio.to_thread(eventually, lambda: pool.stats().live == 0, 20)
    nothing_left()
