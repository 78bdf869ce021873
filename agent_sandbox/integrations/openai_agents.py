"""For the OpenAI Agents SDK: a sandbox tool, a ShellTool executor and a sandbox client."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, Unpack

from agent_sandbox._agents import operations
from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.model_images import to_base64
from agent_sandbox._agents.options import TextOptions, ToolOptions
from agent_sandbox._agents.replies import Reply
from agent_sandbox._agents.tool import Call, CodeTool
from agent_sandbox._agents.tool_config import ToolConfig
from agent_sandbox._bridge import arun
from agent_sandbox._config.options import lists_options, reject_unknown
from agent_sandbox._gate import Approved, Ask
from agent_sandbox._policy import Policy
from agent_sandbox._result import Result
from agent_sandbox.integrations import _sharing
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

    from agent_sandbox.integrations._openai_agents import _compat, history, runs
    from agent_sandbox.integrations._openai_agents.client import SandboxClient

__all__ = ["SandboxClient", "sandbox_tool", "shell_executor"]


@lists_options
def sandbox_tool(policy: Policy | None = None, **options: Unpack[ToolOptions]) -> FunctionTool:
    """Make a tool that runs a model's code, in a separate sandbox for each agent and sub-agent.

    Args:
        policy: What the code may use and reach. A scope can narrow it. By default, `Policy()`.
        **options

    Returns:
        The tool. To see its `Result`s, run the agent in a `scope()` and read `Scope.results`.

    Raises:
        InvalidArgumentError: If an option is invalid.
        FileError: If an input does not exist.
    """
    core = CodeTool(policy, **options)
    _sharing.register(core.config)

    def is_enabled(context: RunContextWrapper[Any], _: object) -> bool:
        runs.track_if_resumed(context)
        return True

    async def needs_approval(context: RunContextWrapper[Any], given: object, call_id: str) -> bool:
        caller, task = runs.identify(context)
        call = core.parse(given, caller)
        if not isinstance(call, Call):
            return False
        decision = await call.adecide()
        if isinstance(decision, Ask):
            return True
        if task is not None:
            task.decisions[call_id, call.request] = decision
        return False

    async def invoke(context: ToolContext[Any], arguments: str) -> object:
        caller, task = runs.identify(context)
        if task is not None:
            await _wait_for_earlier_calls(core.config, context)
            caller = await task.with_history(caller, core.config, context.tool_call_id, arguments)
        call = core.parse(_parsed(arguments), caller)
        if isinstance(call, Reply):
            return call.text
        decision = None
        if task is not None:
            decision = task.decisions.pop((context.tool_call_id, call.request), None)
        if decision is None:
            decision = await call.adecide()
        if isinstance(decision, Ask) and _is_approved(context, arguments):
            decision = Approved()
        return _output(history.unmistakable(await call.afinish(decision)))

    return FunctionTool(
        name=core.name,
        description=core.description,
        params_json_schema=_strict_schema(core),
        on_invoke_tool=invoke,
        is_enabled=is_enabled,
        needs_approval=needs_approval if core.has_gate else False,
    )


@lists_options
def shell_executor(
    policy: Policy | None = None, **options: Unpack[TextOptions]
) -> Callable[[ShellCommandRequest], Awaitable[ShellResult]]:
    """Make an `executor` for ShellTool.

    It shares an agent's sandbox with a `sandbox_tool` that has equal options.

    Args:
        policy: What the code may use and reach. A scope can narrow it. By default, `Policy()`.
        **options

    Returns:
        An async function that runs the commands of one request.

    Raises:
        InvalidArgumentError: If an option is invalid.
        FileError: If an input does not exist.
    """
    reject_unknown(options, TextOptions)
    core = CodeTool(policy, **options, images=False, name=history.SHELL)
    _sharing.register(core.config)

    async def execute(request: ShellCommandRequest) -> ShellResult:
        caller, task = runs.identify(request.ctx_wrapper)
        call_id = request.data.call_id
        action = request.data.action
        if task is not None:
            caller = await task.with_history(caller, core.config, call_id, action.commands)
        shown = caller.history
        approved = request.ctx_wrapper.get_approval_status("shell", call_id) is True
        seconds = (action.timeout_ms or 0) / 1000
        outputs = []
        for number, command in enumerate(action.commands):
            own = replace(shown, call=shown.call and f"{shown.call}/{number}")
            context = CallContext(core.config, replace(caller, history=own))
            result = await arun(operations.execute(context, command, seconds, approved=approved))
            reply = await core.presenter.apresent(result, parts=len(action.commands))
            reply = history.unmistakable(reply)
            outcome = _shell_outcome(result)
            outputs.append(ShellCommandOutput(stdout=reply.text, outcome=outcome, command=command))
        return ShellResult(outputs)

    return execute


async def _wait_for_earlier_calls(tool: ToolConfig, context: ToolContext[Any]) -> None:
    """The SDK starts a message's calls side by side, and hooks or a gate may delay any of them."""
    calls = _compat.earlier_calls(context)
    earlier = [task for name, task in calls if _sharing.shares_sandbox(tool, name)]
    if earlier:
        await asyncio.wait(earlier)


def _shell_outcome(result: Result) -> ShellCallOutcome:
    if result.status == "timeout":
        return ShellCallOutcome("timeout")
    return ShellCallOutcome("exit", 1 if result.exit_code is None else result.exit_code)


def _is_approved(context: ToolContext[Any], arguments: str) -> bool:
    """Whether a person approved this very call."""
    call = context.tool_call
    agent = context.agent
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
    urls = [f"data:{image.mime};base64,{to_base64(image)}" for image in reply.images]
    images = [ToolOutputImage(image_url=url) for url in urls]
    return [ToolOutputText(text=reply.text), *images]
