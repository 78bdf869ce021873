"""Code queries 200,000 orders through host tools, and a person approves its write. LangChain.

The same job is then done with ordinary tool calls, and tiktoken counts what each model reads.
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
from orders import CODE, QUESTION, Shop, ask_a_person, scripts_without_code

from agent_sandbox import Allow, Ask, Image, Policy, count_tokens
from agent_sandbox.integrations.langchain import sandbox_tool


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


def approve(call):
    return ask_a_person(f"Allow {call['name']} with {call['args']!a}? [y/n] ")


def do_the_job(model, tools):
    """Returns the answer, and how many tokens the model has read."""
    agent = create_agent(model, tools, checkpointer=InMemorySaver())
    reading = Reading(tools)
    config = {"configurable": {"thread_id": "orders"}, "callbacks": [reading]}
    state = agent.invoke({"messages": [QUESTION]}, config)
    while pauses := state.get("__interrupt__"):
        answers = {pause.id: approve(pause.value) for pause in pauses}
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
        for way, script in scripts_without_code(copy).items():
            _, tokens = do_the_job(langchain_model(options, script), tools_of(copy))
            print(f"With {way}, it read {tokens:,} tokens.")


if __name__ == "__main__":
    main()
