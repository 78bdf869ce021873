"""Every private name of the OpenAI Agents SDK that the integration depends on.

The SDK has no public id for a run, and with tracing off it has no callback for a run's end. It
tells a tool neither the run's session nor the call's place in the model's message. Those two are
read from the variables of its coroutines, which are suspended while the tool runs.
"""

import asyncio
import gc
import inspect
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from agents import RunContextWrapper, Session, Span, get_current_span, run_context
from agents.sandbox import Manifest
from agents.sandbox.session import (
    BaseSandboxClient,
    BaseSandboxSession,
    SandboxSession,
    SandboxSessionState,
)
from agents.sandbox.types import ExecResult
from agents.tracing import AgentSpanData, spans

from agent_sandbox.integrations._probe import Probe

# Applications store RunStates, so these keys must stay as they are.
_RESUME_TOKENS_KEY = "agent_sandbox_tickets"
_PROGRESS_KEY = "agent_sandbox_progress"
_RUNNER_VARIABLES = {"session", "conversation_id", "current_task_span", "current_span"}
_CALL_VARIABLES = {"self", "task_state", "func_tool", "tool_context"}


def _has_span_links() -> bool:
    kinds = (spans.NoOpSpan, spans.SpanImpl)
    return all(hasattr(kind, "_prev_span_token") for kind in kinds)


def _has_method(kind: type, name: str) -> Callable[[], bool]:
    return lambda: hasattr(kind, name)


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
    "a Session's later turn gets a fresh sandbox, unless the run is inside scope(key)",
    {"AgentRunner's variables": _plain_runner, "start_streaming's variables": _streaming_runner},
)
order_probe = Probe(
    "openai-agents",
    "the calls of one message may run out of order",
    {"_FunctionToolBatchExecutor": _tool_caller, "_FunctionToolTaskState.order": _calls_have_order},
)
_CLIENT_METHODS = (
    "_validate_manifest_for_create",
    "_wrap_session",
    "_deserialize_session_state_payload",
)
_SESSION_METHODS = (
    "_ensure_backend_started",
    "_shutdown_backend",
    "_after_start_failed",
    "_exec_internal",
    "_validate_path_access",
    "_persist_workspace_skip_relpaths",
    "_set_start_state_preserved",
    "_can_reuse_restorable_snapshot_workspace",
    "_after_start",
)
client_probe = Probe(
    "openai-agents",
    "SandboxClient's sessions may fail, or stay open until they expire",
    {
        **{name: _has_method(BaseSandboxClient, name) for name in _CLIENT_METHODS},
        **{name: _has_method(BaseSandboxSession, name) for name in _SESSION_METHODS},
        "SandboxSession._inner": lambda: "_inner" in SandboxSession.__annotations__,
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


class Conversation(NamedTuple):
    """The arguments of `Runner.run` that say where the earlier turns are kept."""

    session: Session | None = None
    conversation_id: str | None = None


def conversation_of(span: Span[Any]) -> Conversation:
    """Ask the runner that started this task's span, or this agent's."""
    if session_probe.passes():
        for _, frame in _suspended_in(_plain_runner() | _streaming_runner()):
            variables = frame.f_locals
            if span is variables.get("current_task_span") or span is variables.get("current_span"):
                return Conversation(variables.get("session"), variables.get("conversation_id"))
    return Conversation()


def earlier_calls(context: RunContextWrapper[Any]) -> list[tuple[str, asyncio.Task[Any]]]:
    """The tool's name and the task of each call under way that precedes this one in its message."""
    if resume_probe.passes() and len(unfinished_calls(context)) < 2:
        return []
    if not order_probe.passes():
        return []
    calls = [(task, frame.f_locals) for task, frame in _suspended_in(_tool_caller())]
    own = next((call for _, call in calls if call.get("tool_context") is context), None)
    if own is None:
        return []
    return [
        (call["func_tool"].name, task)
        for task, call in calls
        if call["self"] is own["self"] and call["task_state"].order < own["task_state"].order
    ]


def _suspended_in(codes: frozenset[CodeType]) -> Iterator[tuple[asyncio.Task[Any], FrameType]]:
    """The frames of these functions in all of this loop's tasks."""
    # Hashing a code object is slow.
    wanted = set(map(id, codes))
    for task in asyncio.all_tasks():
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


class SessionBase(BaseSandboxSession):
    """The SDK's session, with names of our own for its private hooks and helpers."""

    @abstractmethod
    async def _start_sandbox(self) -> bool:
        """Returns whether the sandbox has the files that this session left."""

    @abstractmethod
    async def _workspace_is_ready(self) -> None: ...

    @abstractmethod
    async def _close_sandbox(self) -> None: ...

    @abstractmethod
    async def _run_command(self, command: list[str], timeout: float | None) -> ExecResult: ...

    async def _checked_path(self, path: Path, *, for_write: bool = False) -> str:
        return str(await self._validate_path_access(path, for_write=for_write))

    def _paths_not_to_persist(self) -> set[Path]:
        return self._persist_workspace_skip_relpaths()

    async def _ensure_backend_started(self) -> None:
        self._has_its_files = await self._start_sandbox()
        if self._has_its_files:
            self._set_start_state_preserved(True)

    async def _can_reuse_restorable_snapshot_workspace(self) -> bool:
        # Another branch of the session may have written the SDK's snapshot since.
        return self._has_its_files

    async def _after_start(self) -> None:
        await self._workspace_is_ready()

    async def _shutdown_backend(self) -> None:
        await self._close_sandbox()

    async def _after_start_failed(self) -> None:
        await self._close_sandbox()

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None
    ) -> ExecResult:
        return await self._run_command([str(word) for word in command], timeout)


def validate_manifest(client: BaseSandboxClient[None], manifest: Manifest) -> Manifest:
    return client._validate_manifest_for_create(manifest)


def wrap_session(client: BaseSandboxClient[None], session: SessionBase) -> SandboxSession:
    return client._wrap_session(session)


async def shut_down(session: SandboxSession) -> None:
    await session._inner._shutdown_backend()


def deserialize_state(
    payload: Mapping[str, object], kind: type[SandboxSessionState]
) -> SandboxSessionState:
    return BaseSandboxClient._deserialize_session_state_payload(payload, kind)
