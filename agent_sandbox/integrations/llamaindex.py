"""A sandbox tool for LlamaIndex's agents and workflows, and an executor for its CodeActAgent."""

from collections.abc import Awaitable, Callable
from typing import Any, Unpack

from agent_sandbox._agents.replies import Reply
from agent_sandbox._agents.tool import CodeTool, TextOptions, made_from
from agent_sandbox._policy import Policy
from agent_sandbox.integrations._extras import needs_extra

with needs_extra("llamaindex"):
    from llama_index.core.llms import ImageBlock, TextBlock
    from llama_index.core.tools import FunctionTool, ToolMetadata, ToolOutput
    from workflows import Context

    from agent_sandbox.integrations import _llamaindex_runs as runs

__all__ = ["code_executor", "sandbox_tool"]


@made_from(CodeTool)
def sandbox_tool(core: CodeTool) -> FunctionTool:
    """A tool that runs a model's code, in a separate sandbox for each agent and sub-agent.

    Its ToolOutput has the Result as `raw_output`. docs/tools.md describes the options.
    """
    return _SandboxTool(core)


def code_executor(
    policy: Policy | None = None, **options: Unpack[TextOptions]
) -> Callable[[str], Awaitable[str]]:
    """A `code_execute_fn` for CodeActAgent. The agent's other tools do not exist in the sandbox."""
    core = CodeTool(policy, **options, images=False, name="execute")

    async def execute(code: str) -> str:
        """Run Python code in a sandbox, and return its output."""
        return (await _areply(core, {"code": code})).text

    return execute


class _SandboxTool(FunctionTool):
    """It needs no Context passed in, so that a plain step can call it as an agent does."""

    def __init__(self, core: CodeTool) -> None:
        def run_code(code: str, language: str = "python") -> str:
            return _reply(core, {"code": code, "language": language}).text

        async def arun_code(code: str, language: str = "python") -> str:
            return (await _areply(core, {"code": code, "language": language})).text

        super().__init__(
            run_code, ToolMetadata(core.description, core.name, core.schema()), arun_code
        )
        self._core = core

    def call(self, /, *args: Any, **kwargs: Any) -> ToolOutput:
        arguments = _arguments(args, kwargs)
        return self._output(_reply(self._core, arguments), arguments)

    async def acall(self, /, *args: Any, **kwargs: Any) -> ToolOutput:
        arguments = _arguments(args, kwargs)
        return self._output(await _areply(self._core, arguments), arguments)

    def _output(self, reply: Reply, arguments: dict[str, Any]) -> ToolOutput:
        images = [ImageBlock(image=image.data, image_mimetype=image.mime) for image in reply.images]
        return ToolOutput(
            tool_name=self._core.name,
            blocks=[TextBlock(text=reply.text), *images],
            raw_input={"args": (), "kwargs": arguments},
            raw_output=reply.result,
            is_error=reply.failed,
        )


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    given = dict(zip(("code", "language"), args, strict=False)) | kwargs
    return {name: value for name, value in given.items() if not isinstance(value, Context)}


def _reply(core: CodeTool, arguments: object) -> Reply:
    """A blocking call cannot pause a workflow, so here `Ask` is a denial."""
    call = core.read(arguments, core.binding.visit(runs.known_caller()))
    return call if isinstance(call, Reply) else call.finish(call.visit.decide(call.request))


async def _areply(core: CodeTool, arguments: object) -> Reply:
    call = core.read(arguments, core.binding.visit(await runs.caller()))
    if isinstance(call, Reply):
        return call
    flow, ctx = runs.current_flow(), runs.step_context()
    if not core.has_gate or flow is None or ctx is None:
        return await call.afinish(await call.visit.adecide(call.request))
    return await flow.questions.carry_out(call, ctx, core.name)
