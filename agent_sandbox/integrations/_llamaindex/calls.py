"""One call, from the caller's history in its Context to the mark that it leaves there."""

import hashlib
from dataclasses import replace
from functools import partial

from workflows import Context

from agent_sandbox._agents.approvals import Edited
from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.replies import Reply
from agent_sandbox._agents.runs import Caller
from agent_sandbox._agents.tool import Call, CodeTool
from agent_sandbox._gate import Decision
from agent_sandbox.integrations._llamaindex import _compat, runs
from agent_sandbox.integrations._llamaindex.runs import WorkflowRun


def reply(core: CodeTool, arguments: object) -> Reply:
    """A blocking call cannot pause a workflow, so here `Ask` is a denial."""
    workflow_run = runs.current_workflow_run()
    ctx = runs.step_context()
    if workflow_run is not None and ctx is not None:
        workflow_run.load_from_thread(ctx)
    call = core.parse(arguments, runs.known_caller(core))
    if isinstance(call, Reply):
        return call
    try:
        return call.finish(call.decide())
    finally:
        if workflow_run is not None and ctx is not None:
            workflow_run.save_from_thread(ctx)


async def areply(core: CodeTool, arguments: object) -> Reply:
    caller = await runs.caller(core)
    workflow_run = runs.current_workflow_run()
    ctx = runs.step_context()
    if workflow_run is None or ctx is None:
        call = core.parse(arguments, caller)
        return call if isinstance(call, Reply) else await call.afinish(await call.adecide())
    step = runs.step_that_calls(core.name)
    if step is not None:
        save = partial(workflow_run.save, ctx)
        await workflow_run.order.wait_for_earlier(ctx, step, core.config, save)
    try:
        call = core.parse(arguments, caller)
        answer = call if isinstance(call, Reply) else await _carry_out(call, workflow_run, ctx)
        if step is not None:
            workflow_run.order.finish(step)
        return answer
    finally:
        # This is also reached when the step is suspended, just before its question is asked.
        await workflow_run.save(ctx)


async def _carry_out(call: Call, workflow_run: WorkflowRun, ctx: Context) -> Reply:
    can_ask = call.tool.has_gate and _compat.approvals_probe.passes()
    # Any other step runs again only if its author wants that, as with a retry.
    is_replayable = can_ask or (workflow_run.is_agent and _compat.steps_probe.passes())
    if not is_replayable:
        return await call.afinish(await call.adecide())
    name = f"{workflow_run.name_next_call()}/{_digest(call.request.code, call.request.language)}"
    batch = workflow_run.progress.batch_of(name)

    async def finish(decision: Decision) -> Reply:
        # Another copy of the Context may have approved the code as it was.
        edit = _digest(decision.arguments) if isinstance(decision, Edited) else ""
        caller = _recorded(call.context.caller, workflow_run, batch + edit, name)
        context = CallContext(call.tool.config, caller)
        return await replace(call, context=context).afinish(decision)

    if can_ask:
        return await workflow_run.approvals.decide_and_finish(call, ctx, finish)
    return await finish(await call.adecide())


def _recorded(caller: Caller, workflow_run: WorkflowRun, batch: str, name: str) -> Caller:
    """The caller, for a call whose result a store gives again when its step is replayed."""
    on_mark = partial(workflow_run.progress.add, call=name)
    return replace(caller, history=replace(caller.history, batch=batch, call=name, on_mark=on_mark))


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
