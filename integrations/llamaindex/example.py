"""A LlamaIndex agent analyses a CSV with pandas in a sandbox.

Without --model, a scripted model drives the same loop, so no key is needed.
"""

import asyncio
import sys
from pathlib import Path

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.base.llms.types import ToolCallBlock
from llama_index.core.llms import ChatMessage
from llama_index.core.llms.mock import MockFunctionCallingLLM

from agent_sandbox import scope
from agent_sandbox.integrations.llamaindex import sandbox_tool

sys.path.append(str(Path(__file__).resolve().parents[1]))
from example_task import QUESTION, SCRIPT, command_line, report


def scripted_reply(messages, **options):
    """Runs the script, then answers with what the sandbox printed last."""
    done = sum(message.role == "tool" for message in messages)
    if done == len(SCRIPT):
        return ChatMessage(messages[-1].content, role="assistant")
    arguments = {"code": SCRIPT[done]}
    call = ToolCallBlock(tool_name="run_code", tool_kwargs=arguments, tool_call_id=f"call-{done}")
    return ChatMessage(role="assistant", blocks=[call])


def model_named(name):
    if name is None:
        return MockFunctionCallingLLM(response_generator=scripted_reply, is_chat_model=True)
    from llama_index.llms.openai import OpenAIResponses

    return OpenAIResponses(model=name)


async def main():
    name, inputs = command_line(__doc__)
    agent = FunctionAgent(llm=model_named(name), tools=[sandbox_tool()], streaming=False)
    async with scope(inputs=inputs) as turn:
        answer = await agent.run(user_msg=QUESTION)
    report(str(answer), turn.results)


if __name__ == "__main__":
    asyncio.run(main())
