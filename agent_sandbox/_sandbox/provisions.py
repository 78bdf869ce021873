"""What the application gives a call besides its code: variables, setup, tools and oversight."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Self

from agent_sandbox._config.options import SandboxConfig
from agent_sandbox._gate import Gate, GateRequest
from agent_sandbox._host_tools.definition import Tools
from agent_sandbox._policy import Policy


@dataclass(frozen=True)
class Question:
    """What a program is waiting for a person to answer.

    Attributes:
        request: The call of a tool that it is about.
        reason: Why that needs approval.
        calls_made: Gives words for the model on the calls so far, should the program be lost.
        is_tools_own: Whether the tool is asking, and takes any answer. Otherwise the answer must
            be `Approved` or a `Deny`.
        content: The tool's own question, in its framework's form.
    """

    request: GateRequest
    reason: str
    calls_made: Callable[[], str]
    is_tools_own: bool = False
    content: object = None


class NobodyToAsk(Exception):
    """No person can answer. If one could at another time, its text says what is in the way."""


@dataclass
class Provisions:
    """A paused program takes those of the call that resumes it.

    Attributes:
        setup: Sources that each Python interpreter runs first, in this order.
        tools: All that were given. `policy` decides which the code may call.
        gates: Each is asked about each call of a tool.
        ask: Puts a question to a person, and returns the answer. It may raise `NobodyToAsk`.
    """

    policy: Policy
    env: dict[str, str]
    setup: tuple[str, ...]
    tools: Tools
    gates: tuple[Gate, ...]
    ask: Callable[[Question], Awaitable[object]] | None = None

    @classmethod
    def of(cls, config: SandboxConfig) -> Self:
        gates = () if config.gate is None else (config.gate,)
        return cls(config.policy, config.env, config.setup, config.tools, gates)

    def allowed_tools(self) -> Tools:
        return allowed_tools(self.tools, self.policy)


def allowed_tools(tools: Tools, policy: Policy) -> Tools:
    allowed = policy.allow_tools
    if allowed is None:
        return tools
    return {name: tool for name, tool in tools.items() if name in allowed or tool.name in allowed}
