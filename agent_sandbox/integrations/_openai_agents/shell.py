"""An executor for the SDK's ShellTool."""

from dataclasses import replace
from typing import Any, Self

from agents import (
    RunContextWrapper,
    ShellActionRequest,
    ShellCallOutcome,
    ShellCommandOutput,
    ShellCommandRequest,
    ShellResult,
)

from agent_sandbox._agents import operations
from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.tool import CodeTool
from agent_sandbox._bridge import arun
from agent_sandbox._gate import Ask
from agent_sandbox._result import Result
from agent_sandbox.integrations._openai_agents import history, host_tools, pauses, runs
from agent_sandbox.integrations._openai_agents.locator import locator_of


class ShellExecutor:
    """Runs a ShellTool's commands in the calling agent's sandbox."""

    def __init__(self, core: CodeTool) -> None:
        self._core = core
        self._locator = locator_of(core.config)

    async def __call__(self, request: ShellCommandRequest) -> ShellResult:
        config = self._core.config
        caller, task = runs.identify(request.ctx_wrapper)
        call_id = request.data.call_id
        action = request.data.action
        if task is not None:
            if pauses.paused_call(task, config, request.ctx_wrapper) is not None:
                failed = ShellCallOutcome("exit", 1)
                return ShellResult([ShellCommandOutput(stdout=history.HELD_UP, outcome=failed)])
            caller = await task.with_history(caller, config, call_id, action.commands)
        shown = caller.history
        approved = request.ctx_wrapper.get_approval_status("shell", call_id) is True
        seconds = (action.timeout_ms or 0) / 1000
        outputs = []
        for number, command in enumerate(action.commands):
            own = replace(shown, call=shown.call and f"{shown.call}/{number}")
            context = CallContext(config, replace(caller, history=own))
            with host_tools.called_from(request.ctx_wrapper):
                result = await arun(
                    operations.execute(context, command, seconds, approved=approved)
                )
            reply = await self._core.presenter.apresent(result, parts=len(action.commands))
            text = history.unmistakable(reply).text
            outputs.append(
                ShellCommandOutput(stdout=text, outcome=_outcome(result), command=command)
            )
        return ShellResult(outputs)

    async def needs_approval(
        self, context: RunContextWrapper[Any], action: ShellActionRequest, call_id: str
    ) -> bool:
        """For ShellTool's argument of this name: whether the gate asks about any command."""
        caller, _ = runs.identify(context)
        call = CallContext(self._core.config, caller)
        for command in action.commands:
            request = operations.exec_request(command, call.path)
            if isinstance(await call.adecide(request), Ask):
                return True
        return False

    def __deepcopy__(self, _: object) -> Self:
        return self


def _outcome(result: Result) -> ShellCallOutcome:
    if result.status == "timeout":
        return ShellCallOutcome("timeout")
    return ShellCallOutcome("exit", 1 if result.exit_code is None else result.exit_code)
