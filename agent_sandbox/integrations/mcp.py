"""The sandbox's tools as an MCP server on standard input and output."""

import logging
import signal
import threading
from collections.abc import AsyncIterator, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from importlib.metadata import version
from typing import Any, Unpack

from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.calls import Call, Tool
from agent_sandbox._agents.coding_tools import all_tools
from agent_sandbox._agents.lease_requests import store_of
from agent_sandbox._agents.model_images import to_base64
from agent_sandbox._agents.options import ToolOptions
from agent_sandbox._agents.replies import Reply, failure
from agent_sandbox._agents.routing import is_keyed
from agent_sandbox._agents.runs import APPLICATION
from agent_sandbox._agents.scope import ScopeEntry, current_entry, scope, scope_group
from agent_sandbox._agents.tool import CodeTool
from agent_sandbox._bridge import arun, run
from agent_sandbox._config.options import lists_options
from agent_sandbox._errors import InvalidArgumentError, SandboxError
from agent_sandbox._policy import Policy
from agent_sandbox._pool.leases import close_group
from agent_sandbox.integrations._extras import needs_extra

with needs_extra("mcp"):
    from mcp.server import Server
    from mcp.server.stdio import stdio_server

    from agent_sandbox.integrations._mcp import _compat, applying
    from agent_sandbox.integrations._mcp.calls import Calls

__all__ = ["serve_stdio"]

logger = logging.getLogger("agent_sandbox")


# The Server itself is not offered: over HTTP one would serve many clients, from the same sandbox.
@lists_options
def serve_stdio(
    policy: Policy | None = None, **options: Unpack[ToolOptions]
) -> Coroutine[Any, Any, None]:
    """Serve the tool to the MCP client on standard input and output.

    With a `workspace` it serves all the tools of `sandbox_tools`, and `apply_changes`, which asks
    the user before it changes their folder.

    A gate's `Ask` reaches the user by elicitation. If the client lacks that, it is a denial.

    The connection has a sandbox of its own. With a `store`, await this inside `scope(name)`: the
    sandbox is then that conversation's, and a later server goes on where this one stopped.

    Args:
        policy: What the code may use and reach. A scope can narrow it. By default, `Policy()`.
        **options

    Returns:
        A coroutine that serves until the client leaves.

    Raises:
        InvalidArgumentError: If an option is invalid. The coroutine raises it if there is a store,
            and no scope names the conversation.
        FileError: If an input does not exist.
    """
    if options.get("workspace") is None:
        return _serve([CodeTool(policy, **options)])
    return _serve(all_tools(policy, **options))


async def _serve(tools: list[Tool]) -> None:
    async with _connection(tools[0]), stdio_server() as (incoming, outgoing):
        server = _server(tools, current_entry())
        await _compat.serve(server, incoming, outgoing)


def _connection(core: Tool) -> AbstractAsyncContextManager[object]:
    entry = current_entry()
    if store_of(core.config, entry) is None:
        return scope()
    if entry is None or not is_keyed(entry.path):
        raise InvalidArgumentError(
            "A store needs the conversation's name. Await serve_stdio() inside "
            "`with scope(name):`, and outside any scope that has no key."
        )
    return _storing_at_the_end(entry)


@asynccontextmanager
async def _storing_at_the_end(entry: ScopeEntry) -> AsyncIterator[None]:
    """A client closes the server's input, and soon sends SIGTERM. Neither may cut a write short."""
    group = scope_group(entry.path)

    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        run(close_group(group))
        signal.raise_signal(number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    takes_signal = is_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if takes_signal:
        signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        try:
            await arun(close_group(group))
        finally:
            if takes_signal:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _server(tools: list[Tool], connection: ScopeEntry | None) -> Server[Any]:
    calls = Calls()
    changes = applying.Applying()
    config = tools[0].config
    by_name = {tool.name: tool for tool in tools}
    # The server has one connection, and so one scope for all of its life.
    definitions = [_definition(tool) for tool in tools]
    if config.sandbox.workspace is not None:
        definitions.append(applying.DEFINITION)
    names = [definition["name"] for definition in definitions]

    def list_tools() -> _compat.Json:
        return {"tools": definitions}

    async def call_tool(
        name: str, arguments: _compat.Json, request: _compat.Request
    ) -> _compat.Json | _compat.InputRequired:
        if name not in names:
            only = "only tool here is" if len(names) == 1 else "tools here are"
            raise _compat.invalid_params(f"The {only} {', '.join(names)}.")
        if name not in by_name:
            return await _apply(changes, CallContext(config, APPLICATION, connection), request)
        call = by_name[name].parse(arguments, APPLICATION, connection)
        reply = call if isinstance(call, Reply) else await _reply(calls, call, request)
        if not isinstance(reply, Reply):
            return reply
        images = [
            {"type": "image", "data": to_base64(image), "mimeType": image.mime}
            for image in reply.images
        ]
        text = {"type": "text", "text": reply.text}
        return {"content": [text, *images], "isError": not reply.result.ok}

    return _compat.new_server("agent-sandbox", version("agent-microvm"), list_tools, call_tool)


def _definition(tool: Tool) -> _compat.Json:
    schema = tool.schema().model_json_schema()
    return {"name": tool.name, "description": tool.describe(), "inputSchema": schema}


async def _apply(
    changes: applying.Applying, context: CallContext, request: _compat.Request
) -> _compat.Json | _compat.InputRequired:
    try:
        outcome = await changes.carry_out(context, request)
    except SandboxError as error:
        text = f"Nothing was applied. {error}"
        return {"content": [{"type": "text", "text": text}], "isError": True}
    if isinstance(outcome, str):
        return {"content": [{"type": "text", "text": outcome}], "isError": False}
    return outcome


async def _reply(
    calls: Calls, call: Call, request: _compat.Request
) -> Reply | _compat.InputRequired:
    try:
        return await calls.carry_out(call, request)
    except SandboxError as error:
        # The SDK would hide the remedy from the client, and few people read a server's log.
        logger.error("%s", error)
        return failure(type(error).__name__, f"The code did not run. {error}")
