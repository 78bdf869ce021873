"""The order of a stored sandbox's calls: which state each starts from. All of this blocks.

A call is recorded before it runs, under the id that its checkpoint will have. Its worker claims
that record until the checkpoint is stored. So another worker can tell a checkpoint that is on its
way from one that was lost.
"""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from agent_sandbox._store.layout import HEADS, START, Conversation, hashed
from agent_sandbox._store.objects import Release, Versioned

_MAX_LABELS = 64


class Head(BaseModel):
    """Where one sandbox stands.

    Attributes:
        lineage: A random id, which all of its calls and checkpoints carry. A sandbox that is
            deleted and made again has another.
        digest: That of the tool's configuration at the latest call.
        tools: The names of the tools that reach it.
        turn: The turn of the latest call.
        latest: The state after the latest call.
        marked: The state after the latest call that a conversation could record.
        source: A hash of whose history recorded that call.
    """

    lineage: str
    digest: str
    tools: list[str]
    turn: str
    latest: str = START
    marked: str = START
    source: str = ""


class _Heads(BaseModel):
    """The sandboxes of one holder. Most holders have one."""

    sandboxes: list[Head] = []


class CallRecord(BaseModel):
    lineage: str
    parent: str
    call: str | None
    summary: str


class Tool(NamedTuple):
    name: str
    digest: str
    turn: str


@dataclass(frozen=True)
class Position:
    """The head as it was read, so that a call can move it only from there."""

    head: Head
    heads: _Heads
    stored: Versioned


class Attempt(NamedTuple):
    """An earlier try at a call that a framework is making again. Its fields are as in `Step`."""

    parent: str
    id: str
    order: int


class Step(NamedTuple):
    """Where a call fits.

    Attributes:
        parent: The state that it starts from.
        id: The state that it will leave.
        order: Its place in its batch.
        attempts: The earlier attempts at this very call, oldest first.
    """

    parent: str
    id: str
    order: int = 0
    attempts: tuple[Attempt, ...] = ()


class Journal:
    def __init__(self, conversation: Conversation, holder: object) -> None:
        self.conversation = conversation
        self._objects = conversation.objects
        self._name = conversation.name(HEADS, hashed(holder))

    def position(self, tool: Tool) -> Position:
        """Read the head of the tool's sandbox, and make it if there is none."""
        self._objects.open()
        while True:
            stored, heads = self._read_heads()
            head = _head_for(heads, tool)
            if head is not None and stored is not None:
                return Position(head, heads, stored)
            self.conversation.register()
            lineage = os.urandom(16).hex()
            new = Head(lineage=lineage, digest=tool.digest, tools=[tool.name], turn=tool.turn)
            heads.sandboxes.append(new)
            self._objects.swap(self._name, _encoded(heads), stored)

    def has_lineage(self, lineage: str) -> bool:
        """False once the conversation has been deleted, or has expired."""
        _, heads = self._read_heads()
        return any(head.lineage == lineage for head in heads.sandboxes)

    def labelled(self, lineage: str, labels: Sequence[str]) -> str | None:
        """The state after the last of these calls that ran."""
        for label in reversed(labels[-_MAX_LABELS:]):
            if state := self._objects.read(self._label_name(lineage, label)):
                return state.decode(errors="replace")
        return None

    def next_step(self, lineage: str, recorded: str, batch: str | None, call: str | None) -> Step:
        """The ids in a batch follow from its name, so any worker finds its earlier calls."""
        if batch is None:
            return Step(recorded, self.conversation.checkpoint_id(os.urandom(16).hex()))
        parent = recorded
        attempts = []
        for order in count():
            state = self.conversation.checkpoint_id(lineage, batch, order)
            if not self._objects.exists(self._call_name(state)):
                break
            earlier = self.call_record(state)
            if earlier is not None and call is not None and earlier.call == call:
                attempts.append(Attempt(earlier.parent, state, order))
            else:
                parent = state
        return Step(parent, state, order, tuple(attempts))

    def claim(self, state: str, record: CallRecord) -> Release | None:
        """Record a call that is about to run. None if another has taken its place in the batch."""
        return self._objects.claim(self._call_name(state), _encoded(record))

    def claim_again(self, state: str) -> Release | None:
        """For a call that gave up its claim while it was paused."""
        _, name = claim_names(self.conversation, state)
        self._objects.delete([name])
        return self._objects.claim(name, b"resumed")

    def begin(
        self, position: Position, head: Head, record: CallRecord, label: str | None
    ) -> Release | None:
        """Like `claim`, and move the head. None also if it has moved since `position` was read."""
        release = self.claim(head.latest, record)
        if release is None:
            return None
        with ExitStack() as undo:
            undo.callback(release)
            # A request that a client repeats can be refused because its first try succeeded.
            if not self._swap(position.stored, position.heads, head) and not self._shows(head):
                self._objects.delete([self._call_name(head.latest)])
                return None
            # This comes last, so that no label names a record that was taken back.
            if label is not None:
                label_name = self._label_name(head.lineage, label)
                self._objects.write(label_name, head.latest.encode(), durably=False)
            undo.pop_all()
        return release

    def move_head(self, position: Position, head: Head) -> None:
        """Move it wherever it stands. This is for a call that did not go by the head."""
        stored: Versioned | None = position.stored
        heads = position.heads
        while stored is not None and not self._swap(stored, heads, head):
            stored, heads = self._read_heads()

    def call_record(self, state: str) -> CallRecord | None:
        if not self.conversation.has_id(state):
            return None
        try:
            return CallRecord.model_validate_json(self._objects.read(self._call_name(state)) or b"")
        except ValidationError:
            return None

    def _swap(self, stored: Versioned, heads: _Heads, head: Head) -> bool:
        sandboxes = [head if old.lineage == head.lineage else old for old in heads.sandboxes]
        return self._objects.swap(self._name, _encoded(_Heads(sandboxes=sandboxes)), stored)

    def _shows(self, head: Head) -> bool:
        _, heads = self._read_heads()
        return any(each.latest == head.latest for each in heads.sandboxes)

    def _read_heads(self) -> tuple[Versioned | None, _Heads]:
        stored = self._objects.read_versioned(self._name)
        if stored is None:
            self._objects.check_present()
            return None, _Heads()
        try:
            return stored, _Heads.model_validate_json(stored.data)
        except ValidationError:
            problem = f"{self._name} is damaged. Delete its conversation, to start that afresh"
            raise self._objects.fault(None, problem) from None

    def _call_name(self, state: str) -> str:
        return call_name(self.conversation, state)

    def _label_name(self, lineage: str, label: str) -> str:
        return self.conversation.name("labels", hashed(lineage, label))


def call_name(conversation: Conversation, state: str) -> str:
    return conversation.name("calls", state)


def claim_names(conversation: Conversation, state: str) -> tuple[str, str]:
    """A call's worker claims the first, and the second once the call has been resumed."""
    name = call_name(conversation, state)
    return name, f"{name}-resumed"


def _encoded(record: BaseModel) -> bytes:
    return record.model_dump_json().encode()


def _head_for(heads: _Heads, tool: Tool) -> Head | None:
    """A tool whose options have changed since an earlier turn is still the same tool."""
    for head in heads.sandboxes:
        if head.digest == tool.digest:
            return head
    for head in heads.sandboxes:
        if tool.name in head.tools and head.turn != tool.turn:
            return head
    return None
