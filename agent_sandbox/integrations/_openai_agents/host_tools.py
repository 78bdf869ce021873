"""Makes a host tool of a FunctionTool, and calls it as the SDK would for a model."""

import inspect
import json
from collections.abc import Awaitable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

from agents import (
    Agent,
    FunctionTool,
    RunConfig,
    RunContextWrapper,
    RunState,
    SpanError,
    ToolApprovalItem,
    ToolInputGuardrailData,
    ToolInputGuardrailTripwireTriggered,
    ToolOutputGuardrailData,
    ToolOutputGuardrailTripwireTriggered,
    function_span,
    get_current_trace,
    guardrail_span,
)
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall
from pydantic_core import to_json

from agent_sandbox._agents.approvals import parse_answer
from agent_sandbox._agents.runs import new_id
from agent_sandbox._errors import InvalidArgumentError, ToolError
from agent_sandbox._gate import Approved, Rejected
from agent_sandbox._host_tools.checks import schema_check
from agent_sandbox._host_tools.definition import (
    Arguments,
    EndsTheCall,
    HostTool,
    Invocation,
    NeedsAnswer,
)
from agent_sandbox._host_tools.functions import return_type
from agent_sandbox._host_tools.type_names import name_of_annotation, name_of_schema, parameters_of
from agent_sandbox.integrations._openai_agents import _compat, pauses, runs
from agent_sandbox.integrations._openai_agents.mcp_results import McpResults


class _Origin:
    """The run whose code calls a tool. Outside runs, it has an empty context and no hooks."""

    def __init__(self, context: RunContextWrapper[Any] | None) -> None:
        self._context = context

    @cached_property
    def _runner(self) -> _compat.Runner:
        return runs.current_runner(runs.loop_of_run())

    @cached_property
    def agent(self) -> Agent[Any]:
        agent = self._runner.current_agent or getattr(self._context, "agent", None)
        return agent or pauses.ASKER

    @cached_property
    def config(self) -> RunConfig | None:
        return self._runner.run_config or getattr(self._context, "run_config", None)

    @property
    def hooks(self) -> list[Any]:
        return [hooks for hooks in (self._runner.hooks, self.agent.hooks) if hooks is not None]

    def context_for(self, call: ResponseFunctionToolCall) -> ToolContext[Any]:
        context = self._context or self._runner.context_wrapper or RunContextWrapper(None)
        return ToolContext.from_agent_context(
            context, call.call_id, call, self.agent, run_config=self.config
        )


_origin: ContextVar[_Origin] = ContextVar("agent_sandbox.openai_origin")


@contextmanager
def called_from(context: RunContextWrapper[Any] | None) -> Iterator[None]:
    """Give this context, or else that of the current run, to the tools that the code calls."""
    token = _origin.set(_Origin(context))
    try:
        yield
    finally:
        _origin.reset(token)


def from_tool(tool: object) -> HostTool:
    if not isinstance(tool, FunctionTool):
        raise InvalidArgumentError(
            f"Of the OpenAI SDK's tools, code can call only a FunctionTool, not "
            f"{type(tool).__name__}. For an agent pass agent.as_tool(...), and for an MCP server "
            "the list that MCPUtil.get_function_tools returns."
        )
    if not _compat.tools_probe.passes():
        raise InvalidArgumentError(
            f"The installed openai-agents cannot run {tool.name} for code. Pass a plain function."
        )
    wrapped = _Tool(tool)
    may_ask = tool.needs_approval is not False or _compat.is_mcp_tool(tool)
    return HostTool(
        name=tool.qualified_name,
        description=tool.description,
        parameters=parameters_of(wrapped.shown_schema),
        returns=wrapped.return_type(),
        check=wrapped.check,
        acall=wrapped.call,
        needs_approval=wrapped.needs_approval if may_ask else None,
        takes_other_keywords=bool(tool.params_json_schema.get("additionalProperties")),
    )


class _Tool:
    def __init__(self, tool: FunctionTool) -> None:
        self._tool = tool
        self._raising = _compat.raising_copy(tool)
        self._mcp = McpResults(tool) if _compat.is_mcp_tool(tool) else None
        self._agent = _compat.agent_behind(tool)
        schema = tool.params_json_schema
        self._check = schema_check(schema)
        self._defaults = _strict_defaults(schema) if tool.strict_json_schema else {}
        properties = dict(schema.get("properties", {}))
        for name, default in self._defaults.items():
            properties[name] = {**properties[name], "default": default}
        required = [name for name in schema.get("required", ()) if name not in self._defaults]
        self.shown_schema = {**schema, "properties": properties, "required": required}

    def return_type(self) -> str:
        if self._mcp is not None:
            return self._mcp.type
        if self._agent is not None:
            kind = self._agent.output_type or str
            return name_of_annotation(getattr(kind, "output_type", kind))
        function = getattr(self._tool, "__wrapped__", None)
        annotated = "" if function is None else return_type(function)
        schema = self._tool.output_json_schema
        return annotated or (name_of_schema(schema, schema) if schema else "")

    def check(self, arguments: Arguments) -> Arguments:
        """The SDK passes arguments as JSON, so the gate is shown them as they are after that."""
        try:
            text = json.dumps({**self._defaults, **arguments}, default=bytes.decode)
        except UnicodeDecodeError:
            raise ToolError("it takes only bytes that are UTF-8") from None
        return self._check(json.loads(text))

    async def needs_approval(self, invocation: Invocation) -> bool:
        origin = _origin.get(None) or _Origin(None)
        context = self._context(origin, invocation)
        await self._check_is_enabled(context, origin.agent)
        return await _compat.needs_approval(
            _compat.as_agent_has_it(self._tool, origin.agent), context
        )

    async def call(self, invocation: Invocation) -> object:
        origin = _origin.get(None) or _Origin(None)
        context = self._context(origin, invocation)
        await self._check_is_enabled(context, origin.agent)
        if "nested_run" in invocation.kept:
            invocation.kept["nested_run"].ask_until_answered(invocation.answers)
        shows_data = (origin.config or RunConfig()).trace_include_sensitive_data
        with function_span(self._tool.qualified_name, disabled=not get_current_trace()) as span:
            if shows_data:
                span.span_data.input = context.tool_arguments
            try:
                result = await self._call_with_checks(origin, context, invocation)
            except NeedsAnswer:
                raise
            except Exception as error:
                data = {"tool_name": self._tool.name, "error": str(error) if shows_data else ""}
                span.set_error(SpanError(message="Error running tool", data=data))
                raise
            if shows_data:
                span.span_data.output = result
            return result

    def _context(self, origin: _Origin, invocation: Invocation) -> ToolContext[Any]:
        if "call" not in invocation.kept:
            invocation.kept["call"] = ResponseFunctionToolCall(
                type="function_call",
                call_id=f"call_{new_id()}",
                name=self._tool.name,
                arguments=json.dumps(invocation.arguments),
            )
        return origin.context_for(invocation.kept["call"])

    async def _check_is_enabled(self, context: ToolContext[Any], agent: Agent[Any]) -> None:
        setting = self._tool.is_enabled
        verdict = setting(context, agent) if callable(setting) else setting
        if not (await verdict if inspect.isawaitable(verdict) else verdict):
            raise ToolError("it is not enabled here")

    async def _call_with_checks(
        self, origin: _Origin, context: ToolContext[Any], invocation: Invocation
    ) -> object:
        tool = self._tool
        agent = origin.agent
        nested_run = invocation.kept.pop("nested_run", None)
        if nested_run is None:
            given = ToolInputGuardrailData(context, agent)
            for before in tool.tool_input_guardrails or ():
                await _guard(before, given, "input", ToolInputGuardrailTripwireTriggered)
            for hooks in origin.hooks:
                await _or_end_the_run(hooks.on_tool_start(context, agent, tool))
        result = await self._invoke(context, invocation, nested_run and nested_run.state)
        returned = ToolOutputGuardrailData(context, agent, result)
        for after in tool.tool_output_guardrails or ():
            await _guard(after, returned, "output", ToolOutputGuardrailTripwireTriggered)
        for hooks in origin.hooks:
            await _or_end_the_run(hooks.on_tool_end(context, agent, tool, result))
        return result

    async def _invoke(
        self, context: ToolContext[Any], invocation: Invocation, resumed: RunState[Any] | None
    ) -> object:
        if self._mcp is not None:
            tool = _compat.as_agent_has_it(self._raising, context.agent)
            return await self._mcp.value_of(partial(_compat.invoke, tool, context))
        if resumed is not None:
            _compat.leave_nested_state(context, resumed)
        try:
            result = await _compat.invoke(self._raising, context)
            state = _compat.nested_state(context)
        finally:
            _compat.drop_nested_state(context)
        # A state that has been resumed to its end may still list the approvals that it had.
        if state is not None and state is not resumed:
            nested_run = invocation.kept["nested_run"] = _NestedRun(state, len(invocation.answers))
            nested_run.ask_until_answered(invocation.answers)
        if self._agent is not None and result is None:
            raise ToolError("its agent stopped without an answer, perhaps to ask for approval")
        return result


class _NestedRun:
    """The run of an agent that is a host tool, while it waits for approval of its own calls."""

    def __init__(self, state: RunState[Any], earlier_answers: int) -> None:
        self.state = state
        self._items = state.get_interruptions()
        self._earlier_answers = earlier_answers

    def ask_until_answered(self, answers: list[object]) -> None:
        """Raises NeedsAnswer for each approval in turn. After the last, `state` can be resumed."""
        own = answers[self._earlier_answers :]
        if len(own) < len(self._items):
            raise NeedsAnswer(_inner_call(self._items[len(own)]))
        for item, given in zip(self._items, own, strict=True):
            answer = given if isinstance(given, Approved | Rejected) else parse_answer(given)
            if isinstance(answer, Approved):
                self.state.approve(item)
            else:
                self.state.reject(item, rejection_message=f"Denied: {answer.reason}")


def _inner_call(item: ToolApprovalItem) -> pauses.InnerCall:
    # A call of a shell or a patch has no `arguments`, so all of it is shown.
    arguments = item.arguments or to_json(item.raw_item, fallback=str).decode()
    return pauses.InnerCall(item.qualified_name or item.name or "tool", arguments)


async def _guard(guardrail: Any, data: object, side: str, tripwire: Any) -> None:
    name = f"Tool {side} ({guardrail.get_name()})"
    with guardrail_span(name, disabled=not get_current_trace()) as span:
        verdict = await _or_end_the_run(guardrail.run(data))
        span.span_data.triggered = verdict.behavior["type"] != "allow"
    if verdict.behavior["type"] == "raise_exception":
        raise EndsTheCall(tripwire(guardrail=guardrail, output=verdict))
    if verdict.behavior["type"] == "reject_content":
        outcome = "it was refused" if side == "input" else "it ran, but its result was withheld"
        raise ToolError(f"{outcome}: {verdict.behavior['message']}")


async def _or_end_the_run(callback: Awaitable[Any]) -> Any:
    """An application raises in a hook or a guardrail to stop its run, so code must not catch it."""
    try:
        return await callback
    except Exception as error:
        raise EndsTheCall(error) from error


def _strict_defaults(schema: Mapping[str, Any]) -> Arguments:
    """A strict schema requires every argument, and has lost each default that was None."""
    defaults = {}
    for name, field in schema.get("properties", {}).items():
        if "default" in field:
            defaults[name] = field["default"]
        elif {"type": "null"} in field.get("anyOf", ()):
            defaults[name] = None
    return defaults
