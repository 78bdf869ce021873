"""Gives each call of a host tool interrupts of its own.

LangGraph counts a step's interrupts and sub-graphs, and counts again when the step is replayed. A
paused program is not replayed, so with the step's counts one call would get another's answer.
"""

import inspect
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from langchain_core.runnables.config import var_child_runnable_config
from langgraph.errors import GraphBubbleUp, GraphInterrupt

from agent_sandbox._host_tools.definition import EndsTheCall, HostTool, Invocation, NeedsAnswer
from agent_sandbox.integrations._langchain import _compat

_KEPT = "langgraph"


@dataclass(frozen=True)
class _IsolatedTool(HostTool):
    pass


@dataclass
class _Asked:
    """What one invocation has asked so far.

    Attributes:
        first_subgraph: Its sub-agents' checkpoints are stored under this number and the next ones.
        own_answers: The answers to the interrupts of the tool itself.
        subgraph_interrupt: The id of the latest interrupt, if a sub-agent raised that.
    """

    first_subgraph: int = field(default_factory=lambda: 1 + secrets.randbits(64))
    own_answers: list[object] = field(default_factory=list)
    subgraph_interrupt: str | None = None


def isolated(tool: HostTool) -> HostTool:
    if isinstance(tool, _IsolatedTool):
        return tool
    fields = dict(vars(tool))
    if tool.call is not None:
        fields["call"] = partial(_call, tool.call)
    if tool.acall is not None:
        fields["acall"] = partial(_acall, tool.acall)
    return _IsolatedTool(**fields)


def _call(call: Callable[[Invocation], object], invocation: Invocation) -> object:
    asked, scratchpad = _enter(invocation)
    with _translating(asked, scratchpad):
        result = call(invocation)
    return _await(result, asked, scratchpad) if inspect.isawaitable(result) else result


async def _acall(call: Callable[[Invocation], Awaitable[object]], invocation: Invocation) -> object:
    asked, scratchpad = _enter(invocation)
    return await _await(call(invocation), asked, scratchpad)


async def _await(
    result: Awaitable[object], asked: _Asked, scratchpad: _compat.Scratchpad
) -> object:
    with _translating(asked, scratchpad):
        return await result


def _enter(invocation: Invocation) -> tuple[_Asked, _compat.Scratchpad]:
    """Each call has its own copy of the context, so nothing has to be put back."""
    asked: _Asked = invocation.kept.setdefault(_KEPT, _Asked())
    answers_by_id = {}
    if invocation.answers and asked.subgraph_interrupt is None:
        asked.own_answers.append(invocation.answers[-1])
    elif asked.subgraph_interrupt is not None:
        answers_by_id[asked.subgraph_interrupt] = invocation.answers[-1]
    scratchpad = _compat.Scratchpad(
        asked.own_answers, answers_by_id, asked.first_subgraph, is_resuming=bool(invocation.answers)
    )
    if config := var_child_runnable_config.get():
        var_child_runnable_config.set(scratchpad.put_into(config))
    return asked, scratchpad


@contextmanager
def _translating(asked: _Asked, scratchpad: _compat.Scratchpad) -> Iterator[None]:
    try:
        yield
    except GraphInterrupt as raised:
        if not _compat.scratchpad_probe.passes():
            raise
        # Any other interrupts of a sub-agent are raised again once this one has its answer.
        first = next(iter(raised.args[0]), None)
        if scratchpad.has_interrupted:
            asked.subgraph_interrupt = None
        else:
            asked.subgraph_interrupt = first.id if first else ""
        raise NeedsAnswer(first.value if first else None) from None
    except GraphBubbleUp as raised:
        raise EndsTheCall(raised) from None
