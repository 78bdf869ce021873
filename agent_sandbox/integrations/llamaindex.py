"""A sandbox tool for LlamaIndex's agents and workflows, and an executor for its CodeActAgent."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Unpack

from agent_sandbox._agents.artifacts import artifact_for
from agent_sandbox._agents.calls import Tool
from agent_sandbox._agents.coding_tools import all_tools
from agent_sandbox._agents.options import TextOptions, ToolOptions
from agent_sandbox._agents.replies import Reply
from agent_sandbox._agents.tool import CodeTool
from agent_sandbox._config.options import lists_options, reject_unknown
from agent_sandbox._policy import Policy
from agent_sandbox.integrations import _sharing
from agent_sandbox.integrations._extras import needs_extra

with needs_extra("llamaindex"):
    from llama_index.core.llms import ImageBlock, TextBlock
    from llama_index.core.tools import FunctionTool, ToolMetadata, ToolOutput
    from workflows import Context

    from agent_sandbox.integrations._llamaindex import calls
    from agent_sandbox.integrations._llamaindex.locating import locator_for

__all__ = ["code_executor", "sandbox_tool", "sandbox_tools"]


@lists_options
def sandbox_tool(policy: Policy | None = None, **options: Unpack[ToolOptions]) -> FunctionTool:
    """Make a tool that runs a model's code, in a separate sandbox for each agent and sub-agent.

    Args:
        policy: What the code may use and reach. A scope can narrow it. By default, `Policy()`.
        **options

    Returns:
        The tool. Each of its ToolOutputs has the `Result` as its `raw_output`.

    Raises:
        InvalidArgumentError: If an option is invalid.
        FileError: If an input does not exist.
    """
    return _SandboxTool(CodeTool(policy, **options))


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
    return [_SandboxTool(core) for core in all_tools(policy, **options)]


@lists_options
def code_executor(
    policy: Policy | None = None, **options: Unpack[TextOptions]
) -> Callable[[str], Awaitable[str]]:
    """Make a `code_execute_fn` for CodeActAgent.

    The code can call the agent's own tools. They run on the host, as those in `tools` do.

    Args:
        policy: What the code may use and reach. A scope can narrow it. By default, `Policy()`.
        **options

    Returns:
        An async function that runs Python code and returns what the model reads.

    Raises:
        InvalidArgumentError: If an option is invalid.
        FileError: If an input does not exist.
    """
    reject_unknown(options, TextOptions)
    core = CodeTool(policy, **options, images=False, name="execute")
    _sharing.register(core)

    async def execute(code: str) -> str:
        """Run Python code in a sandbox, and return its output."""
        return (await calls.areply(core, {"code": code}, with_agents_tools=True)).text

    vars(execute)["_locator"] = locator_for(core)
    return execute


class _Metadata(ToolMetadata):
    """Its description is that of the current scope, unless the application assigns another."""

    describe: Callable[[], str]

    @property
    def description(self) -> str:
        return self.describe()

    @description.setter
    def description(self, text: str) -> None:
        self.describe = partial(str, text)

    def to_openai_tool(self, skip_length_check: bool = False) -> dict[str, Any]:
        # Host tools take it past 1,024 characters. LlamaIndex's OpenAI classes skip the check too.
        return super().to_openai_tool(skip_length_check=True)


class _SandboxTool(FunctionTool):
    """It needs no Context passed in, so that a plain step can call it as an agent does."""

    def __init__(self, core: Tool) -> None:
        def text(*args: Any, **kwargs: Any) -> str:
            return calls.reply(core, _arguments(core, args, kwargs)).text

        async def atext(*args: Any, **kwargs: Any) -> str:
            return (await calls.areply(core, _arguments(core, args, kwargs))).text

        metadata = _Metadata(core.description, core.name, core.schema())
        metadata.describe = core.describe
        super().__init__(text, metadata, atext)
        self._core = core
        self._locator = locator_for(core)
        _sharing.register(core)

    def call(self, /, *args: Any, **kwargs: Any) -> ToolOutput:
        arguments = _arguments(self._core, args, kwargs)
        return self._output(calls.reply(self._core, arguments), arguments)

    async def acall(self, /, *args: Any, **kwargs: Any) -> ToolOutput:
        arguments = _arguments(self._core, args, kwargs)
        return self._output(await calls.areply(self._core, arguments), arguments)

    def _output(self, reply: Reply, arguments: dict[str, Any]) -> ToolOutput:
        images = [ImageBlock(image=image.data, image_mimetype=image.mime) for image in reply.images]
        return ToolOutput(
            tool_name=self._core.name,
            blocks=[TextBlock(text=reply.text), *images],
            raw_input={"args": (), "kwargs": arguments},
            raw_output=artifact_for(reply.result),
            is_error=reply.failed,
        )


def _arguments(core: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = core.schema().model_fields if args else ()
    given = dict(zip(names, args, strict=False)) | kwargs
    return {name: value for name, value in given.items() if not isinstance(value, Context)}
