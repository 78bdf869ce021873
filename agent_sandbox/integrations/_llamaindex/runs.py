"""Follows LlamaIndex's workflow runs by their spans, to tell which agent a call belongs to."""

import inspect
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from llama_index.core.agent.workflow import AgentWorkflow, BaseWorkflowAgent
from llama_index.core.instrumentation.span_handlers import NullSpanHandler
from llama_index_instrumentation import get_dispatcher
from workflows import Context, Workflow
from workflows.errors import WorkflowRuntimeError

from agent_sandbox._agents import runs
from agent_sandbox._agents.runs import APPLICATION, UNKNOWN, Caller, Run, new_id
from agent_sandbox.integrations._llamaindex import _compat
from agent_sandbox.integrations._llamaindex.approvals import RunApprovals

# Applications store Contexts, so this key must stay as it is.
_RESUME_TOKEN_KEY = "agent_sandbox_ticket"
_CONTEXT_GIVEN = "agent_sandbox.context_given"
_LOSS_REASON = "the run that it belonged to was over"


class WorkflowRun:
    """One run of a workflow."""

    def __init__(
        self, span_id: str, workflow: Workflow, outer: "WorkflowRun | None", context_given: bool
    ) -> None:
        self.span_id = span_id
        self.outer = outer
        self.name = type(workflow).__name__
        if isinstance(workflow, BaseWorkflowAgent) and workflow.name:
            self.name = workflow.name
        self.has_hand_offs = isinstance(workflow, AgentWorkflow)
        self.run = Run("llamaindex", nested=outer is not None)
        self.is_conversation = context_given and self.run.is_top
        is_agent = isinstance(workflow, BaseWorkflowAgent | AgentWorkflow)
        self.approvals = RunApprovals(self.run, one_call_per_step=is_agent)
        self.has_resume_token = False

    @property
    def path(self) -> tuple[str, ...]:
        above = self.outer.path if self.outer else ()
        return (*above, self.name)

    @property
    def run_ids(self) -> tuple[str, ...]:
        above = self.outer.run_ids if self.outer else ()
        return (*above, self.run.id)

    def end(self) -> None:
        if self.run.is_paused:
            return
        # A later turn's steps have the same keys, and must not get this turn's replies.
        self.run.replay_caches.clear()
        if self.is_conversation:
            self.run.is_paused = True
        else:
            self.run.end()


_current: ContextVar[WorkflowRun | None] = ContextVar("agent_sandbox.workflow", default=None)
current_workflow_run = _current.get


class _Tracker(NullSpanHandler):
    def capture_propagation_context(self) -> dict[str, Any]:
        """This is called inside `run()`, and what it returns reaches the run's span."""
        return {_CONTEXT_GIVEN: True} if _compat.agent_was_given_context() else {}

    def span_enter(  # type: ignore[override]
        self, id_: str, bound_args: inspect.BoundArguments, instance: Any = None, **_: Any
    ) -> None:
        # This runs in the workflow's own task, whose context every step then inherits.
        if _compat.is_run_span(instance, bound_args.arguments):
            tags = _compat.propagated_tags(bound_args.arguments)
            context_given = tags.get(_CONTEXT_GIVEN, False)
            _current.set(WorkflowRun(id_, instance, _current.get(), context_given))

    def span_exit(self, id_: str, *_: Any, **__: Any) -> None:
        workflow_run = _current.get()
        if workflow_run is not None and workflow_run.span_id == id_:
            workflow_run.end()

    span_drop = span_exit


def step_context() -> Context | None:
    try:
        return Context.get_step_context()
    except WorkflowRuntimeError:
        return None


def known_caller() -> Caller:
    """The caller, as far as it can be told without awaiting the Context's store."""
    workflow_run = _current.get()
    if workflow_run is not None:
        return Caller(workflow_run.run, workflow_run.path, run_ids=workflow_run.run_ids)
    if step_context() is None:
        return APPLICATION
    # A step is running, yet its run's span was not recognised. The probe warns if it knows why.
    _compat.runs_probe.passes()
    return UNKNOWN


async def caller() -> Caller:
    workflow_run = _current.get()
    ctx = step_context()
    if workflow_run is None or ctx is None:
        return known_caller()
    if workflow_run.has_hand_offs:
        name = await _compat.current_agent_name(ctx)
        if name is None:
            return UNKNOWN
        workflow_run.name = name
    if not workflow_run.has_resume_token:
        await _exchange_resume_token(workflow_run, ctx)
    return known_caller()


async def _exchange_resume_token(workflow_run: WorkflowRun, ctx: Context) -> None:
    """Use the Context's token to resume the earlier run, and leave a new token in its place.

    A token works once, so two runs restored from one `Context.to_dict()` never share a sandbox.
    """
    earlier_token = await ctx.store.get(_RESUME_TOKEN_KEY, default=None)
    if workflow_run.has_resume_token:
        return
    workflow_run.has_resume_token = True
    run = workflow_run.run
    if isinstance(earlier_token, str):
        workflow_run.is_conversation = run.is_top
        if not run.resume((earlier_token, run.is_top)):
            # The probe warns if a new release of the framework is the cause.
            _compat.conversations_probe.passes()
            run.loss_reason = _LOSS_REASON
    token = new_id()
    # A typed state has no field for the token.
    with suppress(ValueError, AttributeError):
        await ctx.store.set(_RESUME_TOKEN_KEY, token)
        run.allow_resume((token, run.is_top))


runs.frameworks["llamaindex"] = lambda: _current.get() is not None
get_dispatcher().add_span_handler(_Tracker())
