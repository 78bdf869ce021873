import asyncio
import time
from contextlib import ExitStack

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain.chat_models import BaseChatModel
from langchain.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from agent_sandbox import Pool, Store
from agent_sandbox._agents import runs
from agent_sandbox.integrations._langchain import order, steps
from agent_sandbox.integrations.langchain import sandbox_tool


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
def graph_of(model):
    """An agent that makes all of a message's calls in one step, which `node` carries out."""

    def make(node, checkpointer=None):
        graph = StateGraph(MessagesState)
        graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
        graph.add_node("tools", node).add_edge(START, "model").add_edge("tools", "model")
        graph.add_conditional_edges("model", tools_condition)
        return graph.compile(checkpointer or InMemorySaver())

    return make


@pytest.fixture(params=["a step for each call", "one step"])
def either_agent(request, make_agent, graph_of):
    """Makes LangChain's own agent, or a graph with one ToolNode."""

    def make(*tools, checkpointer=None):
        if request.param == "one step":
            return graph_of(ToolNode(tools), checkpointer)
        return make_agent(*tools, checkpointer=checkpointer or InMemorySaver())

    return make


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

    def invoke(graph, plan, thread=None, **configurable):
        given = {"messages": [plan]} if isinstance(plan, str) else plan
        config = {"configurable": {"thread_id": thread, **configurable}} if thread else None
        if request.param == "sync":
            state = graph.invoke(given, config)
        else:
            state = asyncio.run(graph.ainvoke(given, config))
        return state.get("__interrupt__") or state["messages"][-1].text

    return invoke


class Workers:
    """Each has its own pool. They share a checkpointer, and a store if `store` is not None."""

    def __init__(self, options, store, stack):
        self.saver = InMemorySaver()
        self.store = store
        self._options = options
        self._stack = stack

    def options(self):
        pool = self._stack.enter_context(Pool(warm=0))
        return self._options | {"pool": pool, "store": self.store}

    def tool(self, **more):
        return sandbox_tool(**self.options(), **more)

    def stop(self):
        """End every worker, with what its process knows of paused runs."""
        self._stack.close()
        steps._interrupted._reset()
        runs._resumable._reset()


@pytest.fixture(scope="session")
def shared_store(tmp_path_factory):
    """Storing an image takes seconds, so the tests share one store."""
    return Store(tmp_path_factory.mktemp("stores") / "store")


@pytest.fixture
def workers(options, shared_store):
    with ExitStack() as stack:
        yield Workers(options, shared_store, stack)
    for conversation in shared_store.conversations():
        shared_store.delete(conversation.key)


@pytest.fixture
def endless_patience(monkeypatch):
    """A call that waited for one which will never come would run into the test's time limit."""
    monkeypatch.setattr(order, "PATIENCE_SECONDS", 3600)


class Reversing(AgentMiddleware):
    """Holds each call back for less time than the one before."""

    def delay(self, request):
        return 0.1 / (1 + int(request.tool_call["id"][-1]))

    def wrap_tool_call(self, request, handler):
        time.sleep(self.delay(request))
        return handler(request)

    async def awrap_tool_call(self, request, handler):
        await asyncio.sleep(self.delay(request))
        return await handler(request)


@pytest.fixture
def reversing():
    return Reversing()
