"""Remembers why a sandbox is gone, until its holder comes back and is told. Runs on the core."""

from collections import OrderedDict
from collections.abc import Hashable

from agent_sandbox._pool.index import GroupIndex
from agent_sandbox._pool.request import Group


class LossTable:
    """Most holders never come back, so the oldest entries are dropped beyond `capacity`."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[Hashable, tuple[str, tuple[Group, ...]]] = OrderedDict()
        self._index: GroupIndex[Hashable] = GroupIndex()

    def put(self, key: Hashable, reason: str, groups: tuple[Group, ...]) -> None:
        self.pop(key)
        self._entries[key] = reason, groups
        self._index.add(key, groups)
        if len(self._entries) > self._capacity:
            self.pop(next(iter(self._entries)))

    def pop(self, key: Hashable) -> str | None:
        entry = self._entries.pop(key, None)
        if entry is None:
            return None
        reason, groups = entry
        self._index.remove(key, groups)
        return reason

    def forget_group(self, group: Group) -> None:
        for key in self._index.members(group):
            self.pop(key)

    def clear(self) -> None:
        self._entries.clear()
        self._index.clear()
