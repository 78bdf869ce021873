"""An MCP tool's real result. The SDK returns only its text, and a failure's text just the same.

The server's `custom_data_extractor` is the one place that is shown the rest.
"""

from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from typing import Any

from agents import FunctionTool
from agents.mcp import MCPToolCustomDataContext

from agent_sandbox._errors import InvalidArgumentError, ToolError
from agent_sandbox._host_tools.type_names import name_of_schema
from agent_sandbox.integrations._openai_agents import _compat

_seen: ContextVar[list[MCPToolCustomDataContext]] = ContextVar("agent_sandbox.mcp_results")


class McpResults:
    def __init__(self, tool: FunctionTool) -> None:
        source = _compat.mcp_source(tool)
        if source is None:
            raise InvalidArgumentError(
                f"The MCP tool {tool.name} does not lead to its server, so its failures could not "
                "be told from its results. Pass it as MCPUtil made it."
            )
        self._server: Any = source[0]
        schema = source[1].model_dump(by_alias=True).get("outputSchema") or {}
        # Structured content is an object, so servers put any other value under this one key.
        self._is_wrapped = list(schema.get("properties", ())) == ["result"]
        shown = schema["properties"]["result"] if self._is_wrapped else schema
        self.type = name_of_schema(shown, schema) if schema else ""

    async def value_of(self, call: Callable[[], Awaitable[object]]) -> object:
        extractor = getattr(self._server, "custom_data_extractor", None)
        if not isinstance(extractor, _Observer):
            self._server.custom_data_extractor = _Observer(extractor)
        seen: list[MCPToolCustomDataContext] = []
        token = _seen.set(seen)
        try:
            output = await call()
        finally:
            _seen.reset(token)
        if not seen:
            raise ToolError("it was called, but whether it succeeded is not known")
        content = _content(output)
        if seen[-1].is_error:
            raise ToolError(str(content))
        structured = seen[-1].structured_content
        if structured is None:
            return content
        return structured.get("result") if self._is_wrapped else dict(structured)


class _Observer:
    """It changes nothing for the server's other callers."""

    def __init__(self, extractor: Callable[[MCPToolCustomDataContext], object] | None) -> None:
        self._extractor = extractor

    def __call__(self, result: MCPToolCustomDataContext) -> object:
        _seen.get([]).append(result)
        return None if self._extractor is None else self._extractor(result)


def _content(output: object) -> object:
    if isinstance(output, list):
        return [_content(part) for part in output] or None
    if isinstance(output, Mapping) and output.get("type") == "text":
        return output["text"]
    return output
