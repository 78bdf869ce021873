"""Every private name of LangChain and LangGraph that the integration depends on."""

import sys
from collections.abc import Iterable, Mapping, Sequence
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
