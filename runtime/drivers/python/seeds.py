"""Every clone of a snapshot wakes with the same state in each random generator."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from .libraries import after_import

_SETTERS = {"random": ("seed", "setstate"), "numpy.random": ("seed", "set_state")}
_seed_functions: dict[str, Callable[..., None]] = {}
_seeded_by_the_code: set[str] = set()


def watch() -> None:
    for name in _SETTERS:
        after_import(name, _note_seeding)


def reseed(*, keep_chosen: bool) -> None:
    """With `keep_chosen`, a generator that the code has seeded goes on with its sequence."""
    if not keep_chosen:
        _seeded_by_the_code.clear()
    for name in _seed_functions.keys() - _seeded_by_the_code:
        entropy = os.urandom(32)
        _seed_functions[name](entropy if name == "random" else list(memoryview(entropy).cast("I")))
    modules: dict[str, Any] = sys.modules
    if "tempfile" in modules:
        modules["tempfile"]._name_sequence = None
    if "ssl" in modules:
        modules["ssl"].RAND_add(os.urandom(32), 32)
    if "multiprocessing" in modules and not keep_chosen:  # running workers share the old key
        modules["multiprocessing"].current_process().authkey = os.urandom(32)


def _note_seeding(module: Any) -> None:
    def noting(setter: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(setter)
        def set_and_note(*arguments: object, **keywords: object) -> None:
            setter(*arguments, **keywords)
            if next(iter((*arguments, *keywords.values())), None) is None:
                _seeded_by_the_code.discard(module.__name__)
            else:
                _seeded_by_the_code.add(module.__name__)

        # So that pickle finds it under its public name.
        set_and_note.__module__, set_and_note.__qualname__ = module.__name__, setter.__name__
        return set_and_note

    if all(hasattr(module, name) for name in _SETTERS[module.__name__]):  # not the code's own file
        _seed_functions[module.__name__] = module.seed
        for name in _SETTERS[module.__name__]:
            setattr(module, name, noting(getattr(module, name)))
