"""The private names of the OpenAI Agents SDK that the tools depend on.

The SDK has no public id for a run, and with tracing off it has no callback for a run's end. It
tells a tool neither the run's session nor the call's place in the model's message. Those two are
read from the variables of its coroutines, which are suspended while the tool runs.

Only `Agent.as_tool` can stop in the middle of a call to ask. It leaves its nested run's state
with the SDK, which shows that state's approvals and calls the tool again. A paused program leaves
such a state too.
"""

import asyncio
import copy
import gc
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from importlib import import_module
from types import CodeType, FrameType
from typing import Any, NamedTuple

from agents import (
    Agent,
    FunctionTool,
    RunConfig,
    RunContextWrapper,
    RunHooks,
    RunState,
    Session,
    Span,
    ToolApprovalItem,
    get_current_span,
    run_context,
)
from agents.mcp import MCPServer, MCPUtil
from agents.tool_context import ToolContext
from agents.tracing import AgentSpanData, spans

from agent_sandbox.integrations._probe import Probe

# Applications store RunStates, so these keys must stay as they are.
_RESUME_TOKENS_KEY = "agent_sandbox_tickets"
_PROGRESS_KEY = "agent_sandbox_progress"
_RUNNER_VARIABLES = {
    "session",
    "conversation_id",
    "previous_response_id",
    "current_task_span",
    "current_span",
    "current_agent",
    "context_wrapper",
    "hooks",
    "run_config",
    "sandbox_runtime",
}
_CALL_VARIABLES = {"self", "task_state", "func_tool", "tool_call", "tool_context"}


def _has_span_links() -> bool:
    kinds = (spans.NoOpSpan, spans.SpanImpl)
    return all(hasattr(kind, "_prev_span_token") for kind in kinds)


def _code_with(variables: set[str], functions: Mapping[str, object]) -> frozenset[CodeType]:
    """The code of those of the functions that have all these variables."""
    codes = [inspect.unwrap(f).__code__ for f in functions.values() if inspect.isfunction(f)]
    return frozenset(code for code in codes if variables <= {*code.co_varnames, *code.co_cellvars})


@cache
def _plain_runner() -> frozenset[CodeType]:
    return _code_with(_RUNNER_VARIABLES, vars(import_module("agents.run").AgentRunner))


@cache
def _streaming_runner() -> frozenset[CodeType]:
    return _code_with(_RUNNER_VARIABLES, vars(import_module("agents.run_internal.run_loop")))


@cache
def _tool_caller() -> frozenset[CodeType]:
    executor = import_module("agents.run_internal.tool_execution")._FunctionToolBatchExecutor
    return _code_with(_CALL_VARIABLES, vars(executor))


def _calls_have_order() -> bool:
    state = import_module("agents.run_internal.tool_execution")._FunctionToolTaskState
    return "order" in state.__annotations__


def has_names(module: str, *names: str) -> Callable[[], bool]:
    return lambda: all(hasattr(import_module(module), name) for name in names)


def _has_tool_fields(*names: str) -> Callable[[], bool]:
    return lambda: FunctionTool.__dataclass_fields__.keys() >= set(names)


def _state_holds_a_question() -> bool:
    agent = Agent[None](name="probe")
    call = {"type": "function_call", "call_id": "probe", "name": "probe", "arguments": "{}"}
    state = state_that_asks(ToolApprovalItem(agent, call), RunContextWrapper(None), "note")
    (item,) = state.get_interruptions()
    before = answer_in(state, item)
    state.approve(item)
    return (before, answer_in(state, item), note_in(state)) == (None, True, "note")


def _executor_looks_for_nested_runs() -> bool:
    executor = import_module("agents.run_internal.tool_execution")._FunctionToolBatchExecutor
    return "peek_agent_tool_run_result" in executor._execute_single_tool_body.__code__.co_names


spans_probe = Probe(
    "openai-agents",
    "its agents cannot be told apart and each of their calls gets a fresh sandbox",
    {
        "Span._prev_span_token": _has_span_links,
        "Span.__dict__": lambda: hasattr(spans.NoOpSpan(AgentSpanData("probe")), "__dict__"),
    },
)
resume_probe = Probe(
    "openai-agents",
    "a sandbox does not outlast a pause for approval, unless the run is inside scope(key)",
    {
        "RunContextWrapper._approvals": lambda: RunContextWrapper(None)._approvals == {},
        "RunContextWrapper._tool_invocations": lambda: (
            RunContextWrapper(None)._tool_invocations == {}
        ),
        "_ApprovalRecord": lambda: run_context._ApprovalRecord().rejected == [],
        "_ToolInvocationRecord": lambda: hasattr(run_context._ToolInvocationRecord, "completed"),
    },
)
session_probe = Probe(
    "openai-agents",
    "a Session's later turn gets a fresh sandbox, unless the run is inside scope(key), and a run's "
    "hooks do not see the code's calls of tools",
    {"AgentRunner's variables": _plain_runner, "start_streaming's variables": _streaming_runner},
)
order_probe = Probe(
    "openai-agents",
    "the calls of one message may run out of order",
    {"_FunctionToolBatchExecutor": _tool_caller, "_FunctionToolTaskState.order": _calls_have_order},
)
pause_probe = Probe(
    "openai-agents",
    "code cannot pause for approval, and its calls of tools that need one are denied",
    {
        "agent_tool_state": has_names(
            "agents.agent_tool_state",
            "consume_agent_tool_run_result",
            "get_agent_tool_state_scope",
            "peek_agent_tool_run_result",
            "record_agent_tool_resume_state",
        ),
        "FunctionTool._agent_instance": _has_tool_fields("_agent_instance", "_is_agent_tool"),
        "RunState._current_step": _state_holds_a_question,
        "_execute_single_tool_body": _executor_looks_for_nested_runs,
        "_ToolInvocationRecord.executed": lambda: hasattr(
            run_context._ToolInvocationRecord, "executed"
        ),
    },
)
tools_probe = Probe(
    "openai-agents",
    "its own tools cannot be passed as `tools`",
    {
        "agents.tool": has_names(
            "agents.tool", "invoke_function_tool", "set_function_tool_failure_error_function"
        ),
        "evaluate_function_tool_approval": has_names(
            "agents.util._approvals", "evaluate_function_tool_approval"
        ),
        "FunctionTool._mcp_tool_binding": _has_tool_fields("_mcp_tool_binding", "_agent_instance"),
    },
)


def span_chain() -> tuple[list[Span[Any]], bool]:
    """The spans from the current one outwards, and whether they reach the outermost.

    They do not if one of them has finished, since that clears its link to its parent.
    """
    chain = []
    span = get_current_span()
    while isinstance(span, Span):
        chain.append(span)
        token = getattr(span, "_prev_span_token", None)
        if token is None:
            return chain, False
        span = token.old_value
    return chain, True


def on_finish(span: Span[Any], callback: Callable[[bool], None]) -> None:
    """Call back just before a run's span finishes, with whether the run failed."""
    finish = span.finish

    def notify_and_finish(reset_current: bool = False) -> None:
        # The runner calls this in a `finally`. An exception counts only if it is passing through
        # that frame, because the runner's own caller may be handling an older one.
        traceback = getattr(sys.exception(), "__traceback__", None)
        callback(traceback is not None and traceback.tb_frame is sys._getframe(1))
        finish(reset_current)

    vars(span)["finish"] = notify_and_finish


class Runner(NamedTuple):
    """What one call of `Runner.run` was given, and where it is now. All are None if unknown."""

    session: Session | None = None
    conversation_id: str | None = None
    previous_response_id: str | None = None
    current_agent: Agent[Any] | None = None
    context_wrapper: RunContextWrapper[Any] | None = None
    hooks: RunHooks[Any] | None = None
    run_config: RunConfig | None = None
    sandbox_runtime: Any = None


def runner_of(span: Span[Any], loop: asyncio.AbstractEventLoop | None = None) -> Runner:
    """Ask the runner that started this task's span, or this agent's."""
    if session_probe.passes():
        for _, frame in _suspended_in(_plain_runner() | _streaming_runner(), loop):
            variables = frame.f_locals
            if span is variables.get("current_task_span") or span is variables.get("current_span"):
                return Runner(*map(variables.get, Runner._fields))
    return Runner()


class OtherCall(NamedTuple):
    tool: str
    id: str
    is_earlier: bool
    task: asyncio.Task[Any]


def other_calls(context: RunContextWrapper[Any]) -> list[OtherCall]:
    """The calls under way that are in the same message as this one."""
    if resume_probe.passes() and len(unfinished_calls(context)) < 2:
        return []
    if not order_probe.passes():
        return []
    calls = [(task, frame.f_locals) for task, frame in _suspended_in(_tool_caller())]
    own = next((call for _, call in calls if call.get("tool_context") is context), None)
    if own is None:
        return []
    return [
        OtherCall(
            call["func_tool"].name,
            call["tool_call"].call_id,
            call["task_state"].order < own["task_state"].order,
            task,
        )
        for task, call in calls
        if call["self"] is own["self"] and call is not own
    ]


def _suspended_in(
    codes: frozenset[CodeType], loop: asyncio.AbstractEventLoop | None = None
) -> Iterator[tuple[asyncio.Task[Any], FrameType]]:
    """The frames of these functions in all of a loop's tasks. By default it is the running one."""
    # Hashing a code object is slow.
    wanted = set(map(id, codes))
    for task in asyncio.all_tasks(loop):
        awaited: object = task.get_coro()
        while awaited is not None:
            if inspect.iscoroutine(awaited) and id(awaited.cr_code) in wanted and awaited.cr_frame:
                yield task, awaited.cr_frame
            awaited = _awaited_by(awaited)


def _awaited_by(awaitable: object) -> object:
    for name in ("cr_await", "ag_await", "gi_yieldfrom"):
        if hasattr(awaitable, name):
            return getattr(awaitable, name)
    # One step of an async generator, as in a streamed response, has no attribute for the generator.
    for held in gc.get_referents(awaitable):
        if inspect.isasyncgen(held) or inspect.iscoroutine(held):
            return held
    return None


class ResumeTokens:
    """Two lists among a context's approvals. A RunState keeps those, also through JSON.

    Attributes:
        record: The SDK's object that holds the tokens. A RunState makes a copy of it.
        tokens: One token for each run of this context that is under way or paused.
        progress: The latest run's progress, as JSON.
    """

    def __init__(self, context: RunContextWrapper[Any]) -> None:
        record = context._approvals.setdefault(_RESUME_TOKENS_KEY, run_context._ApprovalRecord())
        self.record: object = record
        self.tokens: list[str] = record.rejected
        other = context._approvals.setdefault(_PROGRESS_KEY, run_context._ApprovalRecord())
        self.progress: list[str] = other.rejected


def has_resume_tokens(context: RunContextWrapper[Any]) -> bool:
    return resume_probe.passes() and _RESUME_TOKENS_KEY in context._approvals


def unfinished_calls(context: RunContextWrapper[Any]) -> list[str]:
    """Their ids. A run that ends without an error and with such calls is waiting for approval."""
    if not resume_probe.passes():
        return []
    return [name for name, call in context._tool_invocations.items() if not call.completed]


def has_begun(context: RunContextWrapper[Any], call_id: str) -> bool:
    if not (resume_probe.passes() and pause_probe.passes()):
        return False
    call = context._tool_invocations.get(call_id)
    return call is not None and call.executed


def let_ask_as(tool: FunctionTool, agent: Agent[Any]) -> None:
    """A RunState's JSON names agents, and the SDK finds them again only through such tools."""
    if pause_probe.passes():
        tool._is_agent_tool = True
        tool._agent_instance = agent


def state_that_asks(
    item: ToolApprovalItem, context: RunContextWrapper[Any], note: str
) -> RunState[Any]:
    """The state of a run that waits for one approval. It is never run."""
    state = RunState(context=context, original_input=note, starting_agent=item.agent)
    steps = import_module("agents.run_internal.run_steps")
    state._current_step = steps.NextStepInterruption(interruptions=[item])
    return state


def note_in(state: RunState[Any]) -> object:
    return state._original_input


def context_of(state: RunState[Any]) -> RunContextWrapper[Any]:
    assert state._context is not None
    return state._context


def answer_in(state: RunState[Any], item: ToolApprovalItem) -> bool | None:
    return context_of(state).get_approval_status(
        item.name or "",
        item.call_id or "",
        tool_namespace=item.tool_namespace,
        existing_pending=item,
    )


def leave_nested_state(context: ToolContext[Any], state: RunState[Any]) -> None:
    """If the tool returns now, the SDK shows that state's approvals in place of its output."""
    states = import_module("agents.agent_tool_state")
    scope = states.get_agent_tool_state_scope(context)
    states.record_agent_tool_resume_state(context.tool_call, state, scope_id=scope)


def nested_state(context: ToolContext[Any]) -> RunState[Any] | None:
    """That of the run which this call has left waiting for approval."""
    if context.tool_call is None or not pause_probe.passes():
        return None
    states = import_module("agents.agent_tool_state")
    scope = states.get_agent_tool_state_scope(context)
    left = states.peek_agent_tool_run_result(context.tool_call, scope_id=scope)
    return left.to_state() if left is not None and left.interruptions else None


def drop_nested_state(context: ToolContext[Any]) -> None:
    if context.tool_call is not None and pause_probe.passes():
        states = import_module("agents.agent_tool_state")
        scope = states.get_agent_tool_state_scope(context)
        states.consume_agent_tool_run_result(context.tool_call, scope_id=scope)


def agent_behind(tool: FunctionTool) -> Agent[Any] | None:
    agent: Agent[Any] | None = tool._agent_instance
    return agent


def raising_copy(tool: FunctionTool) -> FunctionTool:
    """A copy that raises where the tool would return words on its failure or its time-out."""
    raising = copy.copy(tool)
    raising.timeout_behavior = "raise_exception"
    import_module("agents.tool").set_function_tool_failure_error_function(raising, None)
    return raising


async def invoke(tool: FunctionTool, context: ToolContext[Any]) -> object:
    return await import_module("agents.tool").invoke_function_tool(
        function_tool=tool, context=context, arguments=context.tool_arguments
    )


async def needs_approval(tool: FunctionTool, context: ToolContext[Any]) -> bool:
    verdict = await import_module("agents.util._approvals").evaluate_function_tool_approval(
        tool, context, context.tool_arguments, context.tool_call_id
    )
    return bool(verdict.outcome != "invoke")


def as_agent_has_it(tool: FunctionTool, agent: object) -> FunctionTool:
    """In later releases, an agent's `mcp_config` may add a need of approval to an MCP tool."""
    apply = getattr(MCPUtil, "_apply_agent_approval_policy", None)
    return tool if apply is None else apply(tool, agent)


def is_mcp_tool(tool: FunctionTool) -> bool:
    return tool._mcp_tool_binding is not None


def mcp_source(tool: FunctionTool) -> tuple[MCPServer, Any] | None:
    """An MCP tool's server, and the server's definition of it."""
    source: Any = getattr(tool, "_mcp_server_ref", None)
    if hasattr(source, "resolve"):
        server, definition = source.resolve()
        return server, definition
    function = getattr(tool.on_invoke_tool, "_invoke_tool_impl", None)
    if isinstance(function, partial) and len(function.args) == 2:
        return function.args[0], function.args[1]
    return None
