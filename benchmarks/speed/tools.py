"""What a call through each framework's tool costs, beside a tool that does nothing."""

import asyncio
import json
import time

from agents import function_tool
from agents.tool_context import ToolContext
from langchain_core.tools import tool
from llama_index.core.tools import FunctionTool
from measure import Figure, Row, expect

from agent_sandbox import Image, Pool, scope
from agent_sandbox.integrations import langchain, llamaindex, openai_agents

ARGUMENTS = {"code": "1 + 1"}


async def nothing(code: str) -> str:
    """Do nothing."""
    return "2"


def call_langchain(made):
    return made.ainvoke({"type": "tool_call", "id": "1", "name": made.name, "args": ARGUMENTS})


def call_llamaindex(made):
    return made.acall(**ARGUMENTS)


def call_openai_agents(made):
    text = json.dumps(ARGUMENTS)
    context = ToolContext(None, tool_name=made.name, tool_call_id="1", tool_arguments=text)
    return made.on_invoke_tool(context, text)


FRAMEWORKS = {
    "LangChain": (langchain, tool, call_langchain),
    "LlamaIndex": (llamaindex, FunctionTool.from_defaults, call_llamaindex),
    "OpenAI Agents": (openai_agents, function_tool, call_openai_agents),
}


async def _interleaved(*actions, rounds=50, batch=20):
    taken = [[] for _ in actions]
    for _ in range(rounds + 1):
        for action, seconds in zip(actions, taken, strict=True):
            for _ in range(batch):
                start = time.perf_counter()
                await action()
                seconds.append(time.perf_counter() - start)
    return [Figure.of(seconds[batch:]) for seconds in taken]


async def _compare(name, sandbox, options):
    module, make_no_op, call = FRAMEWORKS[name]
    made = module.sandbox_tool(**options)
    no_op = make_no_op(nothing)
    async with scope() as entered:
        ours, idle, bare = await _interleaved(
            lambda: call(made), lambda: call(no_op), lambda: sandbox.arun_code(**ARGUMENTS)
        )
    expect(entered.results[-1].value, "2")
    allowed = Figure(idle.median + 2 * bare.median)
    return Row(
        f"a call through the {name} tool", ours, "its no-op tool and two `run_code`", allowed, 1
    )


def rows():
    options = {"image": Image.minimal(), "backend": "gvisor"}
    with Pool(warm=0) as pool, pool.acquire(**options) as sandbox:
        for name in FRAMEWORKS:
            yield asyncio.run(_compare(name, sandbox, options | {"pool": pool}))
