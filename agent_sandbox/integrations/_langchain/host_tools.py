"""Makes a host tool of one of LangChain's tools."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any, get_args, get_type_hints

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, StructuredTool, Tool, ToolException
from langgraph.types import Command
from pydantic import BaseModel, PydanticUserError

from agent_sandbox._errors import InvalidArgumentError, ToolError
from agent_sandbox._host_tools.checks import Check, model_check, schema_check
from agent_sandbox._host_tools.definition import Arguments, HostTool, Invocation
from agent_sandbox._host_tools.functions import return_type
from agent_sandbox._host_tools.type_names import name_of_annotation, parameters_of
from agent_sandbox.integrations._langchain.injection import Injection, new_call_id
from agent_sandbox.integrations._langchain.interrupts import isolated

_ONE_STRING = {"properties": {"tool_input": {"type": "string"}}, "required": ["tool_input"]}
# LangChain fills these in itself, if the function has them.
_RESERVED = {"config", "callbacks", "run_manager"}
_MCP_RESULT = "structured_content"
# With these, LangChain neither turns a failure into a result nor drops an artifact.
_RAW = {"handle_tool_error": False, "handle_validation_error": False, "response_format": "content"}


def from_tool(tool: object) -> HostTool:
    if not isinstance(tool, BaseTool):
        raise InvalidArgumentError(
            f"A {type(tool).__name__} is not a tool. Pass a toolkit's `get_tools()`, or call an "
            "agent from a function."
        )
    wrapped = _Tool(tool)
    if isinstance(tool, StructuredTool | Tool) and (tool.func or tool.coroutine):
        is_blocking = tool.func is not None
        is_async = tool.coroutine is not None
    else:
        is_blocking = True
        is_async = type(tool)._arun is not BaseTool._arun
    parameters = parameters_of(wrapped.schema)
    host_tool = HostTool(
        name=tool.name,
        description=tool.description,
        parameters=tuple(each for each in parameters if each.name not in wrapped.hidden),
        returns=_returns(tool),
        check=wrapped.check,
        call=wrapped.call if is_blocking else None,
        acall=wrapped.acall if is_async else None,
        takes_other_keywords=bool(wrapped.schema.get("additionalProperties")),
    )
    return isolated(host_tool)


class _Tool:
    def __init__(self, tool: BaseTool) -> None:
        self._tool = tool
        self._injection = Injection(tool, _function_of(tool))
        self.schema, self._check = _schema_and_check(tool, self._injection.names)
        self.hidden = self._injection.names | (_RESERVED - self.schema.get("properties", {}).keys())

    def check(self, arguments: Arguments) -> Arguments:
        if forbidden := self.hidden & arguments.keys():
            raise ToolError(f"it takes no argument {min(forbidden)!r}")
        return self._check(arguments)

    def call(self, invocation: Invocation) -> object:
        returned: list[object] = []
        with self._masking_errors():
            returned.append(self._raw_tool(returned).invoke(self._input(invocation)))
        return self._value(returned[0])

    async def acall(self, invocation: Invocation) -> object:
        returned: list[object] = []
        with self._masking_errors():
            returned.append(await self._raw_tool(returned).ainvoke(self._input(invocation)))
        return self._value(returned[0])

    def _input(self, invocation: Invocation) -> Any:
        arguments = invocation.arguments | self._injection.arguments()
        call_id = new_call_id() if self._injection.needs_call_id else None
        # Bare arguments could pass for a whole call, with other arguments than the gate has seen.
        return {"type": "tool_call", "name": self._tool.name, "args": arguments, "id": call_id}

    def _raw_tool(self, returned: list[object]) -> BaseTool:
        """A copy with other settings. It runs the original's methods, so their state is kept."""
        tool = self._tool
        raw = tool.model_copy(update=_RAW)
        vars(raw).update(_run=tool._run, _arun=tool._arun)
        if not self._injection.needs_call_id:
            return raw

        # LangChain turns the result of a call that has an id into text.
        @wraps(tool._run)
        def run(*args: Any, **kwargs: Any) -> object:
            returned.append(tool._run(*args, **kwargs))
            return returned[0]

        @wraps(tool._arun)
        async def arun(*args: Any, **kwargs: Any) -> object:
            returned.append(await tool._arun(*args, **kwargs))
            return returned[0]

        vars(raw).update(_run=run, _arun=arun)
        return raw

    @contextmanager
    def _masking_errors(self) -> Iterator[None]:
        """The application may have chosen other words for a model than the exception's own."""
        try:
            yield
        except ToolException as error:
            handler = self._tool.handle_tool_error
            words = handler(error) if callable(handler) else handler
            raise ToolError(str(_text(words) if words and words is not True else error)) from error

    def _value(self, returned: Any) -> object:
        artifact = None
        if self._tool.response_format == "content_and_artifact":
            returned, artifact = returned
        if isinstance(returned, Command):
            returned = _only_message(returned)
        if isinstance(returned, ToolMessage):
            if returned.status == "error":
                raise ToolError(returned.text)
            artifact = returned.artifact
            returned = _text(returned.content)
        if isinstance(artifact, dict) and artifact.keys() == {_MCP_RESULT}:
            return artifact[_MCP_RESULT]
        if artifact is not None:
            return artifact
        return returned if self._tool.response_format == "content" else _text(returned)


def _function_of(tool: BaseTool) -> Callable[..., Any]:
    return getattr(tool, "func", None) or getattr(tool, "coroutine", None) or tool._run


def _schema_and_check(tool: BaseTool, injected: set[str]) -> tuple[Mapping[str, Any], Check]:
    given: Any = tool.tool_call_schema
    if isinstance(tool, Tool) and tool.args_schema is None:
        given = _ONE_STRING
    if isinstance(given, type) and issubclass(given, BaseModel):
        try:
            schema = given.model_json_schema()
        except PydanticUserError:
            raise InvalidArgumentError(
                f"The code cannot call {tool.name}: it passes only JSON values and bytes."
            ) from None
        if injected.isdisjoint(given.model_fields):
            return schema, model_check(given)
    else:
        schema = given if isinstance(given, dict) else given.schema()
    required = [name for name in schema.get("required", ()) if name not in injected]
    schema = {**schema, "required": required}
    return schema, schema_check(schema)


def _returns(tool: BaseTool) -> str:
    function = _function_of(tool)
    if tool.response_format == "content":
        name = return_type(function)
    else:
        try:
            name = name_of_annotation(get_args(get_type_hints(function)["return"])[1])
        except (NameError, TypeError, LookupError):
            return ""
    # The code gets what is inside these, and nothing says what that is.
    is_wrapper = any(word in name for word in ("Command", "tool_call_id", _MCP_RESULT))
    return "" if is_wrapper or name == "Any" else name


def _only_message(command: Command[Any]) -> ToolMessage:
    update = command.update if isinstance(command.update, Mapping) else {}
    if not (command.goto or command.graph or command.resume) and update.keys() == {"messages"}:
        match update["messages"]:
            case [ToolMessage() as message]:
                return message
    raise ToolError(
        "it has run, but its Command was not applied: only a call by the model can change the graph"
    )


def _text(content: object) -> object:
    """Blocks that are all text become one string."""
    if not isinstance(content, list):
        return content
    if all(isinstance(block, dict) and block.get("type") == "text" for block in content):
        return "\n".join(block["text"] for block in content)
    return content
