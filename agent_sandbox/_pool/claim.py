"""What a call asks of a pool, and the key by which it finds its sandbox again."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from agent_sandbox._config.arguments import SandboxConfig
from agent_sandbox._pool.narrowing import Limits

ScopeId = tuple[object, ...]
"""For each scope from the outermost, its key, or an object of its own where it has none."""


class Key(NamedTuple):
    """Two calls reach one sandbox only if all of this is equal, and their limits too."""

    scope: ScopeId
    holder: Hashable
    recipe: Hashable

    @property
    def across_scopes(self) -> "Key":
        """What is the same when the holder comes back after a scope without a key has closed."""
        return self._replace(scope=tuple(key for key in self.scope if isinstance(key, str)))


@dataclass
class Claim:
    """What one call needs of a pool."""

    key: Key
    limits: Limits
    settings: SandboxConfig
    versions: dict[str, object] = field(default_factory=dict)
    """For each input, something that differs when its content does."""
    run_id: str | None = None
    """The run that the sandbox ends with, if any."""
    tool: str = ""
    turn: object = None
    is_over: Callable[[], bool] = lambda: False
    """True if the sandbox should not outlive the call."""
    is_working: Callable[[], bool] = lambda: False
    """True while the agent that made the call is in mid-run."""
    can_come_back: Callable[[], bool] = lambda: True
    """False once no call could have this holder again."""
    loss: str | None = None
    """Why the caller's earlier sandbox is gone, should there be none to find."""
