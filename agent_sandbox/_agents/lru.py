"""A table that drops its oldest entries, for things that nobody may ever come back for."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from agent_sandbox._bridge import after_fork

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class LruCache(Generic[K, V]):
    """Thread-safe, and empty in a forked child. Only `put` makes an entry recent.

    A miss proves nothing, so never keep here what restricts a sandbox. Make these only at import,
    since each registers a fork handler.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._reset()
        after_fork(self._reset)

    def get(self, key: K) -> V | None:
        return self._entries.get(key)

    def put(self, key: K, value: V) -> None:
        with self._lock:
            self._entries.pop(key, None)
            self._entries[key] = value
            while len(self._entries) > self._capacity:
                self._entries.popitem(last=False)

    def pop(self, key: K) -> V | None:
        with self._lock:
            return self._entries.pop(key, None)

    def _reset(self) -> None:
        self._entries: OrderedDict[K, V] = OrderedDict()
        # The garbage collector can end a run, and so come here, while this thread has the lock.
        self._lock = threading.RLock()
