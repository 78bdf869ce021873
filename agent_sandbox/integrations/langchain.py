"""A sandbox tool for LangChain and LangGraph."""

from functools import lru_cache, partial
from typing import Any, Literal, Unpack

from pydantic import BaseModel, PrivateAttr, create_model

from agent_sandbox._agents.artifacts import artifact_for
from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.calls import Call, Tool
from agent_sandbox._agents.coding_tools import all_tools
from agent_sandbox._agents.current import Locator
from agent_sandbox._agents.model_images import to_base64
from agent_sandbox._agents.options import ToolOptions
from agent_sandbox._agents.replies import Reply
from agent_sandbox._agents.tool import CodeTool
from agent_sandbox._config.options import lists_options
from agent_sandbox._gate import Allow
from agent_sandbox._policy import Policy
from agent_sandbox._warnings import warn_once
from agent_sandbox.integrations._extras import needs_extra

with needs_extra("langchain"):
    from langchain_core.messages import ToolMessage
    from langchain_core.tools import BaseTool

    from agent_sandbox.integrations._langchain import _compat, runs
    from agent_sandbox.integrations._langchain.calls import CallSite, register_tools
    from agent_sandbox.integrations._langchain.jobs import Job

__all__ = ["sandbox_tool", "sandbox_tools"]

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
    return _tool_of(CodeTool(policy, **options))


@lists_options
def sandbox_tools(policy: Policy | None = None, **options: Unpack[ToolOptions]) -> list[BaseTool]:
    """Make the tools of a coding agent. Each agent has one sandbox behind them all.

    Args:
        policy: What the code may use and reach. A scope can narrow it. By default, `Policy()`.
        **options

    Returns:
        The tools run_code, run_command, read_file, write_file, edit_file, search and job_output.
        `name`, `description` and `instructions` apply to the first.

    Raises:
        InvalidArgumentError: If an option is invalid.
        FileError: If an input does not exist.
    """
    return [_tool_of(core) for core in all_tools(policy, **options)]


def _tool_of(core: Tool) -> BaseTool:
    _compat.tool_input_probe.passes()
    tool = _SandboxTool(name=core.name, description=core.description, args_schema=core.schema())
    tool._core = core
    register_tools([core.name], core.config)
    return tool


class _SandboxTool(_compat.RawInputTool):
    """It checks the arguments itself, so that a mistake reads the same in every framework."""

    response_format: Literal["content", "content_and_artifact"] = "content_and_artifact"
    _core: Tool = PrivateAttr()
    _follows_scopes: bool = PrivateAttr(default=True)

    def __getattribute__(self, name: str) -> Any:
        """The description is that of the reader's scope, unless the application has replaced it."""
        value = super().__getattribute__(name)
        if name == "description" and self._follows_scopes and value == self._core.description:
            return self._core.describe()
        return value

    @property
    def tool_call_schema(self) -> Any:
        # LangChain would keep the first schema, with one user's description, for all users.
        if not isinstance(self.args_schema, type):
            return super().tool_call_schema
        return _described_schema(self.args_schema, self.name, self.description)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return BaseTool.run(self._outside_scopes(), *args, **kwargs)

    async def arun(self, *args: Any, **kwargs: Any) -> Any:
        return await BaseTool.arun(self._outside_scopes(), *args, **kwargs)

    @property
    def _locator(self) -> Locator:
        return Locator(self._locate, self._alocate)

    def _outside_scopes(self) -> "_SandboxTool":
        """A run reads the description for its callbacks, which must not count as a model's reading.

        A model that was bound outside the scope is told of the scope in its first result.
        """
        tool = self.model_copy()
        tool._follows_scopes = False
        return tool

    def _locate(self) -> CallContext:
        site = CallSite(self._core.config, is_async=False)
        with site.in_turn():
            return CallContext(self._core.config, site.caller, site.entry)

    async def _alocate(self) -> CallContext:
        site = CallSite(self._core.config, is_async=True)
        async with site.ain_turn():
            return CallContext(self._core.config, site.caller, site.entry)

    def _run(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        arguments, call_id = _compat.raw_input(args, kwargs)
        site = CallSite(self._core.config, call_id, is_async=False)
        call = self._parse_call(arguments, site)
        if isinstance(call, Reply):
            return self._response(call, call_id)
        with site.in_turn(may_ask=self._may_ask(call)):
            reply = self._carry_out(call, call_id, site)
        return self._response(reply, call_id)

    async def _arun(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        arguments, call_id = _compat.raw_input(args, kwargs)
        site = CallSite(self._core.config, call_id, is_async=True)
        call = self._parse_call(arguments, site)
        if isinstance(call, Reply):
            return self._response(call, call_id)
        async with site.ain_turn(may_ask=self._may_ask(call)):
            reply = await self._acarry_out(call, call_id, site)
        return self._response(reply, call_id)

    def _carry_out(self, call: Call, call_id: str | None, site: CallSite) -> Reply:
        images = runs.takes_images(call_id)
        site.connect(call.context, self.name)
        if not self._may_ask(call):
            site.pause_with_earlier_calls()
            return call.finish(Allow(), images=images)
        job = self._job(call, call_id, site)
        start = partial(call.start if job.approvals.can_pause else call.finish, images=images)
        reply: Reply = job.carry_out(call.decide, start, partial(call.resume, images=images))
        return reply

    async def _acarry_out(self, call: Call, call_id: str | None, site: CallSite) -> Reply:
        images = runs.takes_images(call_id)
        site.connect(call.context, self.name)
        if not self._may_ask(call):
            site.pause_with_earlier_calls()
            return await call.afinish(Allow(), images=images)
        job = self._job(call, call_id, site)
        start = partial(call.astart if job.approvals.can_pause else call.afinish, images=images)
        resume = partial(call.aresume, images=images)
        reply: Reply = await job.acarry_out(call.adecide, start, resume)
        return reply

    def _may_ask(self, call: Call) -> bool:
        return self._core.has_gate or bool(call.context.provisions.tools)

    def _parse_call(self, arguments: object, site: CallSite) -> Call | Reply:
        if isinstance(arguments, str):
            arguments = {next(iter(self._core.schema().model_fields)): arguments}
        return self._core.parse(arguments, site.caller, site.entry)

    def _job(self, call: Call, call_id: str | None, site: CallSite) -> Job:
        approvals = site.approvals()
        key = approvals.key_of((call_id, *call.identity), attempt=approvals.attempt)
        payload = {"tool_call_id": call_id, "name": self.name, "args": dict(call.arguments)}
        return Job(site, approvals, key, key, dict(payload))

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


@lru_cache(maxsize=256)
def _described_schema(schema: type[BaseModel], name: str, description: str) -> type[BaseModel]:
    return create_model(name, __base__=schema, __doc__=description)
