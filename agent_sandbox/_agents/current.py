"""`current_sandbox`: the way from an agent's other tools to its sandbox."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._bridge import arun, run
from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._sandbox.sandbox import Sandbox


class Locator(NamedTuple):
    """Finds who is calling. Each integration's tool has one, as its attribute `_locator`."""

    context: Callable[[], CallContext]
    acontext: Callable[[], Awaitable[CallContext]] | None = None


def current_sandbox(tool: object) -> Sandbox:
    """Find the sandbox that `tool` would use if it were called here, and start it if need be.

    An agent's other tools can use this to hand it files, or to save or fork it. The pool still
    owns the sandbox, so ask again in each turn.

    Your own calls do not pass the tool's gate. With a store, your changes are stored too. `close()`
    ends the sandbox, and the model is told. `restore()` is refused, because the conversation
    decides the state.

    A host tool can use its sandbox's `files`. It cannot run code there, or fork or save it, because
    the interpreter is waiting for the tool.

    Args:
        tool: What `sandbox_tool` returned, or another of the integrations' tools.

    Returns:
        The sandbox, in the state that the conversation records.

    Raises:
        InvalidArgumentError: `tool` is not one of those, or a call here would get a temporary
            sandbox, as it does outside any agent or `scope()`.
        SandboxTimeoutError: The pool is full.
    """
    return run(_locator(tool).context().lend())


async def acurrent_sandbox(tool: object) -> Sandbox:
    """The async form of `current_sandbox`, for the same `tool`."""
    locator = _locator(tool)
    context = locator.context() if locator.acontext is None else await locator.acontext()
    return await arun(context.lend())


def _locator(tool: object) -> Locator:
    locator = getattr(tool, "_locator", None)
    if not isinstance(locator, Locator):
        raise InvalidArgumentError(
            f"current_sandbox takes a tool that sandbox_tool() made, not {type(tool).__name__}."
        )
    return locator
