"""A sandbox tool for the OpenAI Agents SDK."""

import json
from typing import Any

from agent_sandbox._gate import Allow, Ask
from agent_sandbox._scoping.pictures import encoded
from agent_sandbox._scoping.tool import Call, CodeTool, Reply, made_from
from agent_sandbox.integrations._extras import needs_extra

with needs_extra("openai-agents"):
    from agents import FunctionTool, RunContextWrapper, ToolOutputImage, ToolOutputText
    from agents.tool_context import ToolContext

    from agent_sandbox.integrations import _openai_runs as runs

__all__ = ["sandbox_tool"]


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
        if isinstance(decision, Ask) and _is_approved(context):
            decision = Allow()
        return _output(await call.afinish(decision))

    return FunctionTool(
        name=core.name,
        description=core.description,
        params_json_schema=_strict_schema(core),
        on_invoke_tool=invoke,
        is_enabled=is_enabled,
        needs_approval=needs_approval if core.has_gate else False,
    )


def _is_approved(context: ToolContext[Any]) -> bool:
    status = context.get_approval_status(
        context.tool_name, context.tool_call_id, tool_namespace=context.tool_namespace
    )
    return status is True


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
