"""For the OpenAI Agents SDK: a sandbox tool, a ShellTool executor and a sandbox client."""

from typing import Unpack

from agent_sandbox._agents.coding_tools import all_tools
from agent_sandbox._agents.options import TextOptions, ToolOptions
from agent_sandbox._agents.tool import CodeTool
from agent_sandbox._config.options import lists_options, reject_unknown
from agent_sandbox._policy import Policy
from agent_sandbox.integrations import _sharing
from agent_sandbox.integrations._extras import needs_extra

with needs_extra("openai-agents"):
    from agents import FunctionTool

    from agent_sandbox.integrations._openai_agents import history
    from agent_sandbox.integrations._openai_agents.client import SandboxClient
    from agent_sandbox.integrations._openai_agents.shell import ShellExecutor
    from agent_sandbox.integrations._openai_agents.tool import function_tool_of

__all__ = ["SandboxClient", "sandbox_tool", "sandbox_tools", "shell_executor"]


@lists_options
def sandbox_tool(policy: Policy | None = None, **options: Unpack[ToolOptions]) -> FunctionTool:
    """Make a tool that runs a model's code, in a separate sandbox for each agent and sub-agent.

    Args:
        policy: What the code may use and reach. A scope can narrow it. By default, `Policy()`.
        **options

    Returns:
        The tool. To see its `Result`s, run the agent in a `scope()` and read `Scope.results`.

    Raises:
        InvalidArgumentError: If an option is invalid.
        FileError: If an input does not exist.
    """
    return function_tool_of(CodeTool(policy, **options))


@lists_options
def sandbox_tools(
    policy: Policy | None = None, **options: Unpack[ToolOptions]
) -> list[FunctionTool]:
    """Make the tools of a coding agent. Each agent has one sandbox behind them all.

    Args:
        policy: What the code may use and reach. A scope can narrow it. By default, `Policy()`.
        **options

    Returns:
        The tools run_code, run_command, read_file, write_file, edit_file, search and job_output.
        `name`, `description` and `instructions` apply to the first.

    Raises:
        InvalidArgumentError: If an option is invalid.
        FileError: If an input does not exist.
    """
    return [function_tool_of(core) for core in all_tools(policy, **options)]


@lists_options
def shell_executor(policy: Policy | None = None, **options: Unpack[TextOptions]) -> ShellExecutor:
    """Make an `executor` for ShellTool.

    It shares an agent's sandbox with a `sandbox_tool` that has equal options.

    Args:
        policy: What the code may use and reach. A scope can narrow it. By default, `Policy()`.
        **options

    Returns:
        The executor. Give its `needs_approval` to the ShellTool too, so that a gate's `Ask` pauses.

    Raises:
        InvalidArgumentError: If an option is invalid.
        FileError: If an input does not exist.
    """
    reject_unknown(options, TextOptions)
    core = CodeTool(policy, **options, images=False, name=history.SHELL)
    _sharing.register(core)
    return ShellExecutor(core)
