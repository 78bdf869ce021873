"""What scopes add to a tool for one turn. None of it is remembered, as most of it is code."""

import inspect
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from typing import Self

from agent_sandbox._client.capture import OnOutput
from agent_sandbox._config.options import SandboxConfig
from agent_sandbox._host_tools.definition import Tools
from agent_sandbox._result import OutputChunk


@dataclass(frozen=True)
class Additions:
    env: dict[str, str] = field(default_factory=dict)
    setup: tuple[str, ...] = ()
    tools: Tools = field(default_factory=dict)
    on_output: tuple[OnOutput, ...] = ()

    @classmethod
    def of(cls, config: SandboxConfig, on_output: OnOutput | None = None) -> Self:
        return cls(config.env, config.setup, config.tools, (on_output,) if on_output else ())

    def then(self, inner: "Additions") -> "Additions":
        """Both together. A variable or a tool of `inner` replaces one of the same name."""
        return Additions(
            self.env | inner.env,
            self.setup + inner.setup,
            {**self.tools, **inner.tools},
            self.on_output + inner.on_output,
        )


def pass_to_all(callbacks: Sequence[OnOutput], chunk: OutputChunk) -> Awaitable[None] | None:
    """On the caller's thread or loop. Any of them may be async."""
    outcomes = [callback(chunk) for callback in callbacks]
    pending = [outcome for outcome in outcomes if inspect.isawaitable(outcome)]
    return _await_each(pending) if pending else None


async def _await_each(pending: list[Awaitable[object]]) -> None:
    for outcome in pending:
        await outcome
