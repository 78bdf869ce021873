"""A chat service on stored Contexts, for ../test_conversation.py. All its state is in files."""

import asyncio
import json
from pathlib import Path

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.base.llms.types import ToolCallBlock
from llama_index.core.llms import ChatMessage
from llama_index.core.llms.mock import MockFunctionCallingLLM
from llama_index.core.memory import ChatMemoryBuffer
from workflows import Context
from workflows.events import HumanResponseEvent, InputRequiredEvent

from agent_sandbox.integrations.llamaindex import sandbox_tool

TURNS = Path("contexts.json")
PAUSED = Path("paused.json")


def respond(messages, **options):
    """Run the user's message as code, and answer with its output."""
    # A model that had not read these would be told of the scope's inputs in its first reply.
    assert all(tool.metadata.description for tool in options["tools"])
    last = messages[-1]
    if last.role == "tool":
        return ChatMessage(last.content, role="assistant")
    call = ToolCallBlock(tool_call_id="0", tool_name="run_code", tool_kwargs={"code": last.content})
    return ChatMessage(role="assistant", blocks=[call])


class Service:
    def __init__(self, **options):
        llm = MockFunctionCallingLLM(response_generator=respond, is_chat_model=True)
        self.agent = FunctionAgent(llm=llm, tools=[sandbox_tool(**options)])
        self.turns = json.loads(TURNS.read_text()) if TURNS.exists() else []

    async def say(self, message):
        ctx = Context.from_dict(self.agent, self.turns[-1]) if self.turns else Context(self.agent)
        handler = self.agent.run(message, ctx=ctx)
        async for event in handler.stream_events():
            if isinstance(event, InputRequiredEvent):
                PAUSED.write_text(json.dumps(handler.ctx.to_dict()))
                await handler.cancel_run()
                await asyncio.gather(handler, return_exceptions=True)
                return "paused"
        return await self._finish(handler)

    async def approve(self):
        ctx = Context.from_dict(self.agent, json.loads(PAUSED.read_text()))
        handler = self.agent.run(ctx=ctx)
        await handler.ctx.store.set("memory", ChatMemoryBuffer.from_defaults())
        handler.ctx.send_event(HumanResponseEvent(response="yes"))
        return await self._finish(handler)

    async def edit(self, turn, message):
        del self.turns[turn:]
        return await self.say(message)

    async def _finish(self, handler):
        answer = str(await handler)
        self.turns.append(handler.ctx.to_dict())
        TURNS.write_text(json.dumps(self.turns))
        return answer
