"""The sandbox tool as an MCP server on standard input and output."""

import logging
from collections.abc import Coroutine
from importlib.metadata import version
from typing import Any, Unpack

from agent_sandbox._agents.model_images import to_base64
from agent_sandbox._agents.options import ToolOptions
from agent_sandbox._agents.replies import Reply, failure
from agent_sandbox._agents.runs import APPLICATION
from agent_sandbox._agents.scope import ScopeEntry, current_entry, scope
from agent_sandbox._agents.tool import CodeTool
from agent_sandbox._config.options import lists_options
from agent_sandbox._errors import SandboxError
from agent_sandbox._policy import Policy
from agent_sandbox.integrations._extras import needs_extra

with needs_extra("mcp"):
    from mcp import MCPError, types
    from mcp.server import Server
    from mcp.server.stdio import stdio_server

__all__ = ["serve_stdio"]

logger = logging.getLogger("agent_sandbox")


# The Server itself is not offered: over HTTP one would serve many clients, from the same sandbox.
@lists_options
def serve_stdio(
    policy: Policy | None = None, **options: Unpack[ToolOptions]
) -> Coroutine[Any, Any, None]:
    """Serve the tool to the MCP client on standard input and output.

    The connection has a sandbox of its own.

    Args:
        policy: What the code may use and reach. A scope can narrow it. By default, `Policy()`.
        **options

    Returns:
        A coroutine that serves until the client leaves.

    Raises:
        InvalidArgumentError: If an option is invalid.
        FileError: If an input does not exist.
    """
    return _serve(CodeTool(policy, **options))


async def _serve(core: CodeTool) -> None:
    async with scope(), stdio_server() as (incoming, outgoing):
        server = _server(core, current_entry())
        await server.run(incoming, outgoing, server.create_initialization_options())


def _server(core: CodeTool, connection: ScopeEntry | None) -> Server[Any]:
    async def list_tools(_: object, __: object) -> types.ListToolsResult:
        schema = core.schema().model_json_schema()
        tool = types.Tool(name=core.name, description=core.description, input_schema=schema)
        return types.ListToolsResult(tools=[tool])

    async def call_tool(_: object, request: types.CallToolRequestParams) -> types.CallToolResult:
        if request.name != core.name:
            raise MCPError(types.INVALID_PARAMS, f"The only tool here is {core.name}.")
        reply = await _reply(core, request.arguments or {}, connection)
        images = [
            types.ImageContent(type="image", data=to_base64(image), mime_type=image.mime)
            for image in reply.images
        ]
        text = types.TextContent(type="text", text=reply.text)
        return types.CallToolResult(content=[text, *images], is_error=not reply.result.ok)

    return Server(
        "agent-sandbox",
        version=version("agent-microvm"),
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


async def _reply(core: CodeTool, arguments: object, connection: ScopeEntry | None) -> Reply:
    call = core.parse(arguments, APPLICATION, connection)
    if isinstance(call, Reply):
        return call
    try:
        return await call.afinish(await call.adecide())
    except SandboxError as error:
        # The SDK would hide the remedy from the client, and few people read a server's log.
        logger.error("%s", error)
        return failure(type(error).__name__, f"The code did not run. {error}")
