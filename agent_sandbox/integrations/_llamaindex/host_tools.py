"""LlamaIndex's own tools, as host tools."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, get_type_hints

from llama_index.core.tools import AsyncBaseTool, BaseTool, FunctionTool, ToolOutput
from llama_index.core.tools.types import DefaultToolFnSchema
from pydantic import BaseModel, PydanticUserError, TypeAdapter, create_model

from agent_sandbox._errors import InvalidArgumentError, ToolError
from agent_sandbox._host_tools.checks import model_check
from agent_sandbox._host_tools.definition import Arguments, HostTool, Invocation
from agent_sandbox._host_tools.type_names import parameters_of
from agent_sandbox.integrations._llamaindex import _compat, tool_values
from agent_sandbox.integrations._llamaindex.runs import step_context

_ANY: TypeAdapter[Any] = TypeAdapter(Any)


def from_tool(tool: object) -> HostTool:
    if not isinstance(tool, BaseTool):
        raise InvalidArgumentError(
            f"A {type(tool).__name__} is not a tool. Pass a tool spec's `to_tool_list()`, or a "
            "function that runs the agent or the query engine."
        )
    name = tool.metadata.name
    if not name:
        raise InvalidArgumentError(f"Give this {type(tool).__name__} a name in its metadata.")
    try:
        model = tool.metadata.fn_schema or DefaultToolFnSchema
        fixed = _fixed_names(tool)
        model = _with_optional(model, fixed)
        parameters = parameters_of(model.model_json_schema())
    except PydanticUserError as error:
        raise InvalidArgumentError(f"The tool {name} has no JSON Schema: {error.message}") from None
    wrapped = _Tool(tool, model)
    return HostTool(
        name=name,
        description=_without_signature(name, tool.metadata.description or ""),
        parameters=tuple(parameter for parameter in parameters if parameter.name not in fixed),
        returns=tool_values.type_name(tool),
        check=model_check(model),
        call=None if _is_only_async(tool) else wrapped.call,
        acall=None if _is_only_blocking(tool) else wrapped.acall,
    )


class _Tool:
    def __init__(self, tool: BaseTool, model: type[BaseModel]) -> None:
        self._tool: Any = tool
        self._typed = _typed_names(tool, model)

    def call(self, invocation: Invocation) -> object:
        keywords = self._keywords(invocation)
        with _own_waiters(invocation):
            if isinstance(self._tool, AsyncBaseTool) or keywords.keys() != {"input"}:
                output: ToolOutput = self._tool(**keywords)
            else:
                output = self._tool(keywords["input"])
        return tool_values.value_of(self._tool, output)

    async def acall(self, invocation: Invocation) -> object:
        with _own_waiters(invocation):
            output = await self._tool.acall(**self._keywords(invocation))
        return tool_values.value_of(self._tool, output)

    def _keywords(self, invocation: Invocation) -> Arguments:
        """An agent passes plain values, so only a function that names a model gets that model."""
        keywords = {
            name: value if name in self._typed else _plain(value)
            for name, value in invocation.arguments.items()
        }
        if isinstance(self._tool, FunctionTool) and self._tool.ctx_param_name is not None:
            ctx = step_context() or self._tool.partial_params.get(self._tool.ctx_param_name)
            if ctx is None:
                raise ToolError("it needs a Context, and no LlamaIndex workflow is running here")
            keywords[self._tool.ctx_param_name] = ctx
        return keywords


@contextmanager
def _own_waiters(invocation: Invocation) -> Iterator[None]:
    """A step's waiters stay answered until it ends, and would answer the tool's next call too."""
    if step_context() is None or not _compat.own_questions_probe.passes():
        yield
        return
    asked: list[_compat.Waiting] = invocation.kept.setdefault("asked", [])
    answers = {
        waiting.waiter_id: answer
        for waiting, answer in zip(asked, invocation.answers, strict=False)
        if waiting.is_answered_by(answer)
    }
    with _compat.only_these_answers(answers, asked.append):
        yield


def _plain(value: object) -> object:
    return _ANY.dump_python(value, by_alias=True, exclude_unset=True)


def _fixed_names(tool: BaseTool) -> set[str]:
    """The host gives these, though LlamaIndex would let a caller override `partial_params`."""
    if not isinstance(tool, FunctionTool):
        return set()
    return set(filter(None, [*tool.partial_params, tool.ctx_param_name]))


def _with_optional(model: type[BaseModel], names: set[str]) -> type[BaseModel]:
    fields: dict[str, Any] = dict.fromkeys(names & model.model_fields.keys(), (Any, None))
    return create_model(model.__name__, __base__=model, **fields) if fields else model


def _typed_names(tool: BaseTool, model: type[BaseModel]) -> set[str]:
    if not isinstance(tool, FunctionTool):
        return set()
    try:
        hints = get_type_hints(tool.real_fn)
    except (NameError, TypeError):
        return set()
    fields = model.model_fields.items()
    return {name for name, field in fields if hints.get(name) == field.annotation}


def _without_signature(name: str, description: str) -> str:
    """A generated description starts with the signature, which the listing has already."""
    return inspect.cleandoc(re.sub(rf"\A{re.escape(name)}\(.*\n?", "", description))


def _is_only_async(tool: BaseTool) -> bool:
    return isinstance(tool, FunctionTool) and inspect.iscoroutinefunction(tool.real_fn)


def _is_only_blocking(tool: BaseTool) -> bool:
    """Its async form would use a thread of the loop's, where it runs on unseen if cancelled."""
    if type(tool) is FunctionTool:
        return _compat.runs_in_executor(tool.async_fn)
    return not isinstance(tool, AsyncBaseTool)
