"""Follows LlamaIndex's workflow runs by their spans, to tell which agent a call belongs to."""

import inspect
import os
import sys
from contextlib import suppress
from contextvars import ContextVar
from types import FrameType
from typing import Any

from llama_index.core.agent.workflow import AgentWorkflow, BaseWorkflowAgent
from llama_index.core.instrumentation.span_handlers import NullSpanHandler
from llama_index_instrumentation import get_dispatcher
from workflows import Context, Workflow
from workflows.errors import WorkflowRuntimeError

from agent_sandbox._agents import runs
from agent_sandbox._agents.runs import APPLICATION, UNKNOWN, Caller, Run
from agent_sandbox.integrations._llamaindex_approvals import Questions

_TICKET = "agent_sandbox_ticket"
_CONTEXT_GIVEN = "agent_sandbox.context_given"
_GONE = "the run that it belonged to was over"


class Flow:
    """One run of a workflow."""

    def __init__(self, span_id: str, workflow: Workflow, outer: "Flow | None", kept: bool) -> None:
        self.span_id, self.outer = span_id, outer
        self.name = workflow.name if isinstance(workflow, BaseWorkflowAgent) else None
        self.name = self.name or type(workflow).__name__
        self.hands_off = isinstance(workflow, AgentWorkflow)
        self.run = Run("llamaindex", nested=outer is not None)
        self.is_conversation = kept and self.run.is_top
        is_agent = isinstance(workflow, BaseWorkflowAgent | AgentWorkflow)
        self.questions = Questions(self.run, one_call_a_step=is_agent)
        self.has_ticket = False

    @property
    def path(self) -> tuple[str, ...]:
        return (*(self.outer.path if self.outer else ()), str(self.name))

    @property
    def run_ids(self) -> tuple[str, ...]:
        return (*(self.outer.run_ids if self.outer else ()), self.run.id)

    def end(self) -> None:
        if not self.run.paused:
            self.run.ledgers.clear()  # a later turn's steps have the same names
        if self.is_conversation or self.run.paused:
            self.run.paused = True
        else:
            self.run.end()


_flow: ContextVar[Flow | None] = ContextVar("agent_sandbox.workflow", default=None)
current_flow = _flow.get


class _Tracker(NullSpanHandler):
    def capture_propagation_context(self) -> dict[str, Any]:
        """Called inside `run()`. No span says whether the application passed that a Context."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code is not inspect.unwrap(Workflow.run).__code__:
            frame = frame.f_back
        if frame is None:
            return {}
        workflow = frame.f_locals.get("self")
        while frame := frame.f_back:
            if frame.f_code in _AGENT_RUNS and frame.f_locals.get("self") is workflow:
                return {_CONTEXT_GIVEN: frame.f_locals.get("ctx") is not None}
        return {}

    def span_enter(  # type: ignore[override]
        self, id_: str, bound_args: inspect.BoundArguments, instance: Any = None, **_: Any
    ) -> None:
        # This runs in the workflow's own task, whose context every step then inherits.
        if isinstance(instance, Workflow) and "init_state" in bound_args.arguments:
            given = (bound_args.arguments.get("tags") or {}).get(_CONTEXT_GIVEN, False)
            _flow.set(Flow(id_, instance, _flow.get(), given))

    def span_exit(self, id_: str, *_: Any, **__: Any) -> None:
        if (flow := _flow.get()) is not None and flow.span_id == id_:
            flow.end()

    span_drop = span_exit


_AGENT_RUNS = {inspect.unwrap(kind.run).__code__ for kind in (BaseWorkflowAgent, AgentWorkflow)}


def step_context() -> Context | None:
    try:
        return Context.get_step_context()
    except WorkflowRuntimeError:
        return None


def known_caller() -> Caller:
    """The caller, as far as it can be told without awaiting the Context's store."""
    if (flow := _flow.get()) is None:
        return APPLICATION if step_context() is None else UNKNOWN
    return Caller(flow.run, flow.path, run_ids=flow.run_ids)


async def caller() -> Caller:
    if (flow := _flow.get()) is not None and (ctx := step_context()) is not None:
        if flow.hands_off:
            flow.name = await ctx.store.get("current_agent_name")
        if not flow.has_ticket:
            await _exchange_ticket(flow, ctx)
    return known_caller()


async def _exchange_ticket(flow: Flow, ctx: Context) -> None:
    """Trade the Context's ticket for a new one.

    A ticket works once, so two runs restored from one `Context.to_dict()` never share a sandbox.
    """
    shown = await ctx.store.get(_TICKET, default=None)
    if flow.has_ticket:
        return
    flow.has_ticket, run = True, flow.run
    if isinstance(shown, str):
        flow.is_conversation = run.is_top
        if not run.resume((shown, run.is_top)):
            run.loss = _GONE
    ticket = os.urandom(16).hex()
    with suppress(ValueError, AttributeError):  # a typed state has no room for it
        await ctx.store.set(_TICKET, ticket)
        run.park((ticket, run.is_top))


runs.frameworks["llamaindex"] = lambda: _flow.get() is not None
get_dispatcher().add_span_handler(_Tracker())
