"""Every private name of LlamaIndex and its workflows that the integration depends on."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from llama_index.core.agent.workflow import AgentWorkflow, BaseWorkflowAgent
from llama_index.core.tools import FunctionTool
from llama_index.core.tools.function_tool import sync_to_async
from workflows import Context, Workflow
from workflows.events import Event

from agent_sandbox._host_tools.definition import NeedsAnswer
from agent_sandbox.integrations._probe import Probe

_CURRENT_AGENT = "current_agent_name"
_INITIAL_STATE = "init_state"
_TAGS = "tags"
_USERS_MESSAGE = "user_msg_str"
_CALLBACK = "_async_callback"


def _code_of(function: Any) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None)


_WORKFLOW_RUN = _code_of(Workflow.run)
_AGENT_RUNS = {_code_of(BaseWorkflowAgent.run), _code_of(AgentWorkflow.run)}


def _run_function_takes(parameter: str) -> bool:
    """The function is local to its factory, and the runtime has loaded that factory's module."""
    module = import_module("workflows.runtime.types.step_function")
    constants = module.create_workflow_run_function.__code__.co_consts
    return any(parameter in code.co_varnames for code in constants if isinstance(code, CodeType))


def _results() -> ModuleType:
    """It is imported late, so that the tool still works if it is gone."""
    return import_module("workflows.runtime.types.results")


def _has_fields(class_name: str, *names: str) -> bool:
    fields = dataclasses.fields(getattr(_results(), class_name))
    return set(names) <= {field.name for field in fields}


runs_probe = Probe(
    "llama-index-workflows",
    "its agents cannot be told apart and each of their calls gets a fresh sandbox",
    {_INITIAL_STATE: lambda: _run_function_takes(_INITIAL_STATE)},
)
hand_offs_probe = Probe(
    "llama-index-core",
    "the agents of an AgentWorkflow cannot be told apart and each call gets a fresh sandbox",
    {},
)
conversations_probe = Probe(
    "llama-index-core",
    "a later turn with the same Context gets a fresh sandbox, unless it is inside scope(key)",
    {
        "Workflow.run": lambda: _WORKFLOW_RUN,
        "the ctx of an agent's run": lambda: all(
            code is not None and "ctx" in code.co_varnames for code in _AGENT_RUNS
        ),
        _TAGS: lambda: _run_function_takes(_TAGS),
    },
)
steps_probe = Probe(
    "llama-index-workflows",
    "the calls of one message may run out of order",
    {
        "StepWorkerStateContextVar": lambda: _results().StepWorkerStateContextVar,
        "StepWorkerContext": lambda: _has_fields("StepWorkerContext", "state"),
        "StepWorkerState": lambda: _has_fields("StepWorkerState", "step_name", "work_item_id"),
    },
)
approvals_probe = Probe(
    "llama-index-workflows",
    "a workflow cannot be paused and Ask is a denial",
    {
        "StepWorkerStateContextVar": lambda: _results().StepWorkerStateContextVar,
        "StepWorkerContext": lambda: _has_fields("StepWorkerContext", "state", "returns"),
        "StepWorkerState": lambda: _has_fields("StepWorkerState", "step_name", "work_item_id"),
        "collected_waiters": lambda: _has_fields("StepWorkerState", "collected_waiters"),
        "StepWorkerWaiter": lambda: _has_fields(
            "StepWorkerWaiter", "waiter_id", "waiting_for_event"
        ),
        "DeleteWaiter": lambda: "waiter_id" in _results().DeleteWaiter.model_fields,
        "Returns": lambda: _has_fields("Returns", "return_values"),
        "AddWaiter": lambda: (
            {"waiter_id", "event_type", "timeout"} <= _results().AddWaiter.model_fields.keys()
        ),
    },
)
own_questions_probe = Probe(
    "llama-index-workflows",
    "a host tool that waits for an event fails",
    {
        "StepWorkerStateContextVar": lambda: _results().StepWorkerStateContextVar,
        "StepWorkerContext": lambda: _has_fields("StepWorkerContext", "state", "returns"),
        "collected_waiters": lambda: _has_fields("StepWorkerState", "collected_waiters"),
        "StepWorkerWaiter": lambda: _has_fields("StepWorkerWaiter", *_Answered._fields),
        "Returns": lambda: _has_fields("Returns", "return_values"),
        "WaitingForEvent": lambda: "add" in _results().WaitingForEvent.__annotations__,
        "AddWaiter": lambda: (
            {"waiter_event", "requirements"} <= _results().AddWaiter.model_fields.keys()
        ),
    },
)
callbacks_probe = Probe(
    "llama-index-core",
    "the return types of FunctionTools are not shown",
    {_CALLBACK: lambda: _CALLBACK in FunctionTool.__init__.__code__.co_names},
)


class Waiting(NamedTuple):
    """The arguments of a `wait_for_event`."""

    waiter_id: str
    event_type: type[Event]
    question: Event | None
    requirements: dict[str, Any]
    timeout: float | None

    def is_answered_by(self, answer: object) -> bool:
        """None stands for a time-out. A restored waiter forgets its requirements for a moment."""
        if answer is None:
            return True
        wanted = self.requirements.items()
        is_match = all(getattr(answer, name, None) == value for name, value in wanted)
        return isinstance(answer, self.event_type) and is_match


class _Answered(NamedTuple):
    """What `wait_for_event` reads of a waiter."""

    waiter_id: str
    resolved_event: object
    timed_out: bool


def is_run_span(instance: object, arguments: Mapping[str, Any]) -> bool:
    """Whether a span with these arguments lasts for a whole run of a workflow."""
    return isinstance(instance, Workflow) and _INITIAL_STATE in arguments


def propagated_tags(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """From a run's span, what the span handlers' `capture_propagation_context` returned."""
    return arguments.get(_TAGS) or {}


def agent_was_given_context() -> bool:
    """From inside `Workflow.run`: whether the application passed the agent's `run` a Context.

    No span tells that, because the agent makes a Context of its own if it was given none.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _WORKFLOW_RUN:
        frame = frame.f_back
    if frame is None:
        return False
    workflow = frame.f_locals.get("self")
    while frame := frame.f_back:
        if frame.f_code in _AGENT_RUNS and frame.f_locals.get("self") is workflow:
            return frame.f_locals.get("ctx") is not None
    return False


async def current_agent_name(ctx: Context) -> str | None:
    """The agent of an AgentWorkflow that has control. This name can be checked only in a run."""
    name = await ctx.store.get(_CURRENT_AGENT, default=None)
    if isinstance(name, str):
        return name
    hand_offs_probe.warn([_CURRENT_AGENT])
    return None


def current_step() -> tuple[tuple[str, str | None], object]:
    """A key that is the same in each replay of the running step, and an object for this attempt."""
    attempt = _results().StepWorkerStateContextVar.get()
    return (attempt.state.step_name, attempt.state.work_item_id), attempt


def retire_waiter(waiter_id: str, never_sent: type[Event]) -> None:
    """Make a waiter that has just been answered wait for an event that never comes.

    The step's last command deletes the waiter, but only if the step completes. This goes before it.
    """
    results = _results()
    command = results.AddWaiter(waiter_id=waiter_id, event_type=never_sent, timeout=None)
    results.StepWorkerStateContextVar.get().returns.return_values.insert(-1, command)


def waiters() -> dict[str, type[Event]]:
    """For each waiter of the running step, oldest first, what it waits for."""
    state = _results().StepWorkerStateContextVar.get().state
    return {waiter.waiter_id: waiter.waiting_for_event for waiter in state.collected_waiters}


def add_idle_waiter(waiter_id: str, never_sent: type[Event]) -> None:
    """Add a waiter that lasts until the running step completes, and does not suspend it."""
    delete_waiter_at_end(waiter_id)
    retire_waiter(waiter_id, never_sent)


def delete_waiter_at_end(waiter_id: str) -> None:
    results = _results()
    command = results.DeleteWaiter(waiter_id=waiter_id)
    results.StepWorkerStateContextVar.get().returns.return_values.append(command)


@contextmanager
def only_these_answers(
    answers: Mapping[str, object], on_question: Callable[[Waiting], object]
) -> Iterator[None]:
    """Hide the step's waiters from a host tool, and turn a wait of its own into `NeedsAnswer`."""
    results = _results()
    attempt = results.StepWorkerStateContextVar.get()
    answered = [_Answered(name, answer, answer is None) for name, answer in answers.items()]
    state = dataclasses.replace(attempt.state, collected_waiters=answered)
    apart = dataclasses.replace(attempt, state=state, returns=results.Returns(return_values=[]))
    token = results.StepWorkerStateContextVar.set(apart)
    try:
        yield
    except results.WaitingForEvent as wait:
        add = wait.add
        waiting = Waiting(
            add.waiter_id, add.event_type, add.waiter_event, add.requirements, add.timeout
        )
        on_question(waiting)
        raise NeedsAnswer(waiting) from None
    finally:
        results.StepWorkerStateContextVar.reset(token)


async def users_message(ctx: Context) -> str:
    """What an agent gives to its tool retriever."""
    return str(await ctx.store.get(_USERS_MESSAGE, default=""))


def has_callback(tool: FunctionTool) -> bool:
    return not callbacks_probe.passes() or getattr(tool, _CALLBACK) is not None


def runs_in_executor(function: object) -> bool:
    """Whether it is the async form that a FunctionTool makes of a blocking function."""
    return getattr(function, "__code__", None) is sync_to_async(print).__code__
