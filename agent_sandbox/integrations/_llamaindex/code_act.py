"""The tools that a CodeActAgent's prompt offers to its model's code."""

import inspect
from collections import Counter
from dataclasses import replace

from llama_index.core.agent.workflow import AgentWorkflow, CodeActAgent
from llama_index.core.tools import FunctionTool
from workflows import Context

from agent_sandbox._host_tools.definition import HostTool, Tools, python_name
from agent_sandbox.integrations._llamaindex import _compat
from agent_sandbox.integrations._llamaindex.host_tools import from_tool
from agent_sandbox.integrations._llamaindex.runs import WorkflowRun

_NOT_OFFERED = ("execute", "handoff")


async def offered_tools(workflow_run: WorkflowRun, ctx: Context) -> Tools:
    """The prompt shows each as a blocking function, under its function's name and not its own."""
    agent = workflow_run.workflow()
    if isinstance(agent, AgentWorkflow):
        agent = agent.agents.get(workflow_run.name)
    if not isinstance(agent, CodeActAgent):
        return {}
    tools = [
        tool
        for tool in await agent.get_tools(await _compat.users_message(ctx))
        if isinstance(tool, FunctionTool) and tool.metadata.name not in _NOT_OFFERED
    ]
    shown_names = Counter(map(_shown_name, tools))
    by_own_name = {}
    by_shown_name = {}
    for tool in tools:
        host_tool = _in_order_shown(from_tool(tool), tool)
        by_own_name[python_name(host_tool.name)] = host_tool
        # An MCP server's tools all have functions of one name, which so stands for none of them.
        name = _shown_name(tool)
        if name.isidentifier() and shown_names[name] == 1:
            by_shown_name[name] = host_tool
    return by_own_name | by_shown_name


def _shown_name(tool: FunctionTool) -> str:
    return getattr(tool.real_fn, "__name__", "")


def _in_order_shown(host_tool: HostTool, tool: FunctionTool) -> HostTool:
    places = {name: n for n, name in enumerate(inspect.signature(tool.real_fn).parameters)}
    parameters = sorted(host_tool.parameters, key=lambda each: places.get(each.name, len(places)))
    return replace(host_tool, parameters=tuple(parameters))
