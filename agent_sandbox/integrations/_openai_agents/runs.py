"""Tells which run of the OpenAI Agents SDK a call belongs to, from its spans."""

from collections.abc import Hashable
from typing import Any
from weakref import WeakSet

from agents import RunContextWrapper, Span, get_current_span

from agent_sandbox._agents import runs
from agent_sandbox._agents.runs import APPLICATION, UNKNOWN, Caller, Run, new_id
from agent_sandbox._gate import Decision
from agent_sandbox.integrations._openai_agents import _compat

_RUN_SPAN_TYPES = {"task", "agent", "turn", "function", "handoff", "guardrail"}
_LOSS_REASON = "it did not outlast the pause for approval"

# A record of resume tokens that is not among these is a copy, which only a RunState makes.
_original_records: WeakSet[object] = WeakSet()


class Task:
    """One call of `Runner.run`. It is kept on the span that lasts as long as the call."""

    def __init__(self, span: Span[Any], context: RunContextWrapper[Any], *, nested: bool) -> None:
        self.run = Run("openai-agents", nested=nested)
        self.run.id = _run_id(span)
        self.decisions: dict[Hashable, Decision] = {}
        """What the gate said of calls that are about to run, so that it is asked only once."""
        self._context = context
        self._token = new_id()
        self._stored: _compat.ResumeTokens | None = None
        self._is_resumed = False
        if _compat.resume_probe.passes():
            self._stored = _compat.ResumeTokens(context)
            self._exchange_token(self._stored)
        _compat.on_finish(span, self._finish)
        vars(span)["agent_sandbox_task"] = self

    def _exchange_token(self, stored: _compat.ResumeTokens) -> None:
        """Use a RunState's token to resume the earlier run, and leave a new token in its place."""
        if stored.tokens and stored.record not in _original_records:
            self._is_resumed = True
            # Several tokens mean that runs shared one context, so none identifies this run.
            if len(stored.tokens) > 1 or not self.run.resume(stored.tokens[0]):
                self.run.loss_reason = _LOSS_REASON
            stored.tokens.clear()
        _original_records.add(stored.record)
        stored.tokens.append(self._token)

    def _finish(self, has_failed: bool) -> None:
        stored = self._stored
        if self.run.agents and not has_failed and _compat.has_unfinished_calls(self._context):
            self.run.is_paused = True
            self.run.allow_resume(self._token)
        else:
            self.run.end()
            if stored is not None and self._token in stored.tokens:
                stored.tokens.remove(self._token)
        if stored is not None and self._is_resumed:
            _original_records.discard(stored.record)


def identify(context: RunContextWrapper[Any]) -> tuple[Caller, Task | None]:
    if not _compat.spans_probe.passes():
        return (APPLICATION if get_current_span() is None else UNKNOWN), None
    chain, is_complete = _compat.span_chain()
    spans = [span for span in chain if span.span_data.type in _RUN_SPAN_TYPES]
    if is_complete and not spans:
        return APPLICATION, None
    types = [span.span_data.type for span in spans]
    if "agent" not in types or "task" in types[: types.index("agent")]:
        return UNKNOWN, None
    agent_spans = []
    task_spans = []
    for index, span in enumerate(spans):
        if types[index] == "agent":
            agent_spans.append(span)
            # With `include_task_and_turn_spans` off there is no task, and the agent stands in.
            has_task = types[index + 1 : index + 2] == ["task"]
            task_spans.append(spans[index + 1] if has_task else span)
    own_span = task_spans[0]
    if not is_complete and own_span is chain[-1]:
        # Its span has finished, so the run is over.
        return UNKNOWN, None
    task = _task_of(own_span)
    if task is None:
        task = Task(own_span, context, nested=not is_complete or own_span is not spans[-1])
    path = tuple(span.span_data.name for span in reversed(agent_spans))
    run_ids = tuple(_run_id(span) for span in reversed(task_spans))
    return Caller(task.run, path, run_ids=run_ids), task


def _task_of(span: Span[Any]) -> Task | None:
    return getattr(span, "agent_sandbox_task", None)


def _run_id(span: Span[Any]) -> str:
    """A sub-agent may need its parent's id before the parent has called a tool and has a Task."""
    task = _task_of(span)
    if task is not None:
        return task.run.id
    run_id: str = vars(span).setdefault("agent_sandbox_id", new_id())
    return run_id


def track_if_resumed(context: RunContextWrapper[Any]) -> None:
    """A resumed run has to close its sandboxes even if it never calls a tool again."""
    if _compat.has_resume_tokens(context):
        identify(context)


def _is_inside_a_run() -> bool:
    chain, _ = _compat.span_chain()
    return any(span.span_data.type in _RUN_SPAN_TYPES for span in chain)


runs.frameworks["openai-agents"] = _is_inside_a_run
