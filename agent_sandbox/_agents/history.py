"""What a framework's conversation records of a sandbox's calls. Adapters read it, and add to it.

A client may have forged any of it.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self


class Mark(NamedTuple):
    """A conversation's record of one call: which sandbox it reached, and the state that it left.

    Applications store marks with their conversations, so the JSON form must stay readable.

    Attributes:
        agent: The name of the agent that called.
        tool: The tool's name.
        digest: The start of the digest of the tool's configuration.
        state: The id of the sandbox's state after the call. With a store, it names a checkpoint.
        order: The call's place among those of its batch, in the order in which they ran.
    """

    agent: str
    tool: str
    digest: str
    state: str
    order: int

    def to_json(self) -> dict[str, str | int]:
        return {"version": 1, **self._asdict()}

    @classmethod
    def from_json(cls, fields: object) -> Self | None:
        """None for anything that `to_json` did not make."""
        if not isinstance(fields, dict) or fields.get("version") != 1:
            return None
        kinds = cls.__annotations__
        if not all(isinstance(fields.get(name), kind) for name, kind in kinds.items()):
            return None
        return cls(*(fields[name] for name in kinds))


OlderMarks = Callable[[], Awaitable[Sequence[Mark] | None] | Sequence[Mark] | None]


@dataclass(frozen=True)
class History:
    """What the conversation shows at one call.

    If it shows nothing of the caller's sandbox, the sandbox's latest state stands in.

    Attributes:
        marks: The marks of earlier calls, oldest first. Those of other agents and tools belong
            here too.
        older_marks: Called, on the caller's thread or loop, if `marks` has none for a sandbox
            that has been used. It returns the marks that a summary has hidden, or None if it cannot
            know them. If it returns none for this sandbox, the conversation has gone back to before
            the first call.
        labels: For a framework whose history cannot hold marks: the labels of the earlier calls
            to this tool, oldest first. They count only where there is no mark.
        label: What `labels` will hold for this call in later turns.
        source: Whose history this is, such as a thread's id. Where several histories share one
            scope's sandbox, a call from another one goes on from the latest state.
        batch: Names the model's message. The calls of one batch build on each other, though their
            marks are not in the history yet. It must be the same when the step is resumed in any
            process, and must never name another message.
        call: Names the call within its batch. With a store, a call that is made again gets its
            recorded result, and does not run twice.
        on_mark: Gets this call's mark, on the core's thread, before the call returns.
    """

    marks: Sequence[Mark] = ()
    older_marks: OlderMarks | None = None
    labels: Sequence[str] = ()
    label: str | None = None
    source: str | None = None
    batch: str | None = None
    call: str | None = None
    on_mark: Callable[[Mark], object] | None = None
