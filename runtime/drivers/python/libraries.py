"""Settings that suit a model, applied to each library when and if the code imports it."""

from __future__ import annotations

import functools
import os
import signal
import warnings
from typing import Any

from . import displays, figures
from .import_hooks import after_import


def install() -> None:
    os.system = _interruptible_system
    after_import("pandas", _show_every_column)
    after_import("matplotlib", _draw_without_a_screen)
    after_import("PIL.Image", _show_images_as_displays)
    after_import("multiprocessing", _fork_workers)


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
    after_import("matplotlib.pyplot", _show_plots_as_displays)
    after_import("matplotlib.figure", _patch_figure_class)


def _show_plots_as_displays(pyplot: Any) -> None:
    @functools.wraps(pyplot.show)
    def show(*_: object, **__: object) -> None:
        displays.current().show_figures()

    pyplot.show = show


def _patch_figure_class(module: Any) -> None:
    original_savefig = module.Figure.savefig

    @functools.wraps(original_savefig)
    def savefig(figure: Any, *args: Any, **kwargs: Any) -> Any:
        figures.add_fallback_fonts(figure)
        return original_savefig(figure, *args, **kwargs)

    def show(figure: Any, warn: bool = True) -> None:
        displays.current().present(figure)

    module.Figure.savefig = savefig
    module.Figure.show = show
    # One line from `add_fallback_fonts` replaces a warning for each glyph and each layout pass.
    warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from|Matplotlib currently does not")


def _show_images_as_displays(module: Any) -> None:
    module.Image.show = lambda image, title=None: displays.current().display(image)


def _fork_workers(multiprocessing: Any) -> None:
    """Only a forked worker has the functions that earlier calls defined."""
    multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")
