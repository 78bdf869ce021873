"""Finds the members of a group without looking at anything else."""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

M = TypeVar("M", bound=Hashable)


class GroupIndex(Generic[M]):
    """A group exists only while it has members."""

    def __init__(self) -> None:
        self._members: dict[Hashable, set[M]] = {}

    def add(self, member: M, groups: Iterable[Hashable]) -> None:
        for group in groups:
            self._members.setdefault(group, set()).add(member)

    def remove(self, member: M, groups: Iterable[Hashable]) -> None:
        for group in groups:
            members = self._members.get(group, set())
            members.discard(member)
            if not members:
                self._members.pop(group, None)

    def members(self, group: Hashable) -> list[M]:
        return list(self._members.get(group, ()))

    def clear(self) -> None:
        self._members.clear()
