"""Tells which run of the OpenAI Agents SDK a call belongs to, from its spans.

The SDK has no public id for a run, and with tracing off no callback for its end. So this reads
private names, which the contract tests pin. Without them a call loses state, and never shares it.
"""

import os
import sys
from collections.abc import Hashable
from typing import Any
from weakref import WeakSet

from agents import RunContextWrapper, Span, get_current_span
from agents import run_context as sdk

from agent_sandbox._agents import runs
from agent_sandbox._agents.runs import APPLICATION, UNKNOWN, Caller, Run
from agent_sandbox._gate import Decision

_OF_A_RUN = {"task", "agent", "turn", "function", "handoff", "guardrail"}
_TICKETS = "agent_sandbox_tickets"
_GONE = "it did not outlast the pause for approval"

# A record that is not among these is a copy, which only a RunState makes.
_first_hand: WeakSet[Any] = WeakSet()


class Task:
    """One call of `Runner.run`. It is kept on the span that lasts as long."""

    def __init__(self, span: Span[Any], context: RunContextWrapper[Any], *, nested: bool) -> None:
        self.run = Run("openai-agents", nested=nested)
        self.run.id = _run_id(span)
        self.decisions: dict[Hashable, Decision] = {}
        """What the gate said of calls that are about to run, so that it is asked once."""
        self._context, self._finish = context, span.finish
        self._ticket = os.urandom(16).hex()
        self._record: Any = None
        self._is_resumed = False
        if hasattr(context, "_approvals") and hasattr(sdk, "_ApprovalRecord"):
            self._exchange_ticket()
        vars(span).update(finish=self._finished, agent_sandbox_task=self)

    def _exchange_ticket(self) -> None:
        """The ticket rides among the approvals, which a RunState keeps, also through JSON."""
        self._record = self._context._approvals.setdefault(_TICKETS, sdk._ApprovalRecord())
        tickets = self._record.rejected
        if tickets and self._record not in _first_hand:
            self._is_resumed = True
            # With several, the application shares one context between runs: none proves anything.
            if len(tickets) > 1 or not self.run.resume(tickets[0]):
                self.run.loss = _GONE
            tickets.clear()
        _first_hand.add(self._record)
        tickets.append(self._ticket)

    def _finished(self, reset_current: bool = False) -> None:
        # The runner calls this in a `finally`. Its own caller may be handling an older exception.
        passing = getattr(sys.exception(), "__traceback__", None)
        failed = passing is not None and passing.tb_frame is sys._getframe(1)
        calls = getattr(self._context, "_tool_invocations", {}).values()
        if self.run.agents and not failed and not all(call.completed for call in calls):
            self.run.paused = True
            self.run.park(self._ticket)
        else:
            self.run.end()
            if self._record is not None and self._ticket in self._record.rejected:
                self._record.rejected.remove(self._ticket)
        if self._is_resumed:
            _first_hand.discard(self._record)
        self._finish(reset_current)


def _spans() -> tuple[list[Span[Any]], bool]:
    """From the current span outwards, and whether that is all: a finished one has no parent."""
    spans, span = [], get_current_span()
    while isinstance(span, Span):
        spans.append(span)
        if (token := getattr(span, "_prev_span_token", None)) is None:
            return spans, False
        span = token.old_value
    return spans, True


def identify(context: RunContextWrapper[Any]) -> tuple[Caller, Task | None]:
    spans, whole = _spans()
    ours = [span for span in spans if span.span_data.type in _OF_A_RUN]
    kinds = [span.span_data.type for span in ours]
    if "agent" not in kinds or "task" in kinds[: kinds.index("agent")]:
        return APPLICATION if whole and not ours else UNKNOWN, None
    # With `include_task_and_turn_spans` off there is no task, and the agent's span stands in.
    agents = [at for at, kind in enumerate(kinds) if kind == "agent"]
    tasks = [at + (kinds[at + 1 : at + 2] == ["task"]) for at in agents]
    at = tasks[0]
    if not whole and ours[at] is spans[-1]:
        return UNKNOWN, None  # the run is over
    task = getattr(ours[at], "agent_sandbox_task", None) or Task(
        ours[at], context, nested=not whole or at + 1 < len(ours)
    )
    path = tuple(ours[at].span_data.name for at in reversed(agents))
    run_ids = tuple(_run_id(ours[at]) for at in reversed(tasks))
    return Caller(task.run, path, run_ids=run_ids), task


def _run_id(span: Span[Any]) -> str:
    """A sub-agent may need its parent's id before the parent has called a tool and has a Task."""
    task: Task | None = getattr(span, "agent_sandbox_task", None)
    return task.run.id if task else vars(span).setdefault("agent_sandbox_id", os.urandom(16).hex())


def notice_resumption(context: RunContextWrapper[Any]) -> None:
    """So that a resumed run closes its sandboxes even if it never calls a tool again."""
    if _TICKETS in getattr(context, "_approvals", ()):
        identify(context)


runs.frameworks["openai-agents"] = lambda: any(s.span_data.type in _OF_A_RUN for s in _spans()[0])
