"""One call, from the caller's history in its Context to the mark that it leaves there."""

import hashlib
from contextvars import ContextVar
from dataclasses import replace
from functools import partial

from workflows import Context
from workflows.events import Event

from agent_sandbox._agents.approvals import Edited
from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.calls import Call, Tool
from agent_sandbox._agents.lease_requests import store_of
from agent_sandbox._agents.pauses import Paused
from agent_sandbox._agents.replies import Reply
from agent_sandbox._gate import Decision
from agent_sandbox._host_tools.definition import Tools
from agent_sandbox._result import OutputChunk
from agent_sandbox.integrations._llamaindex import _compat, code_act, runs
from agent_sandbox.integrations._llamaindex.bookmarks import Bookmark
from agent_sandbox.integrations._llamaindex.runs import WorkflowRun

# Host tools inherit this, and so can tell that their step is busy with a call.
_in_call_of: ContextVar[WorkflowRun | None] = ContextVar("agent_sandbox.call", default=None)


def reply(core: Tool, arguments: object) -> Reply:
    """A blocking call cannot pause a workflow, so here `Ask` is a denial."""
    workflow_run = runs.current_workflow_run()
    ctx = runs.step_context()
    if workflow_run is not None and ctx is not None:
        workflow_run.load_from_thread(ctx)
    call = core.parse(arguments, runs.known_caller(core))
    if isinstance(call, Reply):
        return call
    if workflow_run is None or ctx is None:
        return call.finish(call.decide())
    call.context.stream_to(partial(workflow_run.call_soon, _publish, ctx, core.name))
    token = _in_call_of.set(workflow_run)
    try:
        return call.finish(call.decide())
    finally:
        _in_call_of.reset(token)
        workflow_run.save_from_thread(ctx)


async def areply(core: Tool, arguments: object, *, with_agents_tools: bool = False) -> Reply:
    caller = await runs.caller(core)
    workflow_run = runs.current_workflow_run()
    ctx = runs.step_context()
    # A host tool that runs code itself has no step of its own to suspend.
    if workflow_run is None or ctx is None or _in_call_of.get() is workflow_run:
        call = core.parse(arguments, caller)
        return call if isinstance(call, Reply) else await call.afinish(await call.adecide())
    step = runs.step_that_calls(core.name)
    if step is not None:
        save = partial(workflow_run.save, ctx)
        await workflow_run.order.wait_for_earlier(ctx, step, core.config, save)
    token = _in_call_of.set(workflow_run)
    try:
        answer = core.parse(arguments, caller)
        if not isinstance(answer, Reply):
            tools = await code_act.offered_tools(workflow_run, ctx) if with_agents_tools else {}
            answer = await _carry_out(answer, workflow_run, ctx, tools)
        if step is not None:
            workflow_run.order.finish(step)
        return answer
    finally:
        _in_call_of.reset(token)
        # This is also reached when the step is suspended, just before its question is asked.
        await workflow_run.save(ctx)


async def _carry_out(call: Call, workflow_run: WorkflowRun, ctx: Context, tools: Tools) -> Reply:
    _equip(call, ctx, tools)
    may_ask = call.tool.has_gate or bool(call.context.provisions.tools)
    can_ask = may_ask and _compat.approvals_probe.passes()
    # Any other step runs again only if its author wants that, as with a retry.
    is_replayable = can_ask or (workflow_run.is_agent and _compat.steps_probe.passes())
    if not is_replayable:
        return await call.afinish(await call.adecide())
    replayable = _ReplayableCall(call, workflow_run, ctx)
    if can_ask:
        return await workflow_run.approvals.decide_and_finish(replayable, ctx)
    return await replayable.recorded().afinish(await call.adecide())


class _ReplayableCall:
    def __init__(self, call: Call, workflow_run: WorkflowRun, ctx: Context) -> None:
        self.call = call
        self._ctx = ctx
        self._progress = workflow_run.progress
        code = _digest(*call.identity)
        self.name = f"{workflow_run.name_next_call()}/{code}"
        self._batch = self._progress.batch_of(self.name)
        has_store = store_of(call.tool.config, call.context.entry) is not None
        self.is_recorded = has_store and self.name in self._progress.states

    async def start(self, decision: Decision) -> Reply | Paused:
        # Another copy of the Context may have approved the code as it was.
        edit = _digest(decision.arguments) if isinstance(decision, Edited) else ""
        return await self.recorded(edit).astart(decision)

    async def resume(self, bookmark: Bookmark, answer: object) -> Reply | Paused:
        return await self.recorded().aresume(bookmark.token, answer, bookmark.calls_made)

    def recorded(self, edit: str = "") -> Call:
        """The call, such that a store gives its result again when its step is replayed."""
        caller = self.call.context.caller
        on_mark = partial(self._progress.add, call=self.name)
        history = replace(caller.history, batch=self._batch + edit, call=self.name, on_mark=on_mark)
        context = CallContext(self.call.tool.config, replace(caller, history=history))
        call = replace(self.call, context=context)
        _equip(call, self._ctx, self.call.context.provisions.tools)
        return call


def _equip(call: Call, ctx: Context, tools: Tools) -> None:
    """A tool that the options or a scope name takes the place of the agent's."""
    call.context.provisions.tools = {**tools, **call.context.provisions.tools}
    call.context.stream_to(partial(_publish, ctx, call.tool.name))


def _publish(ctx: Context, tool: str, chunk: OutputChunk) -> None:
    """The event's class is LlamaIndex's own, so that any of its serializers can store it."""
    fields = {"text": str(chunk), "stream": chunk.stream, "tool_name": tool}
    ctx.write_event_to_stream(Event(type="sandbox_output", **fields))


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
