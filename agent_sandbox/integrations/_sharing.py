"""Which tools share an agent's sandbox. A model's message gives only their names."""

from agent_sandbox._agents.calls import Tool
from agent_sandbox._agents.lru import LruCache
from agent_sandbox._agents.tool_config import ToolConfig

_tools: LruCache[tuple[str, str], bool] = LruCache(10_000)


def register(tool: Tool) -> None:
    _tools.put((tool.config.digest, tool.name), True)


def shares_sandbox(tool: ToolConfig, name: str) -> bool:
    """Whether a call of the tool with this name may reach the sandbox that `tool` uses."""
    if tool.per == "call":
        return False
    return name == tool.name or _tools.get((tool.digest, name)) is not None
