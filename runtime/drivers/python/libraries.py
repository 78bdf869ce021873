"""Settings that suit a model, applied to each library when and if the code imports it."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_pending: dict[str, Callable[[Any], None]] = {}


def after_import(name: str, action: Callable[[Any], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        _pending[name] = action


def install() -> None:
    sys.meta_path.insert(0, _Finder)
    os.system = _interruptible_system
    after_import("pandas", _show_every_column)
    after_import("matplotlib", _draw_without_a_screen)
    after_import("PIL.Image", _show_images_as_displays)
    after_import("multiprocessing", _fork_workers)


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
                if action := _pending.pop(name, None):
                    action(module)

            spec.loader.exec_module = execute_and_adjust  # type: ignore[method-assign]
        return spec


def _interruptible_system(command: Any) -> int:
    """C's `system` ignores SIGINT while it waits, so a loop of them could only be killed."""
    argv = ["sh", "-c", os.fsdecode(command)]
    try:
        pid = os.posix_spawn("/bin/sh", argv, os.environ, setsigdef=[signal.SIGPIPE])
    except OSError:
        return -1
    return os.waitpid(pid, 0)[1]


def _show_every_column(pandas: Any) -> None:
    for option, value in {"max_columns": 500, "width": 200, "max_colwidth": 200}.items():
        pandas.set_option(f"display.{option}", value)


def _draw_without_a_screen(matplotlib: Any) -> None:
    if "MPLBACKEND" not in os.environ:
        matplotlib.rcParams["backend"] = "agg"
    from . import figures

    after_import("matplotlib.pyplot", figures.capture_show)
    after_import("matplotlib.figure", figures.mend_fonts_on_save)


def _show_images_as_displays(module: Any) -> None:
    from .displays import current

    module.Image.show = lambda image, title=None: current().display(image)


def _fork_workers(multiprocessing: Any) -> None:
    """Only a forked worker has the functions that earlier calls defined."""
    multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")
