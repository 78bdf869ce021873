"""One server for both major versions of the MCP SDK. Many applications are held to the first.

Their models name fields differently, so replies are given in the protocol's own JSON.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Self

import mcp
from mcp import types
from mcp.server import Server

Json = dict[str, Any]
ListTools = Callable[[], Json]
CallTool = Callable[[str, Json], Awaitable[Json]]

_IS_VERSION_1 = not hasattr(mcp, "MCPError")


def invalid_params(message: str) -> Exception:
    if _IS_VERSION_1:
        error = types.ErrorData(code=types.INVALID_PARAMS, message=message)
        exception: Exception = vars(mcp)["McpError"](error)
        return exception
    return mcp.MCPError(types.INVALID_PARAMS, message)


def new_server(name: str, version: str, list_tools: ListTools, call_tool: CallTool) -> Server[Any]:
    async def on_list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult.model_validate(list_tools())

    async def on_call_tool(_: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        reply = await call_tool(params.name, params.arguments or {})
        return types.CallToolResult.model_validate(reply)

    if not _IS_VERSION_1:
        return Server(name, version=version, on_list_tools=on_list_tools, on_call_tool=on_call_tool)
    # Its decorators would check the arguments themselves, and turn a protocol error into a result.
    server = Server(name, version=version)
    handlers = vars(server)["request_handlers"]
    handlers[types.ListToolsRequest] = on_list_tools
    handlers[types.CallToolRequest] = lambda request: on_call_tool(None, request.params)
    return server


async def serve(server: Server[Any], incoming: Any, outgoing: Any) -> None:
    """Serve until the client leaves. That cancels its calls, which version 1 would wait for."""
    options = server.create_initialization_options()
    if not _IS_VERSION_1:
        await server.run(incoming, outgoing, options)
        return
    watched: Any = _WatchedStream(incoming)
    async with asyncio.TaskGroup() as tasks:
        serving = tasks.create_task(server.run(watched, outgoing, options))
        await watched.closed.wait()
        serving.cancel()


class _WatchedStream:
    """The client's messages. The SDK closes this stream when they end, or when it stops."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.closed = asyncio.Event()

    def __aiter__(self) -> Any:
        return aiter(self._stream)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.closed.set()
        await self._stream.aclose()
