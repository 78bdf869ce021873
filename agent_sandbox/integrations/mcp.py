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
    from mcp.server import Server
    from mcp.server.stdio import stdio_server

    from agent_sandbox.integrations._mcp import _compat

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
        await _compat.serve(server, incoming, outgoing)


def _server(core: CodeTool, connection: ScopeEntry | None) -> Server[Any]:
    def list_tools() -> _compat.Json:
        schema = core.schema().model_json_schema()
        tool = {"name": core.name, "description": core.description, "inputSchema": schema}
        return {"tools": [tool]}

    async def call_tool(name: str, arguments: _compat.Json) -> _compat.Json:
        if name != core.name:
            raise _compat.invalid_params(f"The only tool here is {core.name}.")
        reply = await _reply(core, arguments, connection)
        images = [
            {"type": "image", "data": to_base64(image), "mimeType": image.mime}
            for image in reply.images
        ]
        text = {"type": "text", "text": reply.text}
        return {"content": [text, *images], "isError": not reply.result.ok}

    return _compat.new_server("agent-sandbox", version("agent-microvm"), list_tools, call_tool)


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
