"""Every private name of LangChain and LangGraph that the integration depends on."""

import sys
from collections.abc import Iterable, Mapping
from importlib import import_module
from types import FunctionType
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph import constants

from agent_sandbox.integrations._probe import Probe, string_literals

_STEP_TAG = "graph:step:"
_NAMESPACE = "langgraph_checkpoint_ns"
_PATH = "langgraph_path"
_PUSH = "__pregel_push"
_ENGINE = "langgraph.pregel"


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


def has_checkpointer(config: RunnableConfig) -> bool:
    if not checkpointer_probe.passes():
        return False
    return bool(config.get("configurable", {}).get(constants.CONFIG_KEY_CHECKPOINTER))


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
