"""A LangChain agent analyses a CSV with pandas in a sandbox.

Without --model, a scripted model drives the same loop, so no key is needed.
"""

import sys
from pathlib import Path

from langchain.agents import create_agent
from langchain.chat_models import BaseChatModel, init_chat_model
from langchain.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from agent_sandbox import scope
from agent_sandbox.integrations.langchain import sandbox_tool

sys.path.append(str(Path(__file__).resolve().parents[1]))
from example_task import QUESTION, SCRIPT, command_line, report


class ScriptedModel(BaseChatModel):
    """Runs the script, then answers with what the sandbox printed last."""

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        done = sum(message.type == "tool" for message in messages)
        if done < len(SCRIPT):
            call = {"name": "run_code", "args": {"code": SCRIPT[done]}, "id": f"call-{done}"}
            reply = AIMessage("", tool_calls=[call])
        else:
            reply = AIMessage(messages[-1].text)
        return ChatResult(generations=[ChatGeneration(message=reply)])


def main():
    name, inputs = command_line(__doc__)
    model = init_chat_model(f"openai:{name}", use_responses_api=True) if name else ScriptedModel()
    agent = create_agent(model, tools=[sandbox_tool()])
    with scope(inputs=inputs) as turn:
        state = agent.invoke({"messages": [{"role": "user", "content": QUESTION}]})
    report(state["messages"][-1].text, turn.results)


if __name__ == "__main__":
    main()
