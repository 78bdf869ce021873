"""Checks the `tools` option."""

from collections.abc import Iterable, Mapping
from importlib import import_module

from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._host_tools.definition import HostTool, Tools, python_name
from agent_sandbox._host_tools.functions import from_function
from agent_sandbox._protocol.messages import MAX_NAME_LENGTH

# For each framework's package, the module whose `from_tool` takes that framework's tools.
_ADAPTERS = {
    "langchain_core": "agent_sandbox.integrations._langchain.host_tools",
    "llama_index": "agent_sandbox.integrations._llamaindex.host_tools",
    "agents": "agent_sandbox.integrations._openai_agents.host_tools",
}


def host_tools(given: object) -> Tools:
    if isinstance(given, str | Mapping) or callable(given) or _adapter_for(given):
        raise InvalidArgumentError("tools must be a list, as in tools=[query_db].")
    if not isinstance(given, Iterable):
        raise InvalidArgumentError(f"tools must be a list, not {type(given).__name__}.")
    tools: dict[str, HostTool] = {}
    for tool in map(host_tool, given):
        name = python_name(tool.name)
        if name in tools or name == "ToolError":
            raise InvalidArgumentError(f"The name {name} is taken. Rename the tool {tool.name!r}.")
        if len(name.encode()) > MAX_NAME_LENGTH:
            raise InvalidArgumentError(f"The name of the tool {name[:40]}… is too long.")
        names = [python_name(parameter.name) for parameter in tool.parameters]
        if len(set(names)) < len(names):
            raise InvalidArgumentError(f"Two parameters of {tool.name!r} have one name in Python.")
        tools[name] = tool
    return tools


def host_tool(given: object) -> HostTool:
    if isinstance(given, HostTool):
        return given
    if adapter := _adapter_for(given):
        tool: HostTool = import_module(adapter).from_tool(given)
        return tool
    if not callable(given):
        raise InvalidArgumentError(
            f"A tool must be a function or a framework's tool, not {type(given).__name__}."
        )
    return from_function(given)


def _adapter_for(given: object) -> str | None:
    """A framework is imported only once the application has passed one of its objects."""
    packages = (kind.__module__.partition(".")[0] for kind in type(given).__mro__)
    return next((_ADAPTERS[package] for package in packages if package in _ADAPTERS), None)
