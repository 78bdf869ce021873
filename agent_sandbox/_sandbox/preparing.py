"""Gives a guest a call's variables and tools, and has its interpreter run the setup."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from agent_sandbox._client.guest import Guest, GuestRefused
from agent_sandbox._errors import InvalidArgumentError, SandboxLostError
from agent_sandbox._host_tools.definition import HostTool, Tools, python_name
from agent_sandbox._host_tools.signatures import docstring
from agent_sandbox._protocol.messages import Provide, RunCode, ToolDefinition
from agent_sandbox._result import Result
from agent_sandbox._sandbox.provisions import Provisions

_MAX_TOKENS_OF_FAILURE = 2000


@dataclass
class _Given:
    """What one guest has been sent. A restored one is sent all again, and skips what it has."""

    env: dict[str, str]
    tools: Tools | None = field(default_factory=dict)
    """None after a request that was cancelled, and may or may not have taken effect."""
    setup: set[str] = field(default_factory=set)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


_given: WeakKeyDictionary[Guest, _Given] = WeakKeyDictionary()


async def provide(guest: Guest, provisions: Provisions, first_env: dict[str, str]) -> None:
    """`first_env` is what the guest got as it started."""
    given = _given.get(guest) or _given.setdefault(guest, _Given(first_env))
    # A call and `current_sandbox` may come at once, and the guest takes one `Provide` at a time.
    async with given.lock:
        await _send_changes(guest, provisions, given)


async def _send_changes(guest: Guest, provisions: Provisions, given: _Given) -> None:
    tools = provisions.allowed_tools()
    if provisions.env.items() <= given.env.items() and tools == given.tools:
        return
    definitions = [_definition(name, tool) for name, tool in tools.items()]
    given.tools = None
    try:
        await guest.ask(Provide(env=provisions.env, tools=definitions))
    except GuestRefused as refusal:
        await guest.lose(f"it could not be given its variables and tools: {refusal}")
    except SandboxLostError:
        pass  # The call that follows finds that out, and reports it.
    given.env = given.env | provisions.env
    given.tools = tools


def needs_setup(guest: Guest, provisions: Provisions) -> bool:
    return not _given[guest].setup.issuperset(provisions.setup)


def forget_setup(guest: Guest) -> None:
    """For a guest whose interpreter has been replaced."""
    _given[guest].setup.clear()


async def set_up(
    guest: Guest, provisions: Provisions, run: Callable[[RunCode], Awaitable[Result]]
) -> None:
    """Raises InvalidArgumentError if a setup fails. The next call then tries it again."""
    done = _given[guest].setup
    for source in provisions.setup:
        if source in done:
            continue
        setup_id = hashlib.sha256(source.encode(errors="replace")).hexdigest()
        timeout = provisions.policy.timeout
        result = await run(
            RunCode(language="python", code=source, timeout=timeout, setup_id=setup_id)
        )
        if not result.ok:
            # Counting characters loads no vocabulary, which would block the core.
            problem = result.render(_MAX_TOKENS_OF_FAILURE, model=len)
            raise InvalidArgumentError(f"The sandbox's setup failed:\n{problem}")
        done.add(source)


def _definition(name: str, tool: HostTool) -> ToolDefinition:
    parameters = [python_name(parameter.name) for parameter in tool.parameters]
    return ToolDefinition(name=name, parameters=parameters, doc=docstring(name, tool))
