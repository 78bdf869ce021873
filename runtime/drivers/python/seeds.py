"""Reseeds the random generators, which start in the same state in every clone of a snapshot."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from .import_hooks import after_import

_SETTERS = {"random": ("seed", "setstate"), "numpy.random": ("seed", "set_state")}
_seed_functions: dict[str, Callable[..., None]] = {}
_seeded_by_the_code: set[str] = set()


def watch() -> None:
    for name in _SETTERS:
        after_import(name, _track_seeding)


def reseed(*, keep_explicit_seeds: bool) -> None:
    """With `keep_explicit_seeds`, a generator that the code has seeded keeps its sequence."""
    if not keep_explicit_seeds:
        _seeded_by_the_code.clear()
    for name in _seed_functions.keys() - _seeded_by_the_code:
        entropy = os.urandom(32)
        seed = entropy if name == "random" else list(memoryview(entropy).cast("I"))
        _seed_functions[name](seed)
    modules: dict[str, Any] = sys.modules
    if "tempfile" in modules:
        modules["tempfile"]._name_sequence = None
    if "ssl" in modules:
        modules["ssl"].RAND_add(os.urandom(32), 32)
    # Once code has run, there may be workers that share the old key.
    if "multiprocessing" in modules and not keep_explicit_seeds:
        modules["multiprocessing"].current_process().authkey = os.urandom(32)


def _track_seeding(module: Any) -> None:
    def tracked(setter: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(setter)
        def set_and_track(*arguments: object, **keywords: object) -> None:
            setter(*arguments, **keywords)
            values = [*arguments, *keywords.values()]
            if not values or values[0] is None:
                _seeded_by_the_code.discard(module.__name__)
            else:
                _seeded_by_the_code.add(module.__name__)

        # These let pickle find it under its public name.
        set_and_track.__module__ = module.__name__
        set_and_track.__qualname__ = setter.__name__
        return set_and_track

    # The module may be a file of the code's own that has the same name.
    if all(hasattr(module, name) for name in _SETTERS[module.__name__]):
        _seed_functions[module.__name__] = module.seed
        for name in _SETTERS[module.__name__]:
            setattr(module, name, tracked(getattr(module, name)))
