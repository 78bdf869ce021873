"""Marks as a graph's messages carry them: in `response_metadata`, which no model is sent."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from langchain_core.messages import BaseMessage, RemoveMessage, ToolMessage
from langgraph.types import Command

from agent_sandbox._agents.history import Mark

_KEY = "agent_sandbox"


class Entry(NamedTuple):
    """A mark, as a message holds it. Checkpointers store these, so the JSON must stay readable.

    Attributes:
        rank: It grows with each batch of a conversation.
        depth: How many agents are above the one that called. A sub-agent may have its parent's
            name, and write to the same messages.
    """

    mark: Mark
    rank: int
    depth: int

    @property
    def age(self) -> tuple[int, int]:
        return self.rank, self.mark.order

    def to_json(self) -> dict[str, str | int]:
        return {**self.mark.to_json(), "rank": self.rank, "depth": self.depth}

    @classmethod
    def from_json(cls, fields: Any) -> Self | None:
        mark = Mark.from_json(fields)
        if mark is None:
            return None
        rank = fields.get("rank")
        depth = fields.get("depth")
        return cls(mark, rank, depth) if isinstance(rank, int) and isinstance(depth, int) else None


def entries_in(messages: Iterable[object]) -> Iterator[Entry]:
    for message in messages:
        stored = message.response_metadata.get(_KEY) if isinstance(message, BaseMessage) else None
        if isinstance(stored, list):
            yield from filter(None, map(Entry.from_json, stored))


def latest(entries: Iterable[Entry]) -> list[Entry]:
    """The latest entry of each agent and tool, oldest first."""
    by_owner = {}
    for entry in sorted(entries, key=lambda entry: entry.age):
        by_owner[entry.depth, entry.mark.agent, entry.mark.tool] = entry
    return sorted(by_owner.values(), key=lambda entry: entry.age)


def marks_for(depth: int, entries: Iterable[Entry]) -> list[Mark]:
    """The marks for an agent at this depth. One of its name at another depth is another agent."""
    return [
        mark if own_depth == depth else mark._replace(agent=f"{own_depth}:{mark.agent}")
        for mark, _, own_depth in entries
    ]


def messages_in(value: object, channel: str) -> Iterator[BaseMessage]:
    """The messages in a channel's value, or those that a step's output adds to the channel."""
    if isinstance(value, BaseMessage):
        if not isinstance(value, RemoveMessage):
            yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from messages_in(item, channel)
    elif isinstance(value, Mapping):
        yield from messages_in(value.get(channel), channel)
    elif isinstance(value, Command):
        yield from messages_in(value.update, channel)
    elif value is not None:
        # A state may be a class, and LangGraph's Overwrite holds a value.
        inner = getattr(value, channel, None) or getattr(value, "value", None)
        if isinstance(inner, list | BaseMessage):
            yield from messages_in(inner, channel)


class GraphMarks:
    """The latest marks that one run of a graph has read from its messages, or has made."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._channel = ""
        self._entries: list[Entry] = []
        self._unwritten: list[Entry] = []
        self._last_read: object = None

    def read(self, channel: str, messages: Sequence[object]) -> list[Entry]:
        """The latest entries. Only the messages that are new since the last read are examined."""
        with self._lock:
            self._channel = channel
            start = len(messages)
            while start and messages[start - 1] is not self._last_read:
                start -= 1
            self._last_read = messages[-1] if messages else None
            self._entries = latest([*self._entries, *entries_in(messages[start:])])
            return self._entries

    def write(self, entries: Sequence[Entry], output: object) -> None:
        """Put a step's entries into its output, or into the next output that has a message."""
        if not entries and not self._unwritten:
            return
        with self._lock:
            self._entries = latest([*self._entries, *entries])
            self._unwritten = latest([*self._unwritten, *entries])
            messages = list(messages_in(output, self._channel))
            if not messages or not self._unwritten:
                return
            results = (message for message in messages[::-1] if isinstance(message, ToolMessage))
            carrier = next(results, messages[-1])
            stored = latest([*entries_in([carrier]), *self._unwritten])
            metadata = {_KEY: [entry.to_json() for entry in stored]}
            # A checkpointer may be reading the old dictionary on another thread.
            carrier.response_metadata = carrier.response_metadata | metadata
            self._unwritten = []
