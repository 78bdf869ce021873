"""What the tool takes and returns, and `Ask` as the SDK's `needs_approval`."""

import json

import pytest
from agents import (
    Agent,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    Runner,
    RunState,
    function_tool,
)
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from openai import AsyncOpenAI

from agent_sandbox import Image
from agent_sandbox.integrations.openai_agents import sandbox_tool


def approved(result):
    state = result.to_state()
    for item in result.interruptions:
        state.approve(item)
    return state


def test_state_survives_a_sub_agents_pause_and_its_code_runs_once(
    backend, options, model, make_agent, run, gate, plans, nothing_left
):
    tool = sandbox_tool(**options, gate=gate)
    # The SDK cannot resume an agent that is its own tool, so the sub-agent is another object.
    agent = Agent("parent", model=model, tools=make_agent(tool).tools)
    child = plans.of("x = 10", plans.COUNT, "x")
    paused = run(agent, plans.of("x = 1", [["delegate", {"input": child}]], "x"))
    assert [json.loads(item.arguments) for item in paused.interruptions] == [{"code": plans.COUNT}]
    _, child, parent = json.loads(run(agent, approved(paused)).final_output)
    assert (json.loads(child)[1:], parent) == (["11", "11"], "1")
    nothing_left()


async def test_users_with_the_same_calls_resume_their_own_through_json(
    options, make_agent, gate, plans, nothing_left
):
    agent = make_agent(sandbox_tool(**options, gate=gate))
    runs = [await Runner.run(agent, plans.of(f"x = {n}", plans.COUNT, plans.COUNT)) for n in (1, 5)]
    for _ in range(2):
        states = [await RunState.from_string(agent, approved(run).to_string()) for run in runs]
        runs = [await Runner.run(agent, state) for state in reversed(states)]
    assert [json.loads(run.final_output)[1:] for run in runs] == [["2", "3"], ["6", "7"]]
    nothing_left()


async def test_state_survives_another_tools_pause(options, make_agent, plans, nothing_left):
    @function_tool(needs_approval=True)
    def publish() -> str:
        return ""

    agent = make_agent(sandbox_tool(**options), publish)
    paused = await Runner.run(agent, plans.of("x = 1", [["publish", {}]], "x"))
    assert json.loads((await Runner.run(agent, approved(paused))).final_output)[-1] == "1"
    nothing_left()


async def test_rejected_code_never_runs_and_the_sandbox_ends_with_the_resumed_run(
    options, make_agent, gate, plans, nothing_left
):
    agent = make_agent(sandbox_tool(**options, gate=gate))
    paused = await Runner.run(agent, plans.of("x = 10", plans.COUNT))
    state = paused.to_state()
    state.reject(paused.interruptions[0])
    assert "11" not in (await Runner.run(agent, state)).final_output
    nothing_left()


async def test_the_gate_is_asked_once_and_its_denial_is_read(options, make_agent, gate, plans):
    result = await Runner.run(make_agent(sandbox_tool(**options, gate=gate)), plans.of("forbidden"))
    assert "not that" in result.final_output
    assert [(request.code, request.scope) for request in gate.seen] == [("forbidden", ("lead",))]


def test_the_model_is_offered_code_and_the_images_languages():
    schema = sandbox_tool(image=Image(programs=["node"])).params_json_schema
    assert schema["required"] == ["code", "language"] and not schema["additionalProperties"]
    assert schema["properties"]["language"]["anyOf"][0]["enum"] == ["python", "bash", "javascript"]


@pytest.mark.parametrize("text", ['{"command": "ls"}', '{"code": 1}', "[]", "7", "null", "", "{"])
async def test_arguments_of_another_shape_are_an_error_and_the_run_goes_on(text, options):
    echo = ModelStep.respond(lambda call: [assistant_message(call.input[-1]["output"])])
    model = ScriptedModel([[function_call("run_code", text, call_id="1")], echo])
    result = await Runner.run(Agent("a", model=model, tools=[sandbox_tool(**options)]), "Go.")
    assert '{"code": "<source code>"}' in result.final_output


@pytest.mark.parametrize("kind", [OpenAIResponsesModel, OpenAIChatCompletionsModel])
async def test_the_openai_client_sends_a_plot_where_its_api_takes_one(kind, options, openai_server):
    model = kind("gpt-4o", AsyncOpenAI(base_url=openai_server.url, api_key="none"))
    await Runner.run(Agent("a", model=model, tools=[sandbox_tool(**options)]), "Plot it.")
    if kind is OpenAIResponsesModel:
        openai_server.check_plot_was_sent()
    else:
        openai_server.check_only_text_was_sent()
