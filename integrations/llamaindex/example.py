"""A LlamaIndex agent analyses a CSV with pandas in a sandbox.

Without --model, a scripted model drives the same loop, so no key is needed.
"""

import asyncio
import sys
from pathlib import Path

from llama_index.core.agent.workflow import FunctionAgent

from agent_sandbox import scope
from agent_sandbox.integrations.llamaindex import sandbox_tool

sys.path.append(str(Path(__file__).resolve().parents[2]))
from cookbook.models import llamaindex_model
from integrations.example_task import QUESTION, SCRIPT, command_line, report


async def main():
    options, inputs = command_line(__doc__)
    llm = llamaindex_model(options, SCRIPT)
    agent = FunctionAgent(llm=llm, tools=[sandbox_tool()], streaming=False)
    async with scope(inputs=inputs) as turn:
        answer = await agent.run(user_msg=QUESTION)
    report(str(answer), turn.results)


if __name__ == "__main__":
    asyncio.run(main())
