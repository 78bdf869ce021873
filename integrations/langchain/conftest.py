import asyncio

import pytest
from langchain.agents import create_agent
from langchain.chat_models import BaseChatModel
from langchain.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool


@pytest.fixture
def model(plans):
    class PlannedModel(BaseChatModel):
        @property
        def _llm_type(self):
            return "planned"

        def bind_tools(self, tools, **options):
            return self

        def _generate(self, messages, stop=None, run_manager=None, **options):
            start = max(n for n, message in enumerate(messages) if message.type == "human")
            outputs = [message.text for message in messages[start:] if message.type == "tool"]
            move = plans.next_move(messages[start].text, outputs)
            if isinstance(move, str):
                reply = AIMessage(move)
            else:
                calls = [{"id": f"{start}-{i}", "name": n, "args": a} for i, n, a in move]
                reply = AIMessage("", tool_calls=calls)
            return ChatResult(generations=[ChatGeneration(message=reply)])

    return PlannedModel()


@pytest.fixture
def make_agent(model):
    """An agent whose `delegate` tool runs that same agent object."""

    def make(*tools, **arguments):
        def delegate(input: str) -> str:
            """Hand a plan to a sub-agent."""
            return agent.invoke({"messages": [input]})["messages"][-1].text

        async def adelegate(input: str) -> str:
            return (await agent.ainvoke({"messages": [input]}))["messages"][-1].text

        tools = [*tools, StructuredTool.from_function(delegate, adelegate)]
        agent = create_agent(model, tools, **arguments)
        return agent

    return make


@pytest.fixture(params=["sync", "async"])
def invoke(request):
    """Runs a graph on a plan or a Command. Gives its answer, or else its interrupts."""

    def invoke(graph, plan, thread=None):
        given = {"messages": [plan]} if isinstance(plan, str) else plan
        config = {"configurable": {"thread_id": thread}} if thread else None
        if request.param == "sync":
            state = graph.invoke(given, config)
        else:
            state = asyncio.run(graph.ainvoke(given, config))
        return state.get("__interrupt__") or state["messages"][-1].text

    return invoke
