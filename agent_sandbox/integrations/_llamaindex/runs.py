"""Follows LlamaIndex's workflow runs by their spans, to tell which agent a call belongs to."""

import asyncio
import inspect
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import closing, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from llama_index.core.agent.workflow import AgentOutput, AgentWorkflow, BaseWorkflowAgent, ToolCall
from llama_index.core.instrumentation.span_handlers import NullSpanHandler
from llama_index_instrumentation import get_dispatcher
from workflows import Context, Workflow
from workflows.errors import WorkflowRuntimeError
from workflows.events import StartEvent

from agent_sandbox._agents import runs
from agent_sandbox._agents.calls import Tool
from agent_sandbox._agents.history import History
from agent_sandbox._agents.runs import APPLICATION, UNKNOWN, Caller, Run, new_id
from agent_sandbox.integrations._llamaindex import _compat
from agent_sandbox.integrations._llamaindex.approvals import RunApprovals
from agent_sandbox.integrations._llamaindex.order import CallOrder
from agent_sandbox.integrations._progress import Progress, no_marks

# Applications store Contexts, so these keys must stay as they are.
_RESUME_TOKEN_KEY = "agent_sandbox_ticket"
_PROGRESS_KEY = "agent_sandbox_progress"
_CONTEXT_GIVEN = "agent_sandbox.context_given"
_LOSS_REASON = "the run that it belonged to was over"
# The caller may itself be holding the Context's lock, or its loop. So no wait is longer than this.
_CONTEXT_WAIT_SECONDS = 2


class WorkflowRun:
    """One run of a workflow."""

    def __init__(
        self,
        span_id: str,
        workflow: Workflow,
        outer: "WorkflowRun | None",
        context_given: bool,
        is_new_turn: bool,
    ) -> None:
        self.span_id = span_id
        self.outer = outer
        self.workflow = weakref.ref(workflow)
        self.name = type(workflow).__name__
        if isinstance(workflow, BaseWorkflowAgent) and workflow.name:
            self.name = workflow.name
        self.has_hand_offs = isinstance(workflow, AgentWorkflow)
        self.run = Run("llamaindex", nested=outer is not None)
        self.is_conversation = context_given and self.run.is_top
        self.is_agent = isinstance(workflow, BaseWorkflowAgent | AgentWorkflow)
        self.approvals = RunApprovals(
            self.run, one_call_per_step=self.is_agent, is_new_turn=is_new_turn
        )
        self.order = CallOrder(self.approvals.poller)
        self.progress = Progress()
        self._is_continued = context_given
        self._resumes_steps = not is_new_turn
        self._token: str | None = None
        self._can_be_resumed = False
        self._calls_in_step: dict[str, tuple[object, int]] = {}
        self._loop = asyncio.get_running_loop()
        self._thread = threading.current_thread()

    @property
    def path(self) -> tuple[str, ...]:
        above = self.outer.path if self.outer else ()
        return (*above, self.name)

    @property
    def run_ids(self) -> tuple[str, ...]:
        above = self.outer.run_ids if self.outer else ()
        return (*above, self.run.id)

    def caller(self, tool: Tool) -> Caller:
        progress = self.progress
        history = History(
            marks=progress.marks, older_marks=no_marks, source=progress.id, on_mark=progress.add
        )
        # Nobody comes back for the sandbox of any other sub-agent, so no store need keep it.
        may_pause = tool.has_gate or bool(tool.config.sandbox.tools)
        is_durable = self.run.is_top or self._is_continued or may_pause
        durable_id = progress.id if is_durable else None
        return Caller(
            self.run, self.path, run_ids=self.run_ids, durable_id=durable_id, history=history
        )

    def start_message(self, agent: str) -> None:
        """The model has answered, so no step from before will be replayed."""
        if self.has_hand_offs:
            self.name = agent
        self._resumes_steps = False
        self._calls_in_step.clear()
        self.progress.forget_calls()
        self.order.start_message()

    def name_next_call(self) -> str:
        """A name that is the same in each replay of the running step, in any process."""
        step = _step_name()
        _, attempt = _compat.current_step()
        earlier, count = self._calls_in_step.get(step, (None, 0))
        count = count + 1 if earlier is attempt else 1
        self._calls_in_step[step] = (attempt, count)
        return f"{step}/{count}"

    async def load(self, ctx: Context) -> None:
        """Go on from what the Context holds. Only a run's first call has to."""
        if self._token is not None:
            return
        earlier_token = await ctx.store.get(_RESUME_TOKEN_KEY, default=None)
        stored = await ctx.store.get(_PROGRESS_KEY, default=None)
        if self._token is None:
            self._token = new_id()
            self._resume(earlier_token, self._restore(stored))

    async def save(self, ctx: Context) -> None:
        writing = asyncio.ensure_future(self._write(ctx))
        await asyncio.wait([writing], timeout=_CONTEXT_WAIT_SECONDS)
        if writing.done():
            writing.result()

    def is_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def call_soon(self, function: Callable[..., object], *arguments: object) -> None:
        # A thread may outlive the run's loop.
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(function, *arguments)

    def load_from_thread(self, ctx: Context) -> None:
        """`load`, for a blocking call. On the run's own loop, it works if nothing has to wait."""
        if self._token is not None:
            return
        loading = self._load_with_name(ctx)
        if self.is_own_thread():
            with closing(loading), suppress(StopIteration):
                loading.send(None)
        else:
            self._wait_from_thread(loading)

    async def _load_with_name(self, ctx: Context) -> None:
        # A run that was restored in the middle of a message has not seen whose message it is.
        if self.has_hand_offs:
            self.name = await _compat.current_agent_name(ctx) or self.name
        await self.load(ctx)

    def save_from_thread(self, ctx: Context) -> None:
        if self._token is not None:
            self._wait_from_thread(self._write(ctx))

    def _wait_from_thread(self, work: Coroutine[Any, Any, None]) -> None:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        if not self.is_own_thread():
            with suppress(TimeoutError):
                future.result(_CONTEXT_WAIT_SECONDS)

    def _restore(self, stored: Any) -> bool:
        progress = Progress.from_json(stored)
        if progress is None:
            return False
        self.progress = progress
        self._is_continued = True
        if self._resumes_steps:
            self.order.restore(stored.get("steps"))
            self.approvals.open_question = stored.get("question")
        else:
            progress.forget_calls()
        return True

    def _resume(self, token: object, has_progress: bool) -> None:
        """Take over the live sandboxes of the run that left this token in the Context.

        A token works once, so two runs restored from one `Context.to_dict()` never share a sandbox.
        """
        if not isinstance(token, str):
            return
        self.is_conversation = self.run.is_top
        if not self.run.resume((token, self.run.is_top)):
            # The probe warns if a new release of the framework is the cause.
            _compat.conversations_probe.passes()
            if self.progress.marks or not has_progress:
                self.run.loss_reason = _LOSS_REASON

    async def _write(self, ctx: Context) -> None:
        # A typed state has no fields for these.
        with suppress(ValueError, AttributeError):
            if await ctx.store.get(_RESUME_TOKEN_KEY, default=None) != self._token:
                await ctx.store.set(_RESUME_TOKEN_KEY, self._token)
                self._allow_resume()
            steps = {"steps": self.order.to_json(), "question": self.approvals.open_question}
            await ctx.store.set(_PROGRESS_KEY, self.progress.to_json() | steps)

    def _allow_resume(self) -> None:
        if not self._can_be_resumed:
            self._can_be_resumed = True
            self.run.allow_resume((self._token, self.run.is_top))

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


class _CallingStep(NamedTuple):
    """An agent's step that carries out one of its model's calls."""

    span_id: str
    name: str
    tool: str
    workflow_run: WorkflowRun


_calling_step: ContextVar[_CallingStep | None] = ContextVar("agent_sandbox.step", default=None)


class _Tracker(NullSpanHandler):
    def capture_propagation_context(self) -> dict[str, Any]:
        """This is called inside `run()`, and what it returns reaches the run's span."""
        return {_CONTEXT_GIVEN: True} if _compat.agent_was_given_context() else {}

    def span_enter(  # type: ignore[override]
        self, id_: str, bound_args: inspect.BoundArguments, instance: Any = None, **_: Any
    ) -> None:
        arguments = bound_args.arguments
        workflow_run = _current.get()
        if _compat.is_run_span(instance, arguments):
            context_given = _compat.propagated_tags(arguments).get(_CONTEXT_GIVEN, False)
            is_new_turn = any(isinstance(value, StartEvent) for value in arguments.values())
            # This runs in the workflow's own task, whose context every step then inherits.
            _current.set(WorkflowRun(id_, instance, workflow_run, context_given, is_new_turn))
        elif workflow_run is not None and workflow_run.is_agent:
            for value in arguments.values():
                _enter_step(workflow_run, id_, value)

    def span_exit(self, id_: str, *_: Any, result: Any = None, **__: Any) -> None:
        _exit(id_, is_suspended=result is None)

    def span_drop(self, id_: str, *_: Any, **__: Any) -> None:
        _exit(id_, is_suspended=False)


def _enter_step(workflow_run: WorkflowRun, span_id: str, event: object) -> None:
    # Only the exact types count: `isinstance` is slow for models, and this sees every span.
    if type(event) is AgentOutput:
        workflow_run.start_message(event.current_agent_name)
    elif type(event) is ToolCall and _compat.steps_probe.passes():
        name = _step_name()
        outer = _calling_step.get()
        # A subclass may wrap the step, and then each layer has a span.
        if outer is None or outer.workflow_run is not workflow_run:
            _calling_step.set(_CallingStep(span_id, name, event.tool_name, workflow_run))
            workflow_run.order.enter(name, event.tool_name)


def _exit(span_id: str, *, is_suspended: bool) -> None:
    workflow_run = _current.get()
    step = _calling_step.get()
    if workflow_run is not None and workflow_run.span_id == span_id:
        workflow_run.end()
    elif step is not None and step.span_id == span_id:
        _calling_step.set(None)
        if not is_suspended:
            step.workflow_run.order.finish(step.name)
        step.workflow_run.order.leave(step.name)


def _step_name() -> str:
    step, _ = _compat.current_step()
    return "/".join(map(str, step))


def step_context() -> Context | None:
    try:
        return Context.get_step_context()
    except WorkflowRuntimeError:
        return None


def step_that_calls(tool: str) -> str | None:
    """The name of the running step, if it carries out a model's call of this tool."""
    step = _calling_step.get()
    if step is None or step.workflow_run is not _current.get() or step.tool != tool:
        return None
    return step.name


def earlier_call(tool: Tool) -> Future[None] | None:
    """The end of a running call for the tool's sandbox, from earlier in this step's message."""
    step = _calling_step.get()
    if step is None or step.workflow_run is not _current.get():
        return None
    return step.workflow_run.order.attempt_before(step.name, tool.config)


def known_caller(tool: Tool) -> Caller:
    """The caller, as far as it can be told without awaiting the Context's store."""
    workflow_run = _current.get()
    if workflow_run is not None:
        return workflow_run.caller(tool)
    if step_context() is None:
        return APPLICATION
    # A step is running, yet its run's span was not recognised. The probe warns if it knows why.
    _compat.runs_probe.passes()
    return UNKNOWN


async def caller(tool: Tool) -> Caller:
    workflow_run = _current.get()
    ctx = step_context()
    if workflow_run is None or ctx is None:
        return known_caller(tool)
    if workflow_run.has_hand_offs:
        name = await _compat.current_agent_name(ctx)
        if name is None:
            return UNKNOWN
        workflow_run.name = name
    await workflow_run.load(ctx)
    return known_caller(tool)


runs.frameworks["llamaindex"] = lambda: _current.get() is not None
get_dispatcher().add_span_handler(_Tracker())
