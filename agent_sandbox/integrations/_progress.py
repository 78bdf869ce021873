"""What a run keeps in its framework's stored state, so that any process can continue it."""

import re
from typing import Self

from agent_sandbox._agents.history import Mark
from agent_sandbox._agents.runs import new_id

_ID = re.compile(r"[0-9a-f]{32}")
_MAX_MARKS = 1000
_MAX_BATCHES = 100


class Progress:
    """Applications store it, so its JSON form must stay readable. A client may have forged it.

    Attributes:
        id: The run's durable id.
        marks: The latest mark of each agent at each tool, oldest first. It is changed in place, so
            that a call which has waited for another one sees that one's mark.
        batches: By a call's name, the batch under which a store records its result.
        states: For those of these calls that have run, the state that each left.
    """

    def __init__(self) -> None:
        self.id = new_id()
        self.marks: list[Mark] = []
        self.batches: dict[str, str] = {}
        self.states: dict[str, str] = {}

    def add(self, mark: Mark, call: str | None = None) -> None:
        if call in self.batches:
            # A replayed call gets its old mark again, and other calls may have run since.
            if self.states.get(call) == mark.state:
                return
            self.states[call] = mark.state
        sandbox = (mark.agent, mark.tool, mark.digest)
        others = [old for old in self.marks if (old.agent, old.tool, old.digest) != sandbox]
        self.marks[:] = [*others, mark][-_MAX_MARKS:]

    def batch_of(self, call: str) -> str:
        """A batch for this call alone. Each copy that is stored from now on has the same one."""
        if call not in self.batches and len(self.batches) >= _MAX_BATCHES:
            oldest = next(iter(self.batches))
            del self.batches[oldest]
            self.states.pop(oldest, None)
        return self.batches.setdefault(call, new_id())

    def forget_calls(self) -> None:
        self.batches.clear()
        self.states.clear()

    def to_json(self) -> dict[str, object]:
        return {
            "version": 1,
            "id": self.id,
            "marks": [mark.to_json() for mark in self.marks],
            "batches": dict(self.batches),
            "states": dict(self.states),
        }

    @classmethod
    def from_json(cls, fields: object) -> Self | None:
        """None for anything that `to_json` did not make."""
        if not isinstance(fields, dict) or fields.get("version") != 1:
            return None
        marks = fields.get("marks")
        batches = fields.get("batches")
        states = fields.get("states")
        if not (isinstance(marks, list) and isinstance(batches, dict) and isinstance(states, dict)):
            return None
        # Only a random id is taken, so that a forged one cannot name a scope or a thread.
        if not all(map(_is_id, [fields.get("id"), *batches.values()])):
            return None
        progress = cls()
        progress.id = fields["id"]
        progress.batches = dict(batches)
        progress.states = dict(states)
        for mark in map(Mark.from_json, marks):
            if mark is None:
                return None
            progress.add(mark)
        return progress


def no_marks() -> list[Mark]:
    """`History.older_marks` for a history that hides nothing."""
    return []


def _is_id(value: object) -> bool:
    return isinstance(value, str) and _ID.fullmatch(value) is not None
