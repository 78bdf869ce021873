"""Settings that suit a model, applied to each library when and if the code imports it."""

from __future__ import annotations

import functools
import json
import os
import signal
import sys
import warnings
from typing import Any

from . import displays, figures
from .import_hooks import after_import


def install() -> None:
    # pandas loads pyarrow, with whose allocator's thread a sandbox would never seem idle.
    os.putenv("JE_ARROW_MALLOC_CONF", "background_thread:false")
    os.system = _interruptible_system
    after_import("pandas", _show_every_column)
    after_import("matplotlib", _draw_without_a_screen)
    after_import("PIL.Image", _show_images_as_displays)
    after_import("plotly.basedatatypes", _show_charts_as_displays)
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

    @functools.wraps(pyplot.savefig)
    def savefig(*args: Any, **kwargs: Any) -> Any:
        """Showing a figure closes it, so the usual order of the two would save an empty one."""
        shown = displays.current().last_figure
        if shown is not None and not figures.open_figures():
            if displays.current().last_figure_is_old:
                print("[No figure is open, so an earlier call's is saved.]", file=sys.stderr)
            return shown.savefig(*args, **kwargs)
        return original_savefig(*args, **kwargs)

    @functools.wraps(pyplot.close)
    def close(*args: Any, **kwargs: Any) -> None:
        displays.current().last_figure = None
        original_close(*args, **kwargs)

    original_savefig = pyplot.savefig
    original_close = pyplot.close
    pyplot.show = show
    pyplot.savefig = savefig
    pyplot.close = close


def _patch_figure_class(module: Any) -> None:
    original_savefig = module.Figure.savefig

    @functools.wraps(original_savefig)
    def savefig(figure: Any, *args: Any, **kwargs: Any) -> Any:
        figures.add_fallback_fonts(figure)
        if figures.is_blank(figure) and args and isinstance(args[0], (str, os.PathLike)):
            print(f"[{args[0]} is blank: nothing is drawn in the current figure.]", file=sys.stderr)
        elif kwargs.get("bbox_inches") == "tight" and figures.has_strays(figure):
            kwargs["bbox_inches"] = figures.tight_box(figure)
        return original_savefig(figure, *args, **kwargs)

    def show(figure: Any, warn: bool = True) -> None:
        displays.current().present(figure)

    module.Figure.savefig = savefig
    module.Figure.show = show
    # One line from `add_fallback_fonts` replaces a warning for each glyph and each layout pass.
    warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from|Matplotlib currently does not")


def _show_images_as_displays(module: Any) -> None:
    module.Image.show = lambda image, title=None: displays.current().display(image)


def _show_charts_as_displays(module: Any) -> None:
    """plotly would look for a browser, or send megabytes of its own script."""

    def forms(figure: Any, *_: object, **__: object) -> dict[str, object]:
        return {"application/vnd.plotly.v1+json": json.loads(figure.to_json())}

    def show(figure: Any, *_: object, **__: object) -> None:
        displays.current().send(forms(figure))

    module.BaseFigure.show = show
    module.BaseFigure._ipython_display_ = show
    module.BaseFigure._repr_mimebundle_ = forms
    module.BaseFigure._repr_html_ = lambda figure: None


def _fork_workers(multiprocessing: Any) -> None:
    """Only a forked worker has the functions that earlier calls defined."""
    multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")
