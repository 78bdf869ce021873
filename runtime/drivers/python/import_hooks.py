"""Runs a function on a module when, and only if, the code imports that module."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_pending: dict[str, Callable[[Any], None]] = {}


def install() -> None:
    sys.meta_path.insert(0, _Finder)


def after_import(name: str, action: Callable[[Any], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        _pending[name] = action


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _pending:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_adjust(module: ModuleType) -> None:
                execute(module)
                action = _pending.pop(name, None)
                if action is not None:
                    action(module)

            spec.loader.exec_module = execute_and_adjust  # type: ignore[method-assign]
        return spec
