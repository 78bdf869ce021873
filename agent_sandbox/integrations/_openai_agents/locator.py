"""Finds the calling agent for `current_sandbox`, which is given no context."""

import asyncio

from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.current import Locator
from agent_sandbox._agents.tool_config import ToolConfig
from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._gevent import running_loop
from agent_sandbox.integrations._openai_agents import runs


def locator_of(tool: ToolConfig) -> Locator:
    async def acontext() -> CallContext:
        loop = runs.loop_of_run()
        if loop is not None and loop is not asyncio.get_running_loop():
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(acontext(), loop))
        caller, task = runs.identify()
        if task is not None:
            await task.read_history(tool)
            caller = task.between_calls(caller, tool)
        return CallContext(tool, caller)

    def context() -> CallContext:
        outsider = runs.caller_outside_runs()
        if outsider is not None:
            return CallContext(tool, outsider)
        running = running_loop()
        loop = runs.loop_of_run() or running
        if loop is None:
            raise InvalidArgumentError(
                "A blocking tool cannot find this agent's sandbox before its first use. Make the "
                "tool async, and await acurrent_sandbox."
            )
        if loop is not running:
            return asyncio.run_coroutine_threadsafe(acontext(), loop).result()
        # This blocks the run's own loop, so the session cannot be read.
        caller, task = runs.identify()
        return CallContext(tool, caller if task is None else task.between_calls(caller, tool))

    return Locator(context, acontext)
