"""A LangChain agent analyses a CSV with pandas in a sandbox.

Without --model, a scripted model drives the same loop, so no key is needed.
"""

import sys
from pathlib import Path

from langchain.agents import create_agent

from agent_sandbox import scope
from agent_sandbox.integrations.langchain import sandbox_tool

sys.path.append(str(Path(__file__).resolve().parents[2]))
from cookbook.models import langchain_model
from integrations.example_task import QUESTION, SCRIPT, command_line, report


def main():
    options, inputs = command_line(__doc__)
    model = langchain_model(options, SCRIPT)
    agent = create_agent(model, tools=[sandbox_tool()])
    with scope(inputs=inputs) as turn:
        state = agent.invoke({"messages": [{"role": "user", "content": QUESTION}]})
    report(state["messages"][-1].text, turn.results)


if __name__ == "__main__":
    main()
