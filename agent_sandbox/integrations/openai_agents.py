"""For the OpenAI Agents SDK: a sandbox tool, a ShellTool executor and a sandbox client."""

import json
from collections.abc import Awaitable, Callable
from typing import Any, Unpack

from agent_sandbox._agents import operations
from agent_sandbox._agents.binding import Approved
from agent_sandbox._agents.model_images import encoded
from agent_sandbox._agents.replies import Reply
from agent_sandbox._agents.tool import Call, CodeTool, TextOptions, made_from
from agent_sandbox._bridge import arun
from agent_sandbox._gate import Ask
from agent_sandbox._policy import Policy
from agent_sandbox.integrations._extras import needs_extra

with needs_extra("openai-agents"):
    from agents import (
        Agent,
        FunctionTool,
        RunContextWrapper,
        ShellCallOutcome,
        ShellCommandOutput,
        ShellCommandRequest,
        ShellResult,
        ToolApprovalItem,
        ToolOutputImage,
        ToolOutputText,
    )
    from agents.tool_context import ToolContext

    from agent_sandbox.integrations import _openai_runs as runs
    from agent_sandbox.integrations._openai_client import SandboxClient

__all__ = ["SandboxClient", "sandbox_tool", "shell_executor"]


@made_from(CodeTool)
def sandbox_tool(core: CodeTool) -> FunctionTool:
    """A tool that runs a model's code, in a separate sandbox for each agent and sub-agent.

    `scope().results` has its Results. docs/tools.md describes the options.
    """

    def is_enabled(context: RunContextWrapper[Any], _: object) -> bool:
        runs.notice_resumption(context)
        return True

    async def needs_approval(context: RunContextWrapper[Any], given: object, call_id: str) -> bool:
        caller, task = runs.identify(context)
        if not isinstance(call := core.read(given, core.binding.visit(caller)), Call):
            return False
        if isinstance(decision := await call.visit.adecide(call.request), Ask):
            return True
        if task is not None:
            task.decisions[call_id, call.request] = decision
        return False

    async def invoke(context: ToolContext[Any], arguments: str) -> object:
        caller, task = runs.identify(context)
        call = core.read(_parsed(arguments), core.binding.visit(caller))
        if isinstance(call, Reply):
            return call.text
        known = task.decisions.pop((context.tool_call_id, call.request), None) if task else None
        decision = known or await call.visit.adecide(call.request)
        if isinstance(decision, Ask) and _is_approved(context, arguments):
            decision = Approved()
        return _output(await call.afinish(decision))

    return FunctionTool(
        name=core.name,
        description=core.description,
        params_json_schema=_strict_schema(core),
        on_invoke_tool=invoke,
        is_enabled=is_enabled,
        needs_approval=needs_approval if core.has_gate else False,
    )


def shell_executor(
    policy: Policy | None = None, **options: Unpack[TextOptions]
) -> Callable[[ShellCommandRequest], Awaitable[ShellResult]]:
    """An `executor` for ShellTool. It shares an agent's sandbox with a tool of equal options."""
    core = CodeTool(policy, **options, images=False, name="shell")

    async def execute(request: ShellCommandRequest) -> ShellResult:
        context, action = request.ctx_wrapper, request.data.action
        visit = core.binding.visit(runs.identify(context)[0])
        approved = context.get_approval_status("shell", request.data.call_id) is True
        seconds = (action.timeout_ms or 0) / 1000
        outputs = []
        for command in action.commands:
            result = await arun(operations.execute(visit, command, seconds, approved=approved))
            reply = await core.presenter.apresent(result, parts=len(action.commands))
            ending = ShellCallOutcome("exit", 1 if result.exit_code is None else result.exit_code)
            if result.status == "timeout":
                ending = ShellCallOutcome("timeout")
            outputs.append(ShellCommandOutput(stdout=reply.text, outcome=ending, command=command))
        return ShellResult(outputs)

    return execute


def _is_approved(context: ToolContext[Any], arguments: str) -> bool:
    """Whether a person approved this very call."""
    call, agent = context.tool_call, context.agent
    if call is None or call.arguments != arguments or not isinstance(agent, Agent):
        return False
    namespace = context.tool_namespace
    item = ToolApprovalItem(agent, call, tool_name=call.name, tool_namespace=namespace)
    return bool(
        context.get_approval_status(
            call.name, call.call_id, tool_namespace=namespace, current_invocation=item
        )
    )


def _parsed(arguments: str) -> object:
    try:
        return json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return None


def _strict_schema(core: CodeTool) -> dict[str, Any]:
    """A strict schema has no optional field, so `language` may be null instead."""
    schema = core.schema().model_json_schema()
    schema["properties"]["language"] = {
        "description": "The language of `code`. null means python.",
        "anyOf": [{"type": "string", "enum": list(core.languages)}, {"type": "null"}],
    }
    return schema


def _output(reply: Reply) -> object:
    if not reply.images:
        return reply.text
    urls = [f"data:{image.mime};base64,{encoded(image)}" for image in reply.images]
    return [ToolOutputText(text=reply.text), *(ToolOutputImage(image_url=url) for url in urls)]
