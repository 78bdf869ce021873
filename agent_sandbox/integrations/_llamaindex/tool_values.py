"""What the code gets of a LlamaIndex tool's output, and the name of that value's type."""

import inspect
import re
from typing import Any

from llama_index.core.agent.workflow import AgentOutput
from llama_index.core.base.response.schema import PydanticResponse, Response, StreamingResponse
from llama_index.core.schema import BaseNode, NodeWithScore
from llama_index.core.tools import (
    BaseTool,
    FunctionTool,
    QueryEngineTool,
    RetrieverTool,
    ToolOutput,
)

from agent_sandbox._errors import ToolError
from agent_sandbox._host_tools.functions import return_type
from agent_sandbox.integrations._llamaindex import _compat

_NODES = 'list[{"text": str, "score": float | None, "metadata": dict}]'
_CONVERTED = re.compile(r"\b(llama_index|mcp|mcp_types)\.")


def type_name(tool: BaseTool) -> str:
    if isinstance(tool, QueryEngineTool):
        return "str"
    if isinstance(tool, RetrieverTool):
        return _NODES
    if not isinstance(tool, FunctionTool) or _compat.has_callback(tool):
        return ""
    annotation = inspect.signature(tool.real_fn).return_annotation
    return "" if _CONVERTED.search(repr(annotation)) else return_type(tool.real_fn)


def value_of(tool: BaseTool, output: ToolOutput) -> object:
    """Raises ToolError for a failure that LlamaIndex would give to a model as text."""
    raw = output.raw_output
    if output.is_error:
        raise ToolError(output.content)
    if _is_mcp_result(raw):
        raw = _of_mcp(raw)
    if isinstance(tool, QueryEngineTool):
        return output.content
    if not isinstance(tool, FunctionTool):
        return output.content if output.raw_output is None else _converted(raw)
    # A callback that replaced the content may have done so to hide a part of the value.
    if _compat.has_callback(tool) and output.content != str(output.raw_output):
        return output.content
    return _converted(raw)


def _converted(value: object) -> object:
    if isinstance(value, ToolOutput):
        if value.is_error:
            raise ToolError(value.content)
        return value.content if value.raw_output is None else _converted(value.raw_output)
    if isinstance(value, AgentOutput):
        return value.structured_response or str(value)
    if isinstance(value, PydanticResponse):
        return value.response
    if isinstance(value, Response | StreamingResponse):
        return str(value)
    if isinstance(value, BaseNode | NodeWithScore):
        return _of_node(value)
    if isinstance(value, list) and value and isinstance(value[0], BaseNode | NodeWithScore):
        return list(map(_converted, value))
    return value


def _of_node(given: BaseNode | NodeWithScore) -> dict[str, object]:
    """The code is a model's, so it gets only the metadata that a model may read."""
    node = given.node if isinstance(given, NodeWithScore) else given
    hidden = node.excluded_llm_metadata_keys
    return {
        "text": node.get_content(),
        "score": given.score if isinstance(given, NodeWithScore) else None,
        "metadata": {key: value for key, value in node.metadata.items() if key not in hidden},
    }


def _is_mcp_result(value: object) -> bool:
    """The MCP SDK is not imported, since this extra does not install it."""
    kind = type(value)
    return kind.__name__ == "CallToolResult" and kind.__module__.startswith("mcp")


def _of_mcp(result: Any) -> object:
    # The protocol's own names are the same in each version of the SDK.
    fields = result.model_dump(by_alias=True, exclude_none=False)
    blocks = fields["content"]
    text = "\n".join(block["text"] for block in blocks if block["type"] == "text")
    if fields.get("isError"):
        raise ToolError(text or "it failed")
    if fields.get("structuredContent") is not None:
        return fields["structuredContent"]
    return text if all(block["type"] == "text" for block in blocks) else blocks
