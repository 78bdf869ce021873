"""Follows LangChain's runs by their callbacks, to tell which agent a tool call belongs to."""

import threading
from collections.abc import Hashable, Mapping
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import LLMResult
from langchain_core.runnables.config import RunnableConfig, var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphInterrupt

from agent_sandbox._agents import runs
from agent_sandbox._agents.binding import Binding, Visit
from agent_sandbox._agents.runs import APPLICATION, UNKNOWN, Caller, Run
from agent_sandbox._agents.scope import Turn, current_turn
from agent_sandbox._pool.recent import Recent
from agent_sandbox.integrations._langchain_approvals import Questions

_NAMESPACE = "langgraph_checkpoint_ns"


class _Node:
    """One of LangChain's runs. A graph, a branch of `Send` or a tool may also be an agent's Run."""

    def __init__(self, parent: "_Node | None", name: str, metadata: Mapping[str, Any]) -> None:
        self.parent, self.name = parent, name
        self.namespace: str | None = metadata.get(_NAMESPACE)
        self.turn: Turn | None = current_turn() or (parent.turn if parent else None)
        self.run: Run | None = None
        self.ticket: Hashable = None
        """What is the same when this run is started again after an interrupt."""
        self.is_step = self.is_tool = self.is_one_tool_call = self.interrupted = False
        self.questions: Questions | None = None
        self.lock = threading.Lock()
        self.sharers = 0
        """How many runs under way were given this one's id, where that is more than one."""

    def upwards(self) -> list["_Node"]:
        nodes = [self]
        while parent := nodes[-1].parent:
            nodes.append(parent)
        return nodes

    def become_agent(self, ticket: Hashable) -> None:
        nested = self.is_tool or self.namespace is not None or any(n.run for n in self.upwards())
        with self.lock:  # the steps of a graph may start on several threads at once
            if self.run is None:
                run = Run("langchain", nested=nested)
                run.resume(ticket)
                self.run, self.ticket = run, ticket


_nodes: Recent[UUID | None, _Node] = Recent(1_000_000)
_interrupted_steps: Recent[str | None, Questions] = Recent(1000)
_text_only_calls: Recent[str | None, bool] = Recent(100_000)


class _Tracker(BaseCallbackHandler):
    """Sees every run in the process, so it does little."""

    run_inline = True

    def on_chain_start(self, serialized: Any, inputs: Any, **run: Any) -> None:
        metadata = run.get("metadata") or {}
        node = _start(run, metadata)
        if any(tag.startswith("graph:step:") for tag in run.get("tags") or ()):
            _start_step(node, _nodes.get(run.get("parent_run_id")), inputs, metadata)

    def on_tool_start(self, serialized: Any, input_str: str, **run: Any) -> None:
        _start(run, {}).is_tool = True

    def on_retriever_start(self, serialized: Any, query: str, **run: Any) -> None:
        _start(run, {})

    def on_chain_end(self, outputs: Any, **run: Any) -> None:
        _finish(run["run_id"], interrupted=False)

    def on_chain_error(self, error: BaseException, **run: Any) -> None:
        _finish(run["run_id"], interrupted=isinstance(error, GraphInterrupt))

    on_tool_end = on_retriever_end = on_chain_end  # type: ignore[assignment]
    on_tool_error = on_retriever_error = on_chain_error

    def on_chat_model_start(self, serialized: Any, messages: Any, **run: Any) -> None:
        """A tool that consults a model is an agent, though it has no graph."""
        caller = _nodes.get(run.get("parent_run_id"))
        lineage = caller.upwards() if caller else []
        host = next((node for node in lineage if node.is_tool or node.is_step), None)
        if host and host.is_tool and not host.run:
            step = next((node for node in lineage if node.is_step), None)
            alone = step and step.is_one_tool_call
            host.become_agent(("tool", step.namespace, host.name) if step and alone else None)

    def on_llm_end(self, response: LLMResult, **run: Any) -> None:
        for generation in (g for generations in response.generations for g in generations):
            message = getattr(generation, "message", None)
            # Only Chat Completions, and the APIs modelled on it, end a reply in these words.
            ending = getattr(message, "response_metadata", {}).get("finish_reason")
            if isinstance(ending, str) and ending.startswith(("tool_calls", "stop", "length")):
                for call in getattr(message, "tool_calls", ()):
                    _text_only_calls.put(call["id"], True)


def _start(run: Mapping[str, Any], metadata: Mapping[str, Any]) -> _Node:
    # A tracer's own run, or a config with its own callbacks, can hide the parent.
    parent = _nodes.get(run.get("parent_run_id")) or _ambient()
    node = _Node(parent, run.get("name") or "agent", metadata)
    if (twin := _nodes.get(run["run_id"])) is not None:
        # The application gave two runs one id. Their calls cannot be told apart from here on.
        node.sharers = (twin.sharers or 1) + 1
        if twin.run:
            twin.run.end()
    _nodes.put(run["run_id"], node)
    return node


def _start_step(step: _Node, graph: _Node | None, inputs: Any, metadata: Mapping[str, Any]) -> None:
    step.is_step, step.parent = True, graph
    if graph is None:
        return
    thread = metadata.get("thread_id")
    if graph.run is None:
        own_namespace = (step.namespace or "").rpartition("|")[0]
        ticket = "graph", str(thread), graph.namespace, own_namespace, graph.name
        graph.become_agent(None if thread is None else ticket)
    if questions := _interrupted_steps.pop(step.namespace):
        questions.replay()
        step.questions = questions
    # A path that ends in True is a task of the functional API, which is part of its entrypoint.
    path = metadata.get("langgraph_path") or ("",)
    if path[0] == "__pregel_push" and path[-1] is not True:
        calls = inputs if isinstance(inputs, list) else [inputs]
        if calls and all(map(_is_tool_call, calls)):
            step.is_one_tool_call = len(calls) == 1
        elif step.name != "tools":
            step.become_agent(("branch", step.namespace))


def _is_tool_call(value: object) -> bool:
    return isinstance(value, dict) and ("tool_call" in value or {"name", "args"} <= value.keys())


def _finish(run_id: UUID, *, interrupted: bool) -> None:
    if (node := _nodes.get(run_id)) is None:
        return
    if node.sharers > 1:
        node.sharers -= 1
        return
    _nodes.pop(run_id)
    if interrupted and node.is_step and node.parent:
        node.parent.interrupted = True  # a top graph then ends as if all were well
        if node.questions:
            _interrupted_steps.put(node.namespace, node.questions)
    if (run := node.run) is None:
        return
    if (interrupted or node.interrupted) and node.ticket is not None and run.agents:
        run.paused = True
        run.park(node.ticket)
    else:
        run.end()


def _node_of(config: RunnableConfig | None) -> _Node | None:
    return _nodes.get(getattr((config or {}).get("callbacks"), "parent_run_id", None))


def _ambient() -> _Node | None:
    return _node_of(var_child_runnable_config.get())


def _lineage() -> list[_Node]:
    return node.upwards() if (node := _ambient()) else []


def visit(binding: Binding) -> Visit:
    """From inside a tool or a graph's node."""
    config, lineage = var_child_runnable_config.get() or {}, _lineage()
    turn = lineage[0].turn if lineage else None
    agents = [node for node in lineage if node.run]
    if not agents:
        in_a_graph = _NAMESPACE in config.get("metadata", {}) or any(n.is_step for n in lineage)
        return binding.visit(UNKNOWN if in_a_graph else APPLICATION, turn)
    below = lineage[: lineage.index(agents[0]) + 1]
    if any(node.sharers or (node.is_step and not node.parent) for node in below):
        return binding.visit(UNKNOWN, turn)
    path = [node for node in reversed(agents) if node is agents[0] or not node.is_step]
    run_ids = tuple(node.run.id for node in path if node.run)
    thread = config.get("configurable", {}).get("thread_id")
    named = None if thread in (None, "") else str(thread)
    caller = Caller(agents[0].run, tuple(node.name for node in path), named, run_ids=run_ids)
    return binding.visit(caller, turn)


def questions() -> Questions:
    """The ledger of the graph's step that is running here. Outside one, nobody can be asked."""
    step = next((node for node in _lineage() if node.is_step), None)
    configurable = (var_child_runnable_config.get() or {}).get("configurable", {})
    if step is None or not configurable.get("__pregel_checkpointer"):
        return Questions(can_pause=False)
    with step.lock:
        step.questions = step.questions or Questions(alone=step.is_one_tool_call)
    return step.questions


def is_inside_a_run() -> bool:
    return _ambient() is not None


def takes_images(tool_call_id: str | None) -> bool:
    return not _text_only_calls.get(tool_call_id)


_TRACKER = _Tracker()
runs.frameworks["langchain"] = lambda: any(node.run for node in _lineage())
register_configure_hook(ContextVar("agent_sandbox.tracker", default=_TRACKER), inheritable=True)
