"""The stores that this process's tools have, for a scope that names none."""

from weakref import WeakKeyDictionary

from agent_sandbox._store.store import Store

_by_tool: WeakKeyDictionary[object, Store] = WeakKeyDictionary()
_locations: set[str] = set()


def add(tool: object, store: Store) -> None:
    _by_tool[tool] = store
    # Two are enough to know that there are several.
    if len(_locations) < 2:
        _locations.add(store.location)


def in_use() -> list[Store]:
    stores = list(_by_tool.copy().values())
    return list({store.location: store for store in stores}.values())


def has_only_one() -> bool:
    """Whether every tool that ever had a store had the same one."""
    return len(_locations) == 1
