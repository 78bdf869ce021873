"""The arguments that LangGraph gives a tool, and that a model's code must never set."""

import inspect
import uuid
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool, InjectedToolArg, InjectedToolCallId
from langchain_core.tools.base import get_all_basemodel_annotations

from agent_sandbox._errors import InvalidArgumentError, ToolError
from agent_sandbox.integrations._langchain import _compat, runs


class _Unavailable(Exception):
    """Its text names what the caller does not have."""


class Injection:
    """One tool's injected arguments.

    Attributes:
        names: Those of all of them.
        needs_call_id: Whether LangChain gives the tool the id of its call.
    """

    def __init__(self, tool: BaseTool, function: Callable[..., Any]) -> None:
        self.names: set[str] = set()
        self.needs_call_id = False
        self._sources: dict[str, Callable[[], object]] = {}
        self._required = _required_names(tool, function)
        for name, annotation in _annotations(tool, function).items():
            self._add(tool, name, _markers(annotation))

    def arguments(self) -> dict[str, object]:
        """Their values for a call that is made here."""
        values = {}
        for name, source in self._sources.items():
            try:
                values[name] = source()
            except _Unavailable as missing:
                if name in self._required:
                    raise ToolError(f"it needs {missing}, and this call has none") from None
        return values

    def _add(self, tool: BaseTool, name: str, markers: list[object]) -> None:
        # Early releases of LangChain and LangGraph each have classes of these names.
        kinds = {base.__name__: marker for marker in markers for base in _class(marker).__mro__}
        if not kinds.keys() & {"ToolRuntime", InjectedToolArg.__name__}:
            return
        self.names.add(name)
        if InjectedToolCallId.__name__ in kinds:
            self.needs_call_id = True
        elif "InjectedState" in kinds:
            self._sources[name] = partial(_state, getattr(kinds["InjectedState"], "field", None))
        elif "InjectedStore" in kinds:
            self._sources[name] = _store
        elif "ToolRuntime" in kinds or name == "runtime":
            self._sources[name] = _tool_runtime
        elif name in self._required:
            raise InvalidArgumentError(
                f"Nothing here can inject `{name}` into the tool {tool.name}. Give it a default, "
                "or read it from the tool's config or ToolRuntime."
            )


def new_call_id() -> str:
    return f"host-{uuid.uuid4().hex}"


def _annotations(tool: BaseTool, function: Callable[..., Any]) -> dict[str, Any]:
    try:
        annotations = get_type_hints(function, include_extras=True)
    except (NameError, TypeError):
        annotations = {}
    annotations.pop("return", None)
    if not isinstance(tool.args_schema, dict):
        for name, annotation in get_all_basemodel_annotations(tool.get_input_schema()).items():
            # The function may mark an argument that a schema of the application's does not.
            annotations[name] = Annotated[annotation, *_markers(annotations.get(name))]
    return annotations


def _required_names(tool: BaseTool, function: Callable[..., Any]) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    names = {parameter.name for parameter in parameters if parameter.default is parameter.empty}
    schema_fields = getattr(tool.args_schema, "model_fields", {})
    optional = {name for name, field in schema_fields.items() if not field.is_required()}
    return (names | schema_fields.keys()) - optional


def _markers(annotation: object) -> list[object]:
    """The type itself, each member of a union, and what `Annotated` adds to those."""
    origin = get_origin(annotation)
    if origin in (Annotated, Union, UnionType):
        return [marker for part in get_args(annotation) for marker in _markers(part)]
    return [origin or annotation]


def _class(marker: object) -> type:
    return marker if isinstance(marker, type) else type(marker)


def _state(field: str | None) -> object:
    step = runs.identify().step
    if step is None:
        raise _Unavailable("a graph's state")
    state = _compat.graph_state(ensure_config(), step.inputs)
    if not field:
        return state
    if isinstance(state, list):
        state = {"messages": state}
    try:
        return state[field] if isinstance(state, Mapping) else getattr(state, field)
    except (KeyError, AttributeError):
        raise _Unavailable(f"`{field}` in a graph's state") from None


def _store() -> object:
    store = getattr(_compat.runtime(ensure_config()), "store", None)
    if store is None:
        raise _Unavailable("a graph's store")
    return store


def _tool_runtime() -> object:
    # This loads LangGraph's prebuilt agents, which most tools do not need.
    from langchain.tools import ToolRuntime

    config = ensure_config()
    runtime = _compat.runtime(config)
    if runtime is None:
        raise _Unavailable("a graph's runtime")
    names = [field.name for field in fields(ToolRuntime)]
    shared = {name: getattr(runtime, name) for name in names if hasattr(runtime, name)}
    own: dict[str, Any] = {"state": _state(None), "config": config, "tool_call_id": new_call_id()}
    return ToolRuntime(**(shared | own))
