"""Code queries 200,000 orders through a host tool, and a person approves its one write. LlamaIndex.

It counts the tokens that the model reads, over all of its requests. For comparison, scripted
agents then do the job with the same two functions as ordinary tools. One fetches just March's rows,
as the code does. The other has SQLite work out the medians, which is the best that they can do.
"""

import asyncio
import json
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

from llama_index.core.agent.workflow import AgentInput, FunctionAgent
from llama_index.core.workflow import HumanResponseEvent, InputRequiredEvent
from models import command_line, llamaindex_model
from orders import QUESTION, Shop

from agent_sandbox import Allow, Ask, Image, Policy, count_tokens
from agent_sandbox.integrations.llamaindex import sandbox_tool

MARCH = "select customer, cents from orders where month = 3"
CODE = f"""
import collections, statistics
amounts = collections.defaultdict(list)
for customer, cents in query_db({MARCH!r}):
    amounts[customer].append(cents)
best = max(amounts, key=lambda customer: statistics.median(amounts[customer]))
print(f"Customer {{best}}, discount", give_discount(best, 10))
"""
BEST_BY_SQL = """
select customer from (
    select customer, cents, count(*) over (partition by customer) as n,
        row_number() over (partition by customer order by cents) as place
    from orders where month = 3
) where place in ((n + 1) / 2, (n + 2) / 2) group by customer order by avg(cents) desc limit 1
"""


def gate(request):
    return Ask("This changes the database.") if request.tool == "give_discount" else Allow()


def ask_a_person(prompt):
    try:
        return input(prompt)
    except EOFError:
        return "no"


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


async def with_ordinary_tools(shop, sql):
    # The script grants that a model would find the right customer in whatever it had read.
    [(best,)] = shop.query_db(BEST_BY_SQL)
    script = [("query_db", {"sql": sql}), ("give_discount", {"customer": best, "percent": 10})]
    llm = llamaindex_model(Namespace(model=None), script)
    _, tokens = await run(llm, [shop.query_db, shop.give_discount])
    return tokens


async def main(folder):
    options = command_line(__doc__).parse_args()
    shop = Shop(folder / "shop.db")
    tools = [shop.query_db, shop.give_discount]
    tool = sandbox_tool(Policy(memory_mb=256), image=Image.minimal(), tools=tools, gate=gate)
    answer, tokens = await run(llamaindex_model(options, [CODE]), [tool])
    print("Answer:", answer.strip())
    print("Discounts:", shop.query_db("select * from discounts"))

    # These write without asking, so they get a database of their own.
    other = Shop(folder / "other.db")
    print(f"Tokens with code: {tokens:,}")
    print(f"Tokens with tool calls that fetch March: {await with_ordinary_tools(other, MARCH):,}")
    print(f"Tokens with tool calls and SQL: {await with_ordinary_tools(other, BEST_BY_SQL):,}")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        asyncio.run(main(Path(temporary)))
