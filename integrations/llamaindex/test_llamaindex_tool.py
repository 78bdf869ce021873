"""What the tool takes and returns, and `Ask` as LlamaIndex's InputRequiredEvent."""

import asyncio
import json

import pytest
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.llms.openai import OpenAI, OpenAIResponses
from workflows import Context, Workflow, step
from workflows.events import HumanResponseEvent, InputRequiredEvent, StartEvent, StopEvent

from agent_sandbox import Image, Result
from agent_sandbox.integrations.llamaindex import sandbox_tool


async def answering(handler, answer=lambda question: "yes"):
    """The questions that a run asks, and its result."""
    questions = []
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            questions.append(event)
            handler.ctx.send_event(HumanResponseEvent(response=answer(event)))
    return questions, await handler


async def test_state_survives_a_pause_and_approved_code_runs_once(
    backend, options, make_agent, gate, plans, nothing_left
):
    agent = make_agent(sandbox_tool(**options, gate=gate))
    (question,), answer = await answering(agent.run(user_msg=plans.of("x = 10", plans.COUNT, "x")))
    assert (question.code, question.reason) == (plans.COUNT, "it is risky")
    assert json.loads(str(answer))[1:] == ["11", "11"]
    nothing_left()


async def test_a_pause_can_be_saved_and_resumed(options, make_agent, gate, plans):
    agent = make_agent(sandbox_tool(**options, gate=gate))
    handler = agent.run(user_msg=plans.of("x = 10", plans.COUNT, "x"))
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            break
    saved = json.dumps(handler.ctx.to_dict())
    memory = await handler.ctx.store.get("memory")  # which to_dict() leaves out
    await handler.cancel_run()
    await asyncio.gather(handler, return_exceptions=True)

    handler = agent.run(ctx=Context.from_dict(agent, json.loads(saved)))
    await handler.ctx.store.set("memory", memory)
    handler.ctx.send_event(HumanResponseEvent(response="yes"))
    assert json.loads(str(await handler))[1:] == ["11", "11"]


async def test_each_answer_goes_to_the_one_call_that_was_shown(options, make_agent, gate, plans):
    codes = [f"ran.add({n})  # risky" for n in range(6)]
    plan = plans.of("ran = set()", list(map(plans.code, codes)), "ran")
    handler = make_agent(sandbox_tool(**options, gate=gate)).run(user_msg=plan)
    questions, answer = await answering(handler, lambda asked: "no" if "2" in asked.code else "yes")
    assert sorted(question.code for question in questions) == codes
    assert json.loads(str(answer))[-1] == "{0, 1, 3, 4, 5}"


async def test_a_step_that_is_replayed_runs_nothing_twice(options, gate, plans):
    tool = sandbox_tool(**options, gate=gate)

    class Counting(Workflow):
        @step
        async def count(self, event: StartEvent) -> StopEvent:
            codes = ["x = globals().get('x', 0) + 10; x", plans.COUNT, plans.COUNT]
            return StopEvent([(await tool.acall(code=code)).content for code in codes])

    questions, result = await answering(Counting(timeout=None).run())
    assert (len(questions), result) == (2, ["10", "11", "12"])


async def test_with_nobody_to_ask_it_is_a_denial(options, gate, plans):
    tool = sandbox_tool(**options, gate=gate)
    for output in (await tool.acall(code=plans.COUNT), tool.call(code=plans.COUNT)):
        assert output.is_error and "nobody to ask" in output.content


def test_the_output_holds_the_rendering_and_the_result(options):
    output = sandbox_tool(**options)(code="echo hi", language="bash")
    assert output.content.strip() == "hi"
    assert isinstance(output.raw_output, Result) and output.raw_output.stdout == "hi\n"


def test_the_model_is_offered_code_and_the_images_languages():
    offered = sandbox_tool(image=Image(programs=["Rscript"])).metadata.to_openai_tool()
    properties = offered["function"]["parameters"]["properties"]
    assert properties.keys() == {"code", "language"}
    assert properties["language"]["enum"] == ["python", "bash", "r"]


async def test_arguments_of_another_shape_are_an_error_and_the_run_goes_on(
    misshapen, options, make_agent, plans
):
    agent = make_agent(sandbox_tool(**options))
    answer = await agent.run(user_msg=plans.of([["run_code", misshapen]]))
    assert '{"code": "<source code>"}' in json.loads(str(answer))[0]


@pytest.mark.parametrize("client", [OpenAIResponses, OpenAI])
async def test_the_openai_client_sends_a_plot_where_its_api_takes_one(
    client, options, openai_server
):
    llm = client(model="gpt-4o", api_base=openai_server.url, api_key="none")
    await FunctionAgent(llm=llm, tools=[sandbox_tool(**options)], streaming=False).run("Plot it.")
    if client is OpenAIResponses:
        openai_server.check_plot_was_sent()
    else:
        openai_server.check_only_text_was_sent()
