"""Code queries 200,000 orders through host tools, and a person approves its write. LlamaIndex.

The same job is then done with ordinary tool calls, and tiktoken counts what each model reads.
"""

import asyncio
import json
from pathlib import Path
from tempfile import TemporaryDirectory

from llama_index.core.agent.workflow import AgentInput, FunctionAgent
from llama_index.core.workflow import HumanResponseEvent, InputRequiredEvent
from models import command_line, llamaindex_model
from orders import CODE, QUESTION, Shop, ask_a_person, scripts_without_code

from agent_sandbox import Allow, Ask, Image, Policy, count_tokens
from agent_sandbox.integrations.llamaindex import sandbox_tool


def gate(request):
    return Ask("This changes the database.") if request.tool == "give_discount" else Allow()


async def run(llm, tools):
    """The agent's answer, and the tokens of the messages and tools in all of its requests."""
    agent = FunctionAgent(llm=llm, tools=tools, streaming=False)
    offered = json.dumps([tool.metadata.to_openai_tool() for tool in agent.tools])
    tokens = 0
    handler = agent.run(QUESTION)
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            answer = await asyncio.to_thread(ask_a_person, event.prefix)
            handler.ctx.send_event(HumanResponseEvent(response=answer))
        elif isinstance(event, AgentInput):
            tokens += count_tokens("\n".join([offered, *map(text_of, event.input)]))
    return str(await handler), tokens


def text_of(message):
    calls = [block for block in message.blocks if block.block_type == "tool_call"]
    arguments = [f"{call.tool_name}{json.dumps(call.tool_kwargs)}" for call in calls]
    return "\n".join([message.content or "", *arguments])


async def main(folder):
    options = command_line(__doc__).parse_args()
    shop = Shop(folder / "shop.db")
    tools = [shop.query_db, shop.give_discount]
    tool = sandbox_tool(Policy(memory_mb=256), image=Image.minimal(), tools=tools, gate=gate)
    answer, tokens = await run(llamaindex_model(options, [CODE]), [tool])
    print("Answer:", answer.strip())
    print("Discounts:", shop.query_db("select * from discounts"))
    print(f"With code, the model read {tokens:,} tokens.")

    # These are always scripted, and write to a copy that nobody has to approve of.
    options.model = None
    copy = Shop(folder / "copy.db")
    for way, script in scripts_without_code(copy).items():
        llm = llamaindex_model(options, script)
        _, tokens = await run(llm, [copy.query_db, copy.give_discount])
        print(f"With {way}, it read {tokens:,} tokens.")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        asyncio.run(main(Path(temporary)))
