"""A sandbox tool for LangChain and LangGraph."""

from functools import partial
from typing import Any, Literal, Unpack

from pydantic import PrivateAttr

from agent_sandbox._agents.artifacts import artifact_for
from agent_sandbox._agents.model_images import to_base64
from agent_sandbox._agents.options import ToolOptions
from agent_sandbox._agents.replies import Reply
from agent_sandbox._agents.tool import Call, CodeTool
from agent_sandbox._config.options import lists_options
from agent_sandbox._gate import Allow, Approved, Decision, Deny
from agent_sandbox._policy import Policy
from agent_sandbox._warnings import warn_once
from agent_sandbox.integrations._extras import needs_extra

with needs_extra("langchain"):
    from langchain_core.messages import ToolMessage
    from langchain_core.tools import BaseTool

    from agent_sandbox.integrations._langchain import _compat, runs
    from agent_sandbox.integrations._langchain.calls import CallSite, register_tools

__all__ = ["sandbox_tool"]

_PLOTS_NOT_SENT = (
    "Plots are not sent to the model: in the Chat Completions API a tool's message holds only "
    "text. Make ChatOpenAI with use_responses_api=True, or the tool with images=False."
)


@lists_options
def sandbox_tool(policy: Policy | None = None, **options: Unpack[ToolOptions]) -> BaseTool:
    """Make a tool that runs a model's code, in a separate sandbox for each agent and sub-agent.

    Args:
        policy: What the code may use and reach. A scope can narrow it. By default, `Policy()`.
        **options

    Returns:
        The tool. Each of its ToolMessages has the `Result` as its `artifact`.

    Raises:
        InvalidArgumentError: If an option is invalid.
        FileError: If an input does not exist.
    """
    core = CodeTool(policy, **options)
    _compat.tool_input_probe.passes()
    tool = _SandboxTool(name=core.name, description=core.description, args_schema=core.schema())
    tool._core = core
    register_tools([core.name], core.config)
    return tool


class _SandboxTool(_compat.RawInputTool):
    """It checks the arguments itself, so that a mistake reads the same in every framework."""

    response_format: Literal["content", "content_and_artifact"] = "content_and_artifact"
    _core: CodeTool = PrivateAttr()

    def _run(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        arguments, call_id = _compat.raw_input(args, kwargs)
        site = CallSite(self._core.config, call_id, is_async=False)
        call = self._parse_call(arguments, site)
        if isinstance(call, Reply):
            return self._response(call, call_id)
        with site.in_turn(may_ask=self._core.has_gate):
            reply = self._carry_out(call, call_id, site)
        return self._response(reply, call_id)

    async def _arun(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        arguments, call_id = _compat.raw_input(args, kwargs)
        site = CallSite(self._core.config, call_id, is_async=True)
        call = self._parse_call(arguments, site)
        if isinstance(call, Reply):
            return self._response(call, call_id)
        async with site.ain_turn(may_ask=self._core.has_gate):
            reply = await self._acarry_out(call, call_id, site)
        return self._response(reply, call_id)

    def _carry_out(self, call: Call, call_id: str | None, site: CallSite) -> Reply:
        finish = partial(call.finish, images=runs.takes_images(call_id))
        if not self._core.has_gate:
            site.pause_with_earlier_calls()
            return finish(Allow())
        approvals = site.approvals()
        key = approvals.call_key(call.request, call_id, attempt=approvals.attempt)
        decision = approvals.resolve(key, call.decide(), self._payload(call, call_id))
        _keep_order(site, decision)
        return approvals.once(key, partial(finish, decision))

    async def _acarry_out(self, call: Call, call_id: str | None, site: CallSite) -> Reply:
        finish = partial(call.afinish, images=runs.takes_images(call_id))
        if not self._core.has_gate:
            site.pause_with_earlier_calls()
            return await finish(Allow())
        approvals = site.approvals()
        key = approvals.call_key(call.request, call_id, attempt=approvals.attempt)
        decision = await call.adecide()
        decision = await approvals.aresolve(key, decision, self._payload(call, call_id))
        _keep_order(site, decision)
        return await approvals.aonce(key, partial(finish, decision))

    def _parse_call(self, arguments: object, site: CallSite) -> Call | Reply:
        if isinstance(arguments, str):
            arguments = {"code": arguments}
        return self._core.parse(arguments, site.caller, site.entry)

    def _payload(self, call: Call, call_id: str | None) -> dict[str, object]:
        """What a person is shown of a call that needs approval."""
        arguments = {"code": call.request.code, "language": call.request.language}
        return {"tool_call_id": call_id, "name": self.name, "args": arguments}

    def _response(self, reply: Reply, call_id: str | None) -> tuple[Any, Any]:
        """The content and the artifact."""
        result = artifact_for(reply.result)
        if reply.failed and call_id is not None:
            # A ToolException would mark the error too, but would lose the artifact.
            message = ToolMessage(
                reply.text, tool_call_id=call_id, name=self.name, artifact=result, status="error"
            )
            return message, result
        if not reply.images:
            if self._core.wants_images and result.displays and not runs.takes_images(call_id):
                warn_once(_PLOTS_NOT_SENT)
            return reply.text, result
        images = [
            {"type": "image", "base64": to_base64(image), "mime_type": image.mime}
            for image in reply.images
        ]
        return [{"type": "text", "text": reply.text}, *images], result


def _keep_order(site: CallSite, decision: Decision) -> None:
    # LangGraph would forget a person's answer if the call paused now, and ask them again.
    if not isinstance(decision, Approved | Deny):
        site.pause_with_earlier_calls()
