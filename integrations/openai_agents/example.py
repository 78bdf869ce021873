"""An agent of the OpenAI Agents SDK analyses a CSV with pandas in a sandbox.

Without --model, a scripted model drives the same loop, so no key is needed.
"""

import sys
from pathlib import Path

from agents import Agent, RunConfig, Runner
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from agent_sandbox import scope
from agent_sandbox.integrations.openai_agents import sandbox_tool

sys.path.append(str(Path(__file__).resolve().parents[1]))
from example_task import QUESTION, SCRIPT, command_line, report


def scripted_model():
    """Runs the script, then answers with what the sandbox printed last."""
    calls = [
        [function_call("run_code", {"code": code}, call_id=f"call-{number}")]
        for number, code in enumerate(SCRIPT)
    ]
    answer = ModelStep.respond(lambda call: [assistant_message(call.input[-1]["output"])])
    return ScriptedModel([*calls, answer])


def main():
    name, inputs = command_line(__doc__)
    agent = Agent(name="analyst", model=name or scripted_model(), tools=[sandbox_tool()])
    with scope(inputs=inputs) as turn:
        result = Runner.run_sync(agent, QUESTION, run_config=RunConfig(tracing_disabled=True))
    report(result.final_output, turn.results)


if __name__ == "__main__":
    main()
