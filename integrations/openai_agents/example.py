"""An agent of the OpenAI Agents SDK analyses a CSV with pandas in a sandbox.

Without --model, a scripted model drives the same loop, so no key is needed.
"""

import sys
from pathlib import Path

from agents import Agent, Runner

from agent_sandbox import scope
from agent_sandbox.integrations.openai_agents import sandbox_tool

sys.path.append(str(Path(__file__).resolve().parents[2]))
from cookbook.models import openai_agents_model
from integrations.example_task import QUESTION, SCRIPT, command_line, report


def main():
    options, inputs = command_line(__doc__)
    model = openai_agents_model(options, SCRIPT)
    agent = Agent(name="analyst", model=model, tools=[sandbox_tool()])
    with scope(inputs=inputs) as turn:
        result = Runner.run_sync(agent, QUESTION)
    report(result.final_output, turn.results)


if __name__ == "__main__":
    main()
