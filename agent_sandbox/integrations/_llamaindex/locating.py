"""`current_sandbox` in a workflow: the sandbox as the message's earlier calls leave it."""

import asyncio

from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.calls import Tool
from agent_sandbox._agents.current import Locator
from agent_sandbox.integrations._llamaindex import runs


def locator_for(core: Tool) -> Locator:
    def context() -> CallContext:
        workflow_run = runs.current_workflow_run()
        ctx = runs.step_context()
        if workflow_run is not None and ctx is not None:
            workflow_run.load_from_thread(ctx)
            # The earlier calls need the run's loop, so that must not wait for them.
            while not workflow_run.is_own_thread() and (call := runs.earlier_call(core)):
                call.result()
            # The next turn must find this sandbox even if no code runs in this one.
            workflow_run.save_from_thread(ctx)
        return CallContext(core.config, runs.known_caller(core))

    async def acontext() -> CallContext:
        caller = await runs.caller(core)
        workflow_run = runs.current_workflow_run()
        ctx = runs.step_context()
        if workflow_run is not None and ctx is not None:
            while call := runs.earlier_call(core):
                await asyncio.wrap_future(call)
            await workflow_run.save(ctx)
        return CallContext(core.config, caller)

    return Locator(context, acontext)
