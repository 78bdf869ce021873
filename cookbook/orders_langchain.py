"""Code queries 200,000 orders through the application's tools, and a person approves its write.

LangChain. The same job is then done twice with ordinary tool calls, and tiktoken counts what each
model reads. One of those models fetches the rows that the code fetches. The other has SQLite work
out the medians, which is the best that ordinary calls can do, where one query can give the answer.
"""

import json
import tempfile
from pathlib import Path

from langchain.agents import create_agent
from langchain.tools import tool
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from models import command_line, langchain_model
from orders import QUESTION, Shop

from agent_sandbox import Allow, Ask, Image, Policy, count_tokens
from agent_sandbox.integrations.langchain import sandbox_tool

MARCH = "select customer, cents from orders where month = 3"
CODE = f"""\
import collections, statistics
amounts = collections.defaultdict(list)
for customer, cents in query_db("{MARCH}"):
    amounts[customer].append(cents)
best = max(amounts, key=lambda customer: statistics.median(amounts[customer]))
print("Customer", best, give_discount(best, 10))"""
MEDIAN_IN_SQL = """\
select customer from (
  select customer, cents, count(*) over (partition by customer) as n,
    row_number() over (partition by customer order by cents) as place
  from orders where month = 3)
where place in ((n + 1) / 2, (n + 2) / 2) group by customer order by avg(cents) desc limit 1"""


class Reading(BaseCallbackHandler):
    """Adds up every request to the model: the tools' definitions, and the messages so far."""

    def __init__(self, tools):
        self.definitions = json.dumps([convert_to_openai_tool(each) for each in tools])
        self.tokens = 0

    def on_chat_model_start(self, serialized, messages, **_):
        texts = [self.definitions]
        for message in messages[0]:
            texts.append(message.text)
            texts += [json.dumps(call["args"]) for call in getattr(message, "tool_calls", ())]
        self.tokens += count_tokens("\n".join(texts))


def review(request):
    return Ask("It costs money.") if request.tool == "give_discount" else Allow()


def ask_a_person(call):
    try:
        return input(f"Allow {call['name']} with {call['args']!a}? [y/n] ")
    except EOFError:
        return "no"


def do_the_job(model, tools):
    """Returns the answer, and how many tokens the model has read."""
    agent = create_agent(model, tools, checkpointer=InMemorySaver())
    reading = Reading(tools)
    config = {"configurable": {"thread_id": "orders"}, "callbacks": [reading]}
    state = agent.invoke({"messages": [QUESTION]}, config)
    while pauses := state.get("__interrupt__"):
        answers = {pause.id: ask_a_person(pause.value) for pause in pauses}
        state = agent.invoke(Command(resume=answers), config)
    return state["messages"][-1].text, reading.tokens


def tools_of(shop):
    return [tool(shop.query_db), tool(shop.give_discount)]


def main():
    options = command_line(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        shop = Shop(Path(folder, "shop.db"))
        run_code = sandbox_tool(
            Policy(memory_mb=256), image=Image.minimal(), tools=tools_of(shop), gate=review
        )
        answer, tokens = do_the_job(langchain_model(options, [CODE]), [run_code])
        print("Answer:", answer.strip())
        print("Discounts:", shop.query_db("select * from discounts"))
        print(f"With code, the model read {tokens:,} tokens.")

        # These are always scripted, and write to a copy that nobody has to approve of.
        options.model = None
        copy = Shop(Path(folder, "copy.db"))
        [(best,)] = copy.query_db(MEDIAN_IN_SQL)
        discount = ("give_discount", {"customer": best, "percent": 10})
        for way, sql in [("fetch March's rows", MARCH), ("find the median in SQL", MEDIAN_IN_SQL)]:
            model = langchain_model(options, [("query_db", {"sql": sql}), discount])
            _, tokens = do_the_job(model, tools_of(copy))
            print(f"With ordinary calls that {way} (customer {best}), it read {tokens:,} tokens.")


if __name__ == "__main__":
    main()
