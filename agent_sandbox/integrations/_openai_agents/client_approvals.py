"""A gate's `Ask` as the `needs_approval` of a SandboxAgent's tools.

A session is given a command only after the SDK has stopped asking, so the gate is asked about it
beforehand too.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from agents import ApplyPatchOperation, RunContextWrapper
from agents.sandbox.capabilities import FilesystemToolSet, ShellToolSet
from agents.sandbox.errors import SandboxError
from agents.tool_context import ToolContext

from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.operations import exec_request
from agent_sandbox._gate import Ask, GateRequest
from agent_sandbox.integrations._openai_agents import _client_compat, pauses


class _Approval(NamedTuple):
    """Without a command it is a patch's, and covers each step by which the SDK applies that."""

    session: CallContext
    command: list[str] | None = None


_approval: ContextVar[_Approval | None] = ContextVar("agent_sandbox.openai_approval", default=None)


def covers(session: CallContext, command: list[str] | None = None) -> bool:
    """Whether a person has approved this command, or without one, this write."""
    approval = _approval.get()
    if approval is None or approval.session is not session:
        return False
    return approval.command is None or approval.command == command


def ask_through(tools: ShellToolSet | FilesystemToolSet, session: CallContext) -> None:
    if session.tool.sandbox.gate is None:
        return
    if isinstance(tools, FilesystemToolSet):
        _ask_about_patches(tools.apply_patch, session)
    elif _client_compat.command_probe.passes():
        _ask_about_commands(tools.exec_command, session)


def _ask_about_commands(tool: Any, session: CallContext) -> None:
    own_need = tool.needs_approval
    own_invoke = tool.on_invoke_tool

    async def needs_approval(context: RunContextWrapper[Any], given: object, call_id: str) -> bool:
        if await _holds(own_need, context, given, call_id):
            return True
        try:
            command = _client_compat.command_of(tool, tool.args_model.model_validate(given))
        except (ValueError, SandboxError):
            # The tool tells the model what is wrong with its arguments.
            return False
        env = await tool.session.state.manifest.environment.resolve()
        request = exec_request(command, session.path, env)
        return isinstance(await session.adecide(request), Ask)

    async def invoke(context: ToolContext[Any], arguments: str) -> object:
        approval = None
        if pauses.is_approved(context, arguments):
            try:
                given = tool.args_model.model_validate_json(arguments)
                approval = _Approval(session, _client_compat.command_of(tool, given))
            except (ValueError, SandboxError):
                approval = None
        with _in_force(approval):
            return await own_invoke(context, arguments)

    tool.needs_approval = needs_approval
    tool.on_invoke_tool = invoke


def _ask_about_patches(tool: Any, session: CallContext) -> None:
    own_need = tool.needs_approval
    own_invoke = tool.on_invoke_tool

    async def needs_approval(
        context: RunContextWrapper[Any], operation: ApplyPatchOperation, call_id: str
    ) -> bool:
        if await _holds(own_need, context, operation, call_id):
            return True
        is_removed = operation.type == "delete_file" or operation.move_to is not None
        changes = [("remove" if is_removed else "write", operation.path)]
        if operation.move_to is not None:
            changes.append(("write", operation.move_to))
        for kind, path in changes:
            absolute = str(tool.session.normalize_path(path))
            request = GateRequest(kind, path=absolute, scope=session.path)
            if isinstance(await session.adecide(request), Ask):
                return True
        return False

    async def invoke(context: ToolContext[Any], patch: str) -> object:
        is_approved = context.get_approval_status(tool.name, context.tool_call_id) is True
        with _in_force(_Approval(session) if is_approved else None):
            return await own_invoke(context, patch)

    tool.needs_approval = needs_approval
    tool.on_invoke_tool = invoke


async def _holds(setting: object, *arguments: object) -> bool:
    verdict = setting(*arguments) if callable(setting) else setting
    return bool(await verdict if inspect.isawaitable(verdict) else verdict)


@contextmanager
def _in_force(approval: _Approval | None) -> Iterator[None]:
    token = _approval.set(approval)
    try:
        yield
    finally:
        _approval.reset(token)
