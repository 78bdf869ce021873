"""A bounded table of values by scope, which knows when it has had to drop one."""

import hashlib
from collections import OrderedDict
from typing import Generic, TypeVar
from weakref import WeakSet, WeakValueDictionary

from agent_sandbox._agents.routing import ScopePath

V = TypeVar("V")

# With these, one new scope in 600 is mistaken for a dropped one after five million were dropped.
_FILTER_BYTES = 8 * 1024 * 1024
_FILTER_HASHES = 8


class Record(Generic[V]):
    """One scope's value. The table cannot lose it while anything else refers to the record."""

    def __init__(self, path: ScopePath) -> None:
        self.path = path
        self.value: V | None = None
        self.listed_in: list[WeakSet[Record[V]]] = []
        """The descendants of each enclosing scope. Only their members keep those sets alive."""


class ScopeTable(Generic[V]):
    """Keeps the records that are in use, and the latest others up to a total weight.

    It is not thread-safe.
    """

    def __init__(self, capacity: int, record_weight: int = 1) -> None:
        self.capacity = capacity
        self._record_weight = record_weight
        self._records: WeakValueDictionary[ScopePath, Record[V]] = WeakValueDictionary()
        self._descendants: WeakValueDictionary[ScopePath, WeakSet[Record[V]]]
        self._descendants = WeakValueDictionary()
        self._recent: OrderedDict[Record[V], int] = OrderedDict()
        self._weight = 0
        self._dropped = _BloomFilter()

    def get(self, path: ScopePath) -> V | None:
        record = self._records.get(path)
        return None if record is None else record.value

    def has_lost(self, path: ScopePath) -> bool:
        """Whether the scope may have had a value that is gone. A False is always right."""
        return path in self._dropped and path not in self._records

    def put(self, path: ScopePath, value: V | None, value_weight: int = 0) -> Record[V]:
        weight = self._record_weight + value_weight
        record = self._records.get(path) or self._new_record(path)
        record.value = value
        self._weight += weight - self._recent.pop(record, 0)
        self._recent[record] = weight
        while self._weight > self.capacity and len(self._recent) > 1:
            oldest, oldest_weight = self._recent.popitem(last=False)
            self._weight -= oldest_weight
            self._dropped.add(oldest.path)
        return record

    def forget(self, path: ScopePath) -> None:
        """Deliberately remove the values of a scope and of the scopes inside it."""
        nested = [record.path for record in self._descendants.get(path, ())]
        for each in (path, *nested):
            self._remove(each)
            if each in self._dropped:
                # Nothing can leave the filter, so an empty record has to overrule it.
                self.put(each, None)

    def _new_record(self, path: ScopePath) -> Record[V]:
        record: Record[V] = Record(path)
        self._records[path] = record
        for length in range(1, len(path)):
            descendants = self._descendants.setdefault(path[:length], WeakSet())
            descendants.add(record)
            record.listed_in.append(descendants)
        return record

    def _remove(self, path: ScopePath) -> None:
        record = self._records.pop(path, None)
        if record is not None:
            self._weight -= self._recent.pop(record, 0)
            for descendants in record.listed_in:
                descendants.discard(record)


class _BloomFilter:
    """A set of fixed size. It may claim a path that was never added, but never denies one."""

    def __init__(self) -> None:
        self._bits = bytearray()

    def add(self, path: ScopePath) -> None:
        if not self._bits:
            self._bits = bytearray(_FILTER_BYTES)
        for index, mask in _bit_positions(path):
            self._bits[index] |= mask

    def __contains__(self, path: ScopePath) -> bool:
        if not self._bits:
            return False
        return all(self._bits[index] & mask for index, mask in _bit_positions(path))


def _bit_positions(path: ScopePath) -> list[tuple[int, int]]:
    digest = hashlib.blake2b(ascii(path).encode(), digest_size=4 * _FILTER_HASHES).digest()
    numbers = memoryview(digest).cast("I")
    return [(number // 8 % _FILTER_BYTES, 1 << number % 8) for number in numbers]
