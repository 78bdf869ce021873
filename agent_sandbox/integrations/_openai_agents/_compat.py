"""Every private name of the OpenAI Agents SDK that the integration depends on.

The SDK has no public id for a run, and with tracing off it has no callback for a run's end.
"""

import sys
from abc import abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from agents import RunContextWrapper, Span, get_current_span, run_context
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

# Applications store RunStates, so this key must stay as it is.
_RESUME_TOKENS_KEY = "agent_sandbox_tickets"


def _has_span_links() -> bool:
    kinds = (spans.NoOpSpan, spans.SpanImpl)
    return all(hasattr(kind, "_prev_span_token") for kind in kinds)


def _has_method(kind: type, name: str) -> Callable[[], bool]:
    return lambda: hasattr(kind, name)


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


class ResumeTokens:
    """A list among a context's approvals. A RunState keeps those, also through JSON.

    Attributes:
        record: The SDK's object that holds the list. A RunState makes a copy of it.
        tokens: The list.
    """

    def __init__(self, context: RunContextWrapper[Any]) -> None:
        record = context._approvals.setdefault(_RESUME_TOKENS_KEY, run_context._ApprovalRecord())
        self.record: object = record
        self.tokens: list[str] = record.rejected


def has_resume_tokens(context: RunContextWrapper[Any]) -> bool:
    return resume_probe.passes() and _RESUME_TOKENS_KEY in context._approvals


def has_unfinished_calls(context: RunContextWrapper[Any]) -> bool:
    """A run that ends without an error and with such calls is waiting for approval."""
    if not resume_probe.passes():
        return False
    return not all(call.completed for call in context._tool_invocations.values())


class SessionBase(BaseSandboxSession):
    """The SDK's session, with names of our own for its private hooks and helpers."""

    @abstractmethod
    async def _start_sandbox(self) -> None: ...

    @abstractmethod
    async def _close_sandbox(self) -> None: ...

    @abstractmethod
    async def _run_command(self, command: list[str], timeout: float | None) -> ExecResult: ...

    async def _checked_path(self, path: Path, *, for_write: bool = False) -> str:
        return str(await self._validate_path_access(path, for_write=for_write))

    def _paths_not_to_persist(self) -> set[Path]:
        return self._persist_workspace_skip_relpaths()

    async def _ensure_backend_started(self) -> None:
        await self._start_sandbox()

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
