"""A table that forgets its oldest entries, for what nobody may ever come back for."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from agent_sandbox._bridge import after_fork

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Recent(Generic[K, V]):
    """Safe from any thread. Made at import only, since each registers itself for forks."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._reset()
        after_fork(self._reset)

    def get(self, key: K) -> V | None:
        entry = self._entries.get(key)
        return None if entry is None else entry[0]

    def put(self, key: K, value: V, weight: int = 1) -> None:
        with self._lock:
            self._remove(key)
            self._entries[key] = value, weight
            self._weight += weight
            while self._weight > self._capacity and len(self._entries) > 1:
                self._remove(next(iter(self._entries)))

    def pop(self, key: K) -> V | None:
        with self._lock:
            return self._remove(key)

    def forget(self, unwanted: Callable[[K], bool]) -> None:
        with self._lock:
            for key in list(filter(unwanted, self._entries)):
                self._remove(key)

    def _remove(self, key: K) -> V | None:
        value, weight = self._entries.pop(key, (None, 0))
        self._weight -= weight
        return value

    def _reset(self) -> None:
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._weight = 0
        self._lock = threading.RLock()  # the collector may end a run in the middle of anything
