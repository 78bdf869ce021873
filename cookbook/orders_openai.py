"""Code queries 200,000 orders through host tools, and a person approves its write. OpenAI Agents.

The same job is then done with ordinary tool calls, and tiktoken counts what each model reads.
"""

import json
import tempfile
from pathlib import Path

from agents import Agent, RunHooks, Runner, function_tool
from models import command_line, openai_agents_model
from orders import CODE, QUESTION, Shop, ask_a_person, scripts_without_code

from agent_sandbox import Image, Policy, count_tokens
from agent_sandbox.integrations.openai_agents import sandbox_tool


class Reading(RunHooks):
    """Counts the tools' definitions and the conversation, at each call of the model."""

    def __init__(self):
        self.tokens = 0

    async def on_llm_start(self, context, agent, system_prompt, input_items):
        tools = [[tool.name, tool.description, tool.params_json_schema] for tool in agent.tools]
        self.tokens += count_tokens(json.dumps([system_prompt, tools, input_items]))


def do_the_job(model, tools):
    """Returns the answer, and how many tokens the model has read."""
    agent = Agent(name="shopkeeper", model=model, tools=tools)
    reading = Reading()
    result = Runner.run_sync(agent, QUESTION, hooks=reading)
    while result.interruptions:
        state = result.to_state()
        for call in result.interruptions:
            answer = ask_a_person(f"Allow {call.name} with {call.arguments!a}? [y/n] ")
            if answer.strip().lower() in ("y", "yes"):
                state.approve(call)
            else:
                state.reject(call)
        result = Runner.run_sync(agent, state, hooks=reading)
    return result.final_output, reading.tokens


def main():
    options = command_line(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        shop = Shop(Path(folder, "shop.db"))
        tools = [
            function_tool(shop.query_db),
            function_tool(shop.give_discount, needs_approval=True),
        ]
        run_code = sandbox_tool(Policy(memory_mb=256), image=Image.minimal(), tools=tools)
        answer, tokens = do_the_job(openai_agents_model(options, [CODE]), [run_code])
        print("Answer:", answer.strip())
        print("Discounts:", shop.query_db("select * from discounts"))
        print(f"With code, the model read {tokens:,} tokens.")

        # These are always scripted, and write to a copy that nobody has to approve of.
        options.model = None
        copy = Shop(Path(folder, "copy.db"))
        tools = [function_tool(copy.query_db), function_tool(copy.give_discount)]
        for way, script in scripts_without_code(copy).items():
            _, tokens = do_the_job(openai_agents_model(options, script), tools)
            print(f"With {way}, it read {tokens:,} tokens.")


if __name__ == "__main__":
    main()
