"""The sandbox tool as an MCP server on standard input and output."""

import logging
from importlib.metadata import version
from typing import Any

from agent_sandbox._agents import model_images
from agent_sandbox._agents.replies import Reply, failure
from agent_sandbox._agents.runs import APPLICATION
from agent_sandbox._agents.scope import Turn, current_turn, scope
from agent_sandbox._agents.tool import CodeTool, made_from
from agent_sandbox._errors import SandboxError
from agent_sandbox.integrations._extras import needs_extra

with needs_extra("mcp"):
    from mcp import MCPError, types
    from mcp.server import Server
    from mcp.server.stdio import stdio_server

__all__ = ["serve_stdio"]

logger = logging.getLogger("agent_sandbox")


# The Server itself is not offered: over HTTP one would serve many clients, from the same sandbox.
@made_from(CodeTool)
async def serve_stdio(core: CodeTool) -> None:
    """Serve the tool to the client on standard input and output, until it leaves.

    The connection has a sandbox of its own. docs/tools.md describes the options.
    """
    async with scope(), stdio_server() as (incoming, outgoing):
        server = _server(core, current_turn())
        await server.run(incoming, outgoing, server.create_initialization_options())


def _server(core: CodeTool, connection: Turn | None) -> Server[Any]:
    async def list_tools(_: object, __: object) -> types.ListToolsResult:
        schema = core.schema().model_json_schema()
        tool = types.Tool(name=core.name, description=core.description, input_schema=schema)
        return types.ListToolsResult(tools=[tool])

    async def call_tool(_: object, request: types.CallToolRequestParams) -> types.CallToolResult:
        if request.name != core.name:
            raise MCPError(types.INVALID_PARAMS, f"The only tool here is {core.name}.")
        reply = await _reply(core, request.arguments or {}, connection)
        images = [
            types.ImageContent(type="image", data=model_images.encoded(image), mime_type=image.mime)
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


async def _reply(core: CodeTool, arguments: object, connection: Turn | None) -> Reply:
    call = core.read(arguments, core.binding.visit(APPLICATION, connection))
    if isinstance(call, Reply):
        return call
    try:
        return await call.afinish(await call.visit.adecide(call.request))
    except SandboxError as error:  # the SDK would hide the remedy, and few read a server's log
        logger.error("%s", error)
        return failure(type(error).__name__, f"The code did not run. {error}")
