"""Answer a question over 200,000 orders with the OpenAI Agents SDK, and approve one write.

The job is done twice, and each time the tokens that the model reads are counted:

- with code that calls the tools, so that the rows stay in the sandbox;
- with ordinary tool calls. SQLite has no median, so the plain way is to fetch March's rows.

A model that knows SQL's window functions can leave the work to the database, so that is run too.
"""

import json
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from agents import Agent, RunHooks, Runner, function_tool
from models import command_line, openai_agents_model
from orders import QUESTION, Shop

from agent_sandbox import count_tokens
from agent_sandbox.integrations.openai_agents import sandbox_tool

MARCH = "select customer, cents from orders where month = 3"
CODE = f"""
import collections, statistics
amounts = collections.defaultdict(list)
for customer, cents in query_db({MARCH!r}):
    amounts[customer].append(cents)
best = max(amounts, key=lambda customer: statistics.median(amounts[customer]))
print(best, give_discount(best, 10))
"""
MEDIAN_IN_SQL = """
select customer from (
  select customer, cents, count(*) over (partition by customer) as n,
         row_number() over (partition by customer order by cents) as place
  from orders where month = 3)
where place in ((n + 1) / 2, (n + 2) / 2) group by customer order by avg(cents) desc limit 1
"""


class Reading(RunHooks):
    """Counts the tools' definitions and the conversation, at each call of the model."""

    def __init__(self):
        self.tokens = 0

    async def on_llm_start(self, context, agent, system_prompt, input_items):
        tools = [[tool.name, tool.description, tool.params_json_schema] for tool in agent.tools]
        self.tokens += count_tokens(json.dumps([system_prompt, tools, input_items]))


def do_the_job(label, model, tools):
    agent = Agent(name="shopkeeper", model=model, tools=tools)
    reading = Reading()
    result = Runner.run_sync(agent, QUESTION, hooks=reading)
    while result.interruptions:
        state = result.to_state()
        for call in result.interruptions:
            print("Approving:", call.name, call.arguments)
            state.approve(call)
        result = Runner.run_sync(agent, state, hooks=reading)
    print(f"{label}: the model read {reading.tokens:,} tokens")


def best_customer(shop):
    """What a scripted model must be told, since it cannot work it out from the rows."""
    amounts = defaultdict(list)
    for customer, cents in shop.query_db(MARCH):
        amounts[customer].append(cents)
    return max(amounts, key=lambda customer: statistics.median(amounts[customer]))


def main():
    options = command_line(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        shop = Shop(Path(folder, "shop.db"))
        tools = [
            function_tool(shop.query_db),
            function_tool(shop.give_discount, needs_approval=True),
        ]
        do_the_job("Code", openai_agents_model(options, [CODE]), [sandbox_tool(tools=tools)])

        discount = ("give_discount", {"customer": best_customer(shop), "percent": 10})
        for label, sql in (("Tool calls, rows", MARCH), ("Tool calls, SQL", MEDIAN_IN_SQL)):
            script = [("query_db", {"sql": sql}), discount]
            do_the_job(label, openai_agents_model(options, script), tools)
        print("By SQL:", shop.query_db(MEDIAN_IN_SQL))
        print("Discounts:", shop.query_db("select * from discounts"))


if __name__ == "__main__":
    main()
