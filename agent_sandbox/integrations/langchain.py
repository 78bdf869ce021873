"""A sandbox tool for LangChain and LangGraph."""

import logging
from functools import cache, partial
from typing import Any, Literal

from pydantic import PrivateAttr

from agent_sandbox._agents.model_images import encoded
from agent_sandbox._agents.replies import Reply
from agent_sandbox._agents.tool import Call, CodeTool, made_from
from agent_sandbox._gate import Allow
from agent_sandbox.integrations._extras import needs_extra

with needs_extra("langchain"):
    from langchain_core.messages import ToolMessage
    from langchain_core.tools import BaseTool

    from agent_sandbox.integrations import _langchain_runs as runs

__all__ = ["sandbox_tool"]

logger = logging.getLogger("agent_sandbox")


@made_from(CodeTool)
def sandbox_tool(core: CodeTool) -> BaseTool:
    """A tool that runs a model's code, in a separate sandbox for each agent and sub-agent.

    Its ToolMessage has the Result as `artifact`. docs/tools.md describes the options.
    """
    tool = _SandboxTool(name=core.name, description=core.description, args_schema=core.schema())
    tool._core = core
    return tool


class _SandboxTool(BaseTool):
    response_format: Literal["content", "content_and_artifact"] = "content_and_artifact"
    _core: CodeTool = PrivateAttr()

    def _to_args_and_kwargs(
        self, tool_input: str | dict[str, Any], tool_call_id: str | None
    ) -> tuple[Any, dict[str, Any]]:
        # Unvalidated, so that a mistake reads the same in every framework.
        arguments = {"code": tool_input} if isinstance(tool_input, str) else tool_input
        return (arguments, tool_call_id), {}

    def _run(self, arguments: object, call_id: str | None) -> tuple[Any, Any]:
        call = self._core.read(arguments, runs.visit(self._core.binding))
        if isinstance(call, Reply):
            return self._answer(call, call_id)
        finish = partial(call.finish, images=runs.takes_images(call_id))
        if not self._core.has_gate:
            return self._answer(finish(Allow()), call_id)
        ledger = runs.questions()
        entry = ledger.entry(call, call_id, attempt=ledger.attempt)
        decision = ledger.settle(entry, call.visit.decide(call.request), self._shown(call, call_id))
        return self._answer(ledger.once(entry, partial(finish, decision)), call_id)

    async def _arun(self, arguments: object, call_id: str | None) -> tuple[Any, Any]:
        call = self._core.read(arguments, runs.visit(self._core.binding))
        if isinstance(call, Reply):
            return self._answer(call, call_id)
        finish = partial(call.afinish, images=runs.takes_images(call_id))
        if not self._core.has_gate:
            return self._answer(await finish(Allow()), call_id)
        ledger = runs.questions()
        entry = ledger.entry(call, call_id, attempt=ledger.attempt)
        decision = await call.visit.adecide(call.request)
        decision = await ledger.asettle(entry, decision, self._shown(call, call_id))
        return self._answer(await ledger.aonce(entry, partial(finish, decision)), call_id)

    def _shown(self, call: Call, call_id: str | None) -> dict[str, object]:
        arguments = {"code": call.request.code, "language": call.request.language}
        return {"tool_call_id": call_id, "name": self.name, "args": arguments}

    def _answer(self, reply: Reply, call_id: str | None) -> tuple[Any, Any]:
        result = reply.result
        if reply.failed and call_id is not None:  # a ToolException would lose the artifact
            message = ToolMessage(
                reply.text, tool_call_id=call_id, name=self.name, artifact=result, status="error"
            )
            return message, result
        if not reply.images:
            if self._core.wants_images and result.displays and not runs.takes_images(call_id):
                _explain_missing_images()
            return reply.text, result
        images = [
            {"type": "image", "base64": encoded(i), "mime_type": i.mime} for i in reply.images
        ]
        return [{"type": "text", "text": reply.text}, *images], result


@cache
def _explain_missing_images() -> None:
    logger.warning(
        "Plots are not sent to the model: in the Chat Completions API a tool's message holds only "
        "text. Make ChatOpenAI with use_responses_api=True, or the tool with images=False."
    )
