"""What a call asks of a pool. The pool only compares these values, and never looks inside."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

from agent_sandbox._config.options import SandboxConfig

Group = tuple[str, ...]
"""The name of a set of sandboxes that can be closed together, whichever pools they are in."""


class Holder(Protocol):
    """Whoever keeps a sandbox between calls."""

    @property
    def is_active(self) -> bool:
        """Whether another call is likely soon. A full pool evicts such a sandbox last."""


@dataclass(slots=True)
class LeaseRequest:
    """One call's request for a sandbox.

    Attributes:
        key: Requests with equal keys reach the same sandbox.
        config: What to start, if the key has no sandbox.
        policy: If this differs from the last request's, the key's sandbox is replaced.
        groups: The groups that the sandbox belongs to. They are the same for equal keys.
        holder: Decides how soon the sandbox is evicted.
        loss_key: If the sandbox is lost, the next new one with this loss key reports why.
        outlives_groups: Whether the loss key can be used again after a group has been closed.
        loss_reason: A loss for a new sandbox to report, if the pool knows of none.
        family: A new sandbox reports a loss if another one has served this family before.
        generation: Sandboxes that serve one family in the same generation are meant to coexist.
        role: What stays equal when a tool is made again with other values for its secrets. In a
            later generation, such a tool takes over the sandbox, though its key differs.
        made_at: When the tool was made, by `time.monotonic`. One that already existed when a
            sandbox got its key is in use beside that sandbox's tool, and takes nothing over.
        keep_alive: An object to refer to for as long as the sandbox lasts.
    """

    key: Hashable
    config: SandboxConfig
    policy: object = None
    groups: tuple[Group, ...] = ()
    holder: Holder | None = None
    loss_key: Hashable = None
    outlives_groups: bool = True
    loss_reason: str | None = None
    family: Hashable = None
    generation: str = ""
    role: Hashable = None
    made_at: float = 0.0
    keep_alive: object = None
