"""Follows LangChain's runs by their callbacks, to tell which agent a tool call belongs to."""

import json
import threading
from collections.abc import Hashable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any
from uuid import UUID
from weakref import WeakKeyDictionary

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import LLMResult
from langchain_core.runnables import RunnableConfig
from langchain_core.tracers.context import register_configure_hook
from langgraph.config import get_config
from langgraph.errors import GraphInterrupt
from langgraph.types import Command

from agent_sandbox._agents import runs
from agent_sandbox._agents.lru import LruCache
from agent_sandbox._agents.runs import APPLICATION, UNKNOWN, Caller, Run
from agent_sandbox._agents.scope import ScopeEntry, current_entry
from agent_sandbox.integrations._langchain import _compat
from agent_sandbox.integrations._langchain.steps import Step, Superstep

# Only Chat Completions, and the APIs modelled on it, give these as a reply's finish_reason.
_CHAT_COMPLETIONS_ENDINGS = ("tool_calls", "stop", "length")


class _Node:
    """One of LangChain's runs. A graph, a branch of `Send` or a tool may also be an agent's Run."""

    def __init__(self, parent: "_Node | None", name: str, metadata: Mapping[str, Any]) -> None:
        self.parent = parent
        self.name = name
        self.namespace = _compat.step_namespace(metadata)
        self.entry: ScopeEntry | None = None
        self.run: Run | None = None
        self.resume_token: Hashable = None
        """What is the same when this run is started again after an interrupt."""
        self.is_step = False
        self.is_tool = False
        self.tool_name: str | None = None
        self.call_id: str | None = None
        """For a tool, the id of the model's call."""
        self.was_interrupted = False
        self.brings_answer: bool | None = None
        """For a run that goes on from a checkpoint, whether its input has a person's answer."""
        self.step: Step | None = None
        self.superstep: Superstep | None = None
        """For a graph, the steps that it is running."""
        self.lock = threading.Lock()
        self.duplicates = 0
        """How many unfinished runs were given this one's id, if that is more than one."""

    def upwards(self) -> list["_Node"]:
        """This node, then its ancestors."""
        nodes = [self]
        while parent := nodes[-1].parent:
            nodes.append(parent)
        return nodes

    def superstep_numbered(self, number: object) -> Superstep:
        with self.lock:
            if self.superstep is None or self.superstep.number != number:
                self.superstep = Superstep(number, self.superstep)
            return self.superstep

    def become_agent(self, resume_token: Hashable) -> None:
        is_in_graph = self.namespace is not None
        nested = self.is_tool or is_in_graph or any(node.run for node in self.upwards())
        # The steps of a graph may start on several threads at once.
        with self.lock:
            if self.run is None:
                run = Run("langchain", nested=nested)
                run.resume(resume_token)
                self.resume_token = resume_token
                self.run = run


_nodes: LruCache[UUID | None, _Node] = LruCache(1_000_000)
_text_only_calls: LruCache[str | None, bool] = LruCache(100_000)
# A scope carries a policy, so it must never be evicted. A config refers to its run's UUID object,
# which keeps the entry here for exactly as long as a call could be made with that config.
_scope_entries: WeakKeyDictionary[UUID, ScopeEntry] = WeakKeyDictionary()


class _Tracker(BaseCallbackHandler):
    """Sees every run in the process, so it has to be cheap."""

    run_inline = True

    def on_chain_start(self, serialized: Any, inputs: Any, **run: Any) -> None:
        metadata = run.get("metadata") or {}
        node = _start(run, metadata)
        if inputs is None or isinstance(inputs, Command):
            node.brings_answer = inputs is not None and inputs.resume is not None
        if _compat.is_step(run.get("tags") or ()):
            _start_step(node, _nodes.get(run.get("parent_run_id")), inputs, metadata)

    def on_tool_start(self, serialized: Any, input_str: str, **run: Any) -> None:
        node = _start(run, {})
        node.is_tool = True
        node.tool_name = (serialized or {}).get("name")
        node.call_id = run.get("tool_call_id")

    def on_retriever_start(self, serialized: Any, query: str, **run: Any) -> None:
        _start(run, {})

    def on_chain_end(self, outputs: Any, **run: Any) -> None:
        _finish(run["run_id"], outputs, None)

    def on_chain_error(self, error: BaseException, **run: Any) -> None:
        _finish(run["run_id"], None, error)

    on_tool_end = on_retriever_end = on_chain_end  # type: ignore[assignment]
    on_tool_error = on_retriever_error = on_chain_error

    def on_chat_model_start(self, serialized: Any, messages: Any, **run: Any) -> None:
        """A tool that consults a model is an agent, though it has no graph."""
        caller = _nodes.get(run.get("parent_run_id"))
        lineage = caller.upwards() if caller else []
        nearest = next((node for node in lineage if node.is_tool or node.is_step), None)
        if nearest is None or not nearest.is_tool or nearest.run:
            return
        step = _nearest_step(lineage)
        resume_token = None
        if step is not None and step.step is not None and step.step.is_single_call:
            resume_token = ("tool", step.namespace, nearest.name)
        nearest.become_agent(resume_token)

    def on_llm_end(self, response: LLMResult, **run: Any) -> None:
        for generation in chain.from_iterable(response.generations):
            message = getattr(generation, "message", None)
            ending = getattr(message, "response_metadata", {}).get("finish_reason")
            if isinstance(ending, str) and ending.startswith(_CHAT_COMPLETIONS_ENDINGS):
                for call in getattr(message, "tool_calls", ()):
                    _text_only_calls.put(call["id"], True)


def _start(run: Mapping[str, Any], metadata: Mapping[str, Any]) -> _Node:
    run_id = run["run_id"]
    parent_id = run.get("parent_run_id")
    parent = _nodes.get(parent_id)
    entry = current_entry() or _scope_entry_of(parent_id)
    if parent is None:
        # A tracer's own run, or a config with its own callbacks, can hide the parent.
        ambient_id = _run_id_of(_ambient_config())
        parent = _nodes.get(ambient_id)
        entry = entry or _scope_entry_of(ambient_id)
    node = _Node(parent, run.get("name") or "agent", metadata)
    duplicate = _nodes.get(run_id)
    if duplicate is not None:
        # The application gave two runs one id. Their calls cannot be told apart from here on.
        node.duplicates = (duplicate.duplicates or 1) + 1
        if duplicate.run:
            duplicate.run.end()
    node.entry = entry
    _nodes.put(run_id, node)
    _set_scope_entry(run_id, entry)
    return node


def _set_scope_entry(run_id: object, entry: ScopeEntry | None) -> None:
    # An application may pass a string as a run's id, and a string cannot be a weak key.
    if isinstance(run_id, UUID):
        # If the id was used before, neither that run's scope nor its UUID object may stay.
        _scope_entries.pop(run_id, None)
        if entry is not None:
            _scope_entries[run_id] = entry


def _scope_entry_of(run_id: UUID | None) -> ScopeEntry | None:
    node = _nodes.get(run_id)
    if node is not None:
        return node.entry
    return _scope_entries.get(run_id) if isinstance(run_id, UUID) else None


def _start_step(step: _Node, graph: _Node | None, inputs: Any, metadata: Mapping[str, Any]) -> None:
    step.is_step = True
    step.parent = graph
    if graph is None:
        return
    if graph.run is None:
        graph.become_agent(_graph_resume_token(graph, step, metadata.get("thread_id")))
    superstep = graph.superstep_numbered(_compat.step_number(metadata))
    step.step = Step(superstep, step.namespace, inputs)
    if _compat.is_sent(metadata):
        calls = inputs if isinstance(inputs, list) else [inputs]
        if calls and all(map(_is_tool_call, calls)):
            if len(calls) == 1:
                step.step.is_single_call = True
                step.step.call_id = _id_of_call(calls[0])
        elif step.name != "tools":
            step.become_agent(("branch", step.namespace))


def _graph_resume_token(graph: _Node, step: _Node, thread: object) -> Hashable:
    if thread is None:
        return None
    own_namespace = _compat.graph_namespace(step.namespace)
    return ("graph", str(thread), graph.namespace, own_namespace, graph.name)


def _is_tool_call(value: object) -> bool:
    return isinstance(value, dict) and ("tool_call" in value or {"name", "args"} <= value.keys())


def _id_of_call(value: dict[str, Any]) -> str | None:
    call = value.get("tool_call", value)
    call_id = call.get("id") if isinstance(call, dict) else None
    return call_id if isinstance(call_id, str) else None


def _finish(run_id: UUID, output: object, error: BaseException | None) -> None:
    node = _nodes.get(run_id)
    if node is None:
        return
    if node.duplicates > 1:
        node.duplicates -= 1
        return
    _nodes.pop(run_id)
    interrupted = isinstance(error, GraphInterrupt)
    if node.step is not None:
        node.step.end(output, error)
    elif node.call_id is not None:
        step, tool = _step_and_tool(node.upwards())
        if step is not None and tool is node:
            step.end_tool(node.call_id, error)
    if interrupted and node.is_step and node.parent:
        # A top graph reports no error of its own when one of its steps is interrupted.
        node.parent.was_interrupted = True
    run = node.run
    if run is None:
        return
    if (interrupted or node.was_interrupted) and node.resume_token is not None and run.agents:
        run.is_paused = True
        run.allow_resume(node.resume_token)
    else:
        run.end()


def _ambient_config() -> RunnableConfig:
    """The config of the run that the calling code is inside. It is empty outside any."""
    try:
        return get_config()
    except RuntimeError:
        return {}


def _run_id_of(config: RunnableConfig) -> UUID | None:
    return getattr(config.get("callbacks"), "parent_run_id", None)


def _lineage(config: RunnableConfig) -> list[_Node]:
    node = _nodes.get(_run_id_of(config))
    return node.upwards() if node else []


def _nearest_step(lineage: list[_Node]) -> _Node | None:
    return next((node for node in lineage if node.is_step), None)


def _step_and_tool(lineage: list[_Node]) -> tuple[Step | None, _Node | None]:
    """The nearest step, and the outermost tool within it."""
    tool = None
    for node in lineage:
        if node.is_step:
            return node.step, tool
        if node.is_tool:
            tool = node
    return None, None


@dataclass(frozen=True)
class Origin:
    """Where a call comes from.

    Attributes:
        entry: The scope in which the caller's run began.
        step: The step of a graph that the call is inside.
        is_graphs_own: Whether that graph is the agent that calls, so that its messages are the
            caller's. Otherwise the agent is a tool, or a branch of `Send`.
        source: Names the caller's history.
        tool_name: The tool that the step called.
        call_id: The id of the model's call of that tool.
    """

    caller: Caller
    entry: ScopeEntry | None
    config: RunnableConfig
    step: Step | None = None
    is_graphs_own: bool = False
    source: str | None = None
    tool_name: str | None = None
    call_id: str | None = None


def identify(call_id: str | None = None) -> Origin:
    """Call this from inside a tool or a graph's node. A tool may give the id of its own call."""
    config = _ambient_config()
    entry = _scope_entry_of(_run_id_of(config))
    if config and not _compat.can_follow_graphs():
        return Origin(UNKNOWN, entry, config)
    lineage = _lineage(config)
    if call_id is not None and lineage and lineage[0].is_tool:
        # Early releases of LangChain do not tell callbacks this id.
        lineage[0].call_id = call_id
    caller = _caller(config, lineage)
    step, tool = _step_and_tool(lineage)
    if step is None or caller.run is None:
        return Origin(caller, entry, config, step)
    agent = next(node for node in lineage if node.run)
    source = caller.thread
    if not caller.run.is_top:
        name = _lasting_name(agent, step)
        source = name or caller.run.id
        # Any middleware may pause a sub-agent, and another process may resume it.
        if _compat.checkpointer(config) is not None:
            caller = replace(caller, durable_id=name)
    return Origin(
        caller,
        entry,
        config,
        step,
        is_graphs_own=agent.superstep is step.superstep,
        source=source,
        tool_name=tool.tool_name if tool else None,
        call_id=step.call_id or (tool.call_id if tool else None),
    )


def _lasting_name(agent: _Node, step: Step) -> str | None:
    """A sub-agent's name in any process that resumes it."""
    # Graphs that are given a thread of their own have no namespace to tell their runs apart.
    is_own_thread = agent.superstep is not None and not _compat.graph_namespace(step.namespace)
    if agent.resume_token is None or is_own_thread:
        return None
    return json.dumps(agent.resume_token)


def _caller(config: RunnableConfig, lineage: list[_Node]) -> Caller:
    agents = [node for node in lineage if node.run]
    if not agents:
        has_namespace = _compat.step_namespace(config.get("metadata", {})) is not None
        return UNKNOWN if has_namespace or _nearest_step(lineage) else APPLICATION
    nearest = agents[0]
    up_to_agent = lineage[: lineage.index(nearest) + 1]
    if any(node.duplicates or (node.is_step and not node.parent) for node in up_to_agent):
        return UNKNOWN
    path = [node for node in reversed(agents) if node is nearest or not node.is_step]
    thread = config.get("configurable", {}).get("thread_id")
    return Caller(
        run=nearest.run,
        path=tuple(node.name for node in path),
        thread=None if thread in (None, "") else str(thread),
        run_ids=tuple(node.run.id for node in path if node.run),
    )


def is_inside_a_run() -> bool:
    return bool(_lineage(_ambient_config()))


def is_resumed_without_answer(config: RunnableConfig) -> bool:
    """Whether the application has told the graph to go on, as with `invoke(None)`, and no more."""
    given = [node.brings_answer for node in _lineage(config) if node.superstep is not None]
    return False in given and True not in given


def takes_images(tool_call_id: str | None) -> bool:
    """Whether the API of the model that made this call accepts an image from a tool."""
    return not _text_only_calls.get(tool_call_id)


def _is_inside_an_agent() -> bool:
    return any(node.run for node in _lineage(_ambient_config()))


_TRACKER = _Tracker()
runs.frameworks["langchain"] = _is_inside_an_agent
register_configure_hook(ContextVar("agent_sandbox.tracker", default=_TRACKER), inheritable=True)
