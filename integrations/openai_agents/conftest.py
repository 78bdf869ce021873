import asyncio

import pytest
from agents import Agent, Runner
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call


@pytest.fixture
def model(plans):
    def reply(call):
        start = max(n for n, item in enumerate(call.input) if item.get("role") == "user")
        results = [item for item in call.input[start:] if "output" in item]
        results.sort(key=lambda item: item["call_id"])
        move = plans.next_move(call.input[start]["content"], [item["output"] for item in results])
        if isinstance(move, str):
            return [assistant_message(move)]
        return [
            {"call_id": f"{start}-{i}", **arguments}
            if name is None
            else function_call(name, arguments, call_id=f"{start}-{i}")
            for i, name, arguments in move
        ]

    return ScriptedModel([ModelStep.respond(reply)] * 200)


@pytest.fixture
def make_agent(model):
    """An agent whose `delegate` tool is that same agent object."""

    def make(*tools, name="lead"):
        agent = Agent(name=name, model=model, tools=list(tools))
        agent.tools.append(agent.as_tool("delegate", "Hand a plan to a sub-agent."))
        return agent

    return make


@pytest.fixture(params=["sync", "streamed"])
def run(request):
    async def streamed(*arguments, **options):
        result = Runner.run_streamed(*arguments, **options)
        async for _ in result.stream_events():
            pass
        return result

    if request.param == "sync":
        return Runner.run_sync
    return lambda *arguments, **options: asyncio.run(streamed(*arguments, **options))
