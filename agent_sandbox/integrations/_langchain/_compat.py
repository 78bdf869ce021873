"""Every private name of LangChain and LangGraph that the integration depends on."""

import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from types import FunctionType
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph import constants
from langgraph.checkpoint.base import BaseCheckpointSaver

from agent_sandbox.integrations._probe import Probe, string_literals

_STEP_TAG = "graph:step:"
_NAMESPACE = "langgraph_checkpoint_ns"
_PATH = "langgraph_path"
_PUSH = "__pregel_push"
_STEP_NUMBER = "langgraph_step"
_READ = "__pregel_read"
_RUNTIME = "__pregel_runtime"
_CHECKPOINT_MAP = "checkpoint_map"
_READ_STATE = "__pregel_read_state"
_SCRATCHPAD = "__pregel_scratchpad"
_SEND = "__pregel_send"
_RESUMING = "__pregel_resuming"
_RESUME_MAP = "__pregel_resume_map"
_RESUME = "__resume__"
_SCRATCHPAD_FIELDS = {"interrupt_counter", "subgraph_counter", "get_null_resume", "resume"}
_ENGINE = "langgraph.pregel"
_CONSTANTS = "langgraph._internal._constants"


def _engine_uses(literal: str) -> bool:
    """Whether a function of LangGraph's engine has this string, whichever module it is in."""
    import_module(_ENGINE)
    for name, module in list(sys.modules.items()):
        if not name.startswith(_ENGINE):
            continue
        for value in list(vars(module).values()):
            if isinstance(value, FunctionType) and literal in string_literals(value.__code__):
                return True
    return False


def _constant(name: str) -> object:
    return getattr(import_module(_CONSTANTS), name)


steps_probe = Probe(
    "langgraph",
    "its agents cannot be told apart and each of their calls gets a fresh sandbox",
    {
        _STEP_TAG: lambda: _engine_uses(_STEP_TAG),
        _NAMESPACE: lambda: _engine_uses(_NAMESPACE),
        _PATH: lambda: _engine_uses(_PATH),
        "PUSH": lambda: import_module("langgraph._internal._constants").PUSH == _PUSH,
    },
)
# LangGraph exports this name, but says that a later release will remove it.
checkpointer_probe = Probe(
    "langgraph",
    "a graph cannot be paused and Ask is a denial",
    {"CONFIG_KEY_CHECKPOINTER": lambda: vars(constants)["CONFIG_KEY_CHECKPOINTER"]},
)
history_probe = Probe(
    "langgraph",
    "a sandbox goes on from its latest state wherever its conversation is, and the calls of one "
    "message may run in any order",
    {
        _STEP_NUMBER: lambda: _engine_uses(_STEP_NUMBER),
        "CONFIG_KEY_READ": lambda: import_module(_CONSTANTS).CONFIG_KEY_READ == _READ,
        "CONFIG_KEY_CHECKPOINT_MAP": lambda: (
            import_module(_CONSTANTS).CONFIG_KEY_CHECKPOINT_MAP == _CHECKPOINT_MAP
        ),
        "local_read": lambda: (
            import_module("langgraph.pregel._algo").local_read.__code__.co_varnames[1] == "channels"
        ),
    },
)
scratchpad_probe = Probe(
    "langgraph",
    "a host tool that calls interrupt() fails, and every answer must name its interrupt's id",
    {
        "CONFIG_KEY_SCRATCHPAD": lambda: _constant("CONFIG_KEY_SCRATCHPAD") == _SCRATCHPAD,
        "CONFIG_KEY_SEND": lambda: _constant("CONFIG_KEY_SEND") == _SEND,
        "CONFIG_KEY_RESUMING": lambda: _constant("CONFIG_KEY_RESUMING") == _RESUMING,
        "CONFIG_KEY_RESUME_MAP": lambda: _constant("CONFIG_KEY_RESUME_MAP") == _RESUME_MAP,
        "RESUME": lambda: _constant("RESUME") == _RESUME,
        "PregelScratchpad": lambda: _SCRATCHPAD_FIELDS.issubset(
            import_module("langgraph._internal._scratchpad").PregelScratchpad.__dataclass_fields__
        ),
    },
)
runtime_probe = Probe(
    "langgraph",
    "output is not streamed, and host tools get no store and no ToolRuntime",
    {"CONFIG_KEY_RUNTIME": lambda: _constant("CONFIG_KEY_RUNTIME") == _RUNTIME},
)
tool_input_probe = Probe(
    "langchain-core",
    "LangChain validates the model's arguments itself and failed calls are not marked as errors",
    {"BaseTool._to_args_and_kwargs": lambda: BaseTool._to_args_and_kwargs},
)


def can_follow_graphs() -> bool:
    """No graph can be running before the engine is imported, and importing it is slow."""
    return _ENGINE not in sys.modules or steps_probe.passes()


def is_step(tags: Iterable[str]) -> bool:
    """Whether a run with these tags is one step of a graph."""
    return any(tag.startswith(_STEP_TAG) for tag in tags)


def step_namespace(metadata: Mapping[str, Any]) -> str | None:
    """Names the enclosing step. It is the same when the step is replayed after an interrupt."""
    return metadata.get(_NAMESPACE)


def graph_namespace(namespace_of_step: str | None) -> str:
    return (namespace_of_step or "").rpartition("|")[0]


def is_sent(metadata: Mapping[str, Any]) -> bool:
    """Whether `Send` started this step."""
    path = metadata.get(_PATH) or ("",)
    # A path that ends in True is a task of the functional API, which is part of its entrypoint.
    return path[0] == _PUSH and path[-1] is not True


def step_number(metadata: Mapping[str, Any]) -> object:
    """It is equal for the steps that a graph runs side by side."""
    return metadata.get(_STEP_NUMBER)


def checkpointer(config: RunnableConfig) -> BaseCheckpointSaver[Any] | None:
    if not checkpointer_probe.passes():
        return None
    return config.get("configurable", {}).get(constants.CONFIG_KEY_CHECKPOINTER) or None


def checkpoint_id(config: RunnableConfig, namespace_of_step: str | None) -> str | None:
    """The checkpoint from which the step started. It has an id even if nothing stores it."""
    if not history_probe.passes():
        return None
    by_graph: dict[str, str] = config.get("configurable", {}).get(_CHECKPOINT_MAP, {})
    return by_graph.get(graph_namespace(namespace_of_step))


def task_id(config: RunnableConfig) -> str:
    """Names the step, or the task of the functional API, to the checkpointer."""
    return (step_namespace(config.get("metadata", {})) or "").rpartition(":")[2]


def attempt(config: RunnableConfig) -> int:
    """It counts the step's retries after errors, and not its replays after interrupts."""
    runtime = config.get("configurable", {}).get(_RUNTIME)
    return getattr(getattr(runtime, "execution_info", None), "node_attempt", 1)


def runtime(config: RunnableConfig) -> Any:
    """The graph's Runtime, or None outside a graph."""
    configurable = config.get("configurable")
    return configurable.get(_RUNTIME) if configurable and runtime_probe.passes() else None


def stream_writer(config: RunnableConfig) -> Callable[[Any], None] | None:
    """None if nobody listens. LangGraph's writer is then a function that refers to nothing."""
    writer: Callable[[Any], None] | None = getattr(runtime(config), "stream_writer", None)
    if isinstance(writer, FunctionType) and not (writer.__closure__ or writer.__code__.co_names):
        return None
    return writer


def graph_state(config: RunnableConfig, inputs_of_step: object) -> Any:
    """The state as a ToolNode finds it. A step that `Send` started has a tool call as its input."""
    configurable = config.get("configurable", {})
    match inputs_of_step:
        case {"__type": "tool_call_with_context", "state": state}:
            return state
        case [*_, {"type": "tool_call"}] if configurable.get(_READ_STATE):
            return configurable[_READ_STATE]()
        case [*_, {"type": "tool_call"}] if history_probe.passes():
            read = configurable[_READ]
            return read(list(read.args[1]), True)
    return inputs_of_step


def has_answers_by_id(config: RunnableConfig) -> bool:
    return bool(config.get("configurable", {}).get(_RESUME_MAP))


def drop_unaddressed_answer(config: RunnableConfig) -> None:
    """Use up the answer that `Command(resume=...)` gave without an id."""
    scratchpad = config.get("configurable", {}).get(_SCRATCHPAD)
    if scratchpad is not None and scratchpad_probe.passes():
        scratchpad.get_null_resume(True)


class Scratchpad:
    """Stands in for a step's record of its interrupts and sub-graphs, for one run of a host tool.

    Attributes:
        has_interrupted: Whether the tool itself has raised an interrupt, and not a sub-graph.
    """

    def __init__(
        self,
        answers: Sequence[object],
        answers_by_id: Mapping[str, object],
        first_subgraph: int,
        *,
        is_resuming: bool,
    ) -> None:
        self.has_interrupted = False
        self._answers = list(answers)
        self._answers_by_id = answers_by_id
        self._interrupts = itertools.count()
        self._subgraphs = itertools.count(first_subgraph)
        self._is_resuming = is_resuming

    def put_into(self, config: RunnableConfig) -> RunnableConfig:
        configurable = config.get("configurable", {})
        if _SCRATCHPAD not in configurable or not scratchpad_probe.passes():
            return config
        scratchpad = dataclasses.replace(
            configurable[_SCRATCHPAD],
            interrupt_counter=self._count_interrupt,
            subgraph_counter=self._subgraphs.__next__,
            get_null_resume=lambda consume=False: None,
            resume=self._answers,
        )

        def send(writes: Sequence[tuple[str, object]]) -> None:
            if others := [write for write in writes if write[0] != _RESUME]:
                configurable[_SEND](others)

        own = {
            _SCRATCHPAD: scratchpad,
            _SEND: send,
            _RESUMING: self._is_resuming,
            _RESUME_MAP: self._answers_by_id,
        }
        return {**config, "configurable": configurable | own}

    def _count_interrupt(self) -> int:
        index = next(self._interrupts)
        self.has_interrupted = index >= len(self._answers)
        return index


def is_inside_a_host_tool(config: RunnableConfig) -> bool:
    """It is false again within a graph that the tool runs."""
    counter = getattr(config.get("configurable", {}).get(_SCRATCHPAD), "interrupt_counter", None)
    return isinstance(getattr(counter, "__self__", None), Scratchpad)


def read_messages(config: RunnableConfig) -> tuple[str | None, Sequence[object]]:
    """The name of the graph's channel of messages, and those. None unless it has exactly one."""
    read = config.get("configurable", {}).get(_READ)
    if read is None or not history_probe.passes():
        return None, ()
    channels = read.args[1]
    if "messages" in channels:
        messages = read("messages")
        return ("messages", messages) if isinstance(messages, list) else (None, ())
    values = read([name for name in channels if not name.startswith("__")])
    found = [
        (name, value)
        for name, value in values.items()
        if isinstance(value, list) and value and isinstance(value[-1], BaseMessage)
    ]
    return found[0] if len(found) == 1 else (None, ())


class RawInputTool(BaseTool):
    """A tool whose `_run` gets the model's arguments unvalidated, with the call's id.

    The public `InjectedToolCallId` cannot do this. It needs the arguments validated first, and it
    refuses a plain `tool.invoke({"code": ...})`, which has no id.
    """

    def _to_args_and_kwargs(
        self, tool_input: str | dict[str, Any], tool_call_id: str | None
    ) -> tuple[Any, dict[str, Any]]:
        return (tool_input, tool_call_id), {}


def raw_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[object, str | None]:
    """The model's arguments and the call's id, from what a RawInputTool's `_run` was given."""
    if len(args) == 2:
        return args[0], args[1]
    # LangChain has not called the override, and has passed the input in its usual way.
    return (args[0] if args else kwargs), None
