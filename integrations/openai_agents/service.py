"""A chat service on a SQLiteSession, for ../test_conversation.py. All its state is in files."""

import json
from pathlib import Path

from agents import Agent, Runner, RunState, SQLiteSession
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from agent_sandbox.integrations.openai_agents import sandbox_tool

PAUSED = Path("paused.json")


def respond(call):
    """Run the user's message as code, and answer with its output."""
    last = call.input[-1]
    if "output" in last:
        return [assistant_message(last["output"])]
    arguments = json.dumps({"code": last["content"]})
    return [function_call("run_code", arguments, call_id=f"call-{len(call.input)}")]


class Service:
    def __init__(self, **options):
        model = ScriptedModel([ModelStep.respond(respond)] * 20)
        self.agent = Agent("analyst", model=model, tools=[sandbox_tool(**options)])
        self.session = SQLiteSession("ann", "sessions.db")

    async def say(self, message):
        result = await Runner.run(self.agent, message, session=self.session)
        if result.interruptions:
            PAUSED.write_text(result.to_state().to_string())
            return "paused"
        return result.final_output

    async def approve(self):
        state = await RunState.from_string(self.agent, PAUSED.read_text())
        state.approve(state.get_interruptions()[0])
        return await self.say(state)

    async def edit(self, turn, message):
        while sum(item.get("role") == "user" for item in await self.session.get_items()) > turn:
            await self.session.pop_item()
        return await self.say(message)
