"""One of the tools as a FunctionTool."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from agents import (
    FunctionTool,
    RunContextWrapper,
    ToolOutputImage,
    ToolOutputText,
)
from agents.tool_context import ToolContext

from agent_sandbox._agents.calls import Call, Tool
from agent_sandbox._agents.current import Locator
from agent_sandbox._agents.model_images import to_base64
from agent_sandbox._agents.pauses import Paused
from agent_sandbox._agents.replies import Reply
from agent_sandbox._agents.tool_config import ToolConfig
from agent_sandbox._gate import Approved, Ask, Decision
from agent_sandbox.integrations import _sharing
from agent_sandbox.integrations._openai_agents import _compat, history, host_tools, pauses, runs
from agent_sandbox.integrations._openai_agents.locator import locator_of

_KIND_KEYS = ("type", "enum")
_NULL = {"type": "null"}


@dataclass(kw_only=True, repr=False)
class _SandboxTool(FunctionTool):
    """Its own attributes are fields, so that `dataclasses.replace` keeps them."""

    _locator: Locator
    _describe: Callable[[], str]

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[no-untyped-call]
        # A copy that is made inside a scope must not keep that scope's text for other users.
        if self._given_description == self._describe():
            self._given_description: str | None = None

    @property  # type: ignore[misc]
    def description(self) -> str:
        """The SDK reads this each time that it calls a model."""
        return self._describe() if self._given_description is None else self._given_description

    @description.setter
    def description(self, text: str) -> None:
        self._given_description = text


def function_tool_of(core: Tool) -> FunctionTool:
    def is_enabled(context: RunContextWrapper[Any], _: object) -> bool:
        runs.note_loop()
        runs.track_if_resumed(context)
        return True

    async def needs_approval(context: RunContextWrapper[Any], given: object, call_id: str) -> bool:
        if _compat.has_begun(context, call_id):
            # The code was allowed, and has paused since.
            return False
        caller, task = runs.identify(context)
        call = core.parse(given, caller)
        if not isinstance(call, Call):
            return False
        decision = await call.adecide()
        if isinstance(decision, Ask):
            return True
        if task is not None:
            task.decisions[call_id, call.identity] = decision
        return False

    async def invoke(context: ToolContext[Any], arguments: str) -> object:
        with host_tools.called_from(context):
            return await _invoke(core, context, arguments)

    _sharing.register(core)
    tool = _SandboxTool(
        name=core.name,
        description=core.describe(),
        params_json_schema=_strict_schema(core),
        on_invoke_tool=invoke,
        is_enabled=is_enabled,
        needs_approval=needs_approval if core.has_gate else False,
        _locator=locator_of(core.config),
        _describe=lambda: core.describe(),
    )
    _compat.let_ask_as(tool, pauses.ASKER)
    return tool


async def _invoke(core: Tool, context: ToolContext[Any], arguments: str) -> object:
    caller, task = runs.identify(context)
    asked = pauses.asked_earlier(context)
    if task is not None:
        if asked is None:
            await _wait_for_turn(core.config, context, task)
            if pauses.paused_call(task, core.config, context) is not None:
                return history.HELD_UP
        caller = await task.with_history(caller, core.config, context.tool_call_id, arguments)
    call = core.parse(_parsed(arguments), caller)
    if isinstance(call, Reply):
        return call.text
    outcome: Reply | Paused | None
    if asked is not None:
        outcome = await pauses.resume(call, context, asked)
    elif task is not None and pauses.is_possible(context):
        outcome = await call.astart(await _decision(call, context, arguments, task))
        if isinstance(outcome, Paused):
            pauses.ask(context, outcome)
            outcome = None
    else:
        outcome = await call.afinish(await _decision(call, context, arguments, task))
    if outcome is not None:
        if task is not None and asked is not None:
            pauses.note_paused(task, core.config, None)
        return _output(history.unmistakable(outcome))
    if task is not None:
        pauses.note_paused(task, core.config, context.tool_call_id)
    # The SDK shows the question, and drops this.
    return ""


async def _decision(
    call: Call, context: ToolContext[Any], arguments: str, task: runs.Task | None
) -> Decision:
    decision = None
    if task is not None:
        decision = task.decisions.pop((context.tool_call_id, call.identity), None)
    if decision is None:
        decision = await call.adecide()
    if isinstance(decision, Ask) and pauses.is_approved(context, arguments):
        return Approved()
    return decision


async def _wait_for_turn(tool: ToolConfig, context: ToolContext[Any], task: runs.Task) -> None:
    """The SDK starts a message's calls side by side, and hooks or a gate may delay any of them."""
    # A paused program has the sandbox already, wherever its call stands in the message.
    paused = pauses.paused_call(task, tool, context)
    before = [
        call.task
        for call in _compat.other_calls(context)
        if (call.is_earlier or call.id == paused) and _sharing.shares_sandbox(tool, call.tool)
    ]
    if before:
        await asyncio.wait(before)


def _parsed(arguments: str) -> object:
    try:
        return json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return None


def _strict_schema(core: Tool) -> dict[str, Any]:
    """A strict schema has no optional field, so such a field may be null instead."""
    schema = core.schema().model_json_schema()
    for name, field in schema["properties"].items():
        if name not in schema["required"]:
            kinds = field.get("anyOf") or [{key: field[key] for key in _KIND_KEYS if key in field}]
            nullable = [*(kind for kind in kinds if kind != _NULL), _NULL]
            schema["properties"][name] = {"description": field["description"], "anyOf": nullable}
    return schema


def _output(reply: Reply) -> object:
    if not reply.images:
        return reply.text
    urls = [f"data:{image.mime};base64,{to_base64(image)}" for image in reply.images]
    images = [ToolOutputImage(image_url=url) for url in urls]
    return [ToolOutputText(text=reply.text), *images]
