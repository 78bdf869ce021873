"""Reads a graph's checkpoints, for what its current messages do not show."""

import asyncio
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

from agent_sandbox._agents.history import Mark
from agent_sandbox._warnings import warn_once
from agent_sandbox.integrations._langchain.marks import messages_in

Search = Callable[[Sequence[BaseMessage]], Sequence[Mark] | None]
"""Gives a sandbox's marks in these messages, or None if it was used and left no mark."""

_Walk = Generator[str | None, CheckpointTuple | None, Sequence[Mark] | None]

_BLOCKED = (
    "A sandbox was called with `invoke` on the event loop of an async checkpointer, so it cannot "
    "read the graph's checkpoints and goes on from its latest state. Use `ainvoke` there."
)


@dataclass(frozen=True)
class Checkpoints:
    """One graph's checkpoints.

    Attributes:
        configurable: What names the graph to its checkpointer.
        current: The id of the checkpoint from which the running steps started.
        addressed: The id from which the application told this run to start, if it gave one.
    """

    saver: BaseCheckpointSaver[Any]
    configurable: dict[str, Any]
    current: str
    addressed: str | None

    def get(self, checkpoint_id: str | None) -> CheckpointTuple | None:
        """None names the latest."""
        configurable = self.configurable | {"checkpoint_id": checkpoint_id}
        try:
            return self.saver.get_tuple({"configurable": configurable})
        except (asyncio.InvalidStateError, NotImplementedError):
            warn_once(_BLOCKED)
            return None

    async def aget(self, checkpoint_id: str | None) -> CheckpointTuple | None:
        configurable = self.configurable | {"checkpoint_id": checkpoint_id}
        try:
            return await self.saver.aget_tuple({"configurable": configurable})
        except NotImplementedError:
            return await asyncio.to_thread(self.get, checkpoint_id)

    def older_marks(self, channel: str, search: Search) -> Sequence[Mark] | None:
        walk = self._walk(channel, search)
        try:
            wanted = next(walk)
            while True:
                wanted = walk.send(self.get(wanted))
        except StopIteration as end:
            marks: Sequence[Mark] | None = end.value
            return marks

    async def aolder_marks(self, channel: str, search: Search) -> Sequence[Mark] | None:
        walk = self._walk(channel, search)
        try:
            wanted = next(walk)
            while True:
                wanted = walk.send(await self.aget(wanted))
        except StopIteration as end:
            marks: Sequence[Mark] | None = end.value
            return marks

    def _walk(self, channel: str, search: Search) -> _Walk:
        """Search from the current checkpoint to the first. It yields each id that it needs."""
        # LangGraph saves in the background, or only at the end of a run.
        saved = (yield self.current) or (yield self.addressed)
        follows_steps = False
        while saved is not None:
            marks = search(list(_messages(saved, channel, follows_steps)))
            if marks is None or marks:
                return marks
            if saved.parent_config is None:
                # If the first checkpoints were pruned or never saved, they may have had marks.
                return [] if saved.metadata.get("step") == -1 else None
            follows_steps = saved.metadata.get("source") == "loop"
            saved = yield saved.parent_config["configurable"]["checkpoint_id"]
        return None


def _messages(saved: CheckpointTuple, channel: str, with_writes: bool) -> Iterator[BaseMessage]:
    """Some channels store only their writes. But those may belong to a branch that was left."""
    value = saved.checkpoint["channel_values"].get(channel)
    yield from messages_in(value, channel)
    if with_writes and not isinstance(value, list):
        for _, written_to, write in saved.pending_writes or ():
            if written_to == channel:
                yield from messages_in(write, channel)
