"""Turns matplotlib's figures into PNG, without importing that library itself."""

from __future__ import annotations

import io
import sys
from typing import Any

from .pictures import MAX_SIDE_PIXELS

# What lies further outside a figure is a mistake, such as a label at the wrong coordinates.
_MAX_OVERHANG_INCHES = 20
_modules: dict[str, Any] = sys.modules
_reported_characters: set[str] = set()


def is_figure(value: object) -> bool:
    return isinstance(value, getattr(_modules.get("matplotlib.figure"), "Figure", ()))


def is_picture(value: object) -> bool:
    """Whether it is a figure or a PIL image."""
    return is_figure(value) or isinstance(value, getattr(_modules.get("PIL.Image"), "Image", ()))


def is_blank(figure: Any) -> bool:
    return len(figure.get_children()) <= 1  # The one child is its background.


def open_figures() -> list[Any]:
    helpers = _modules.get("matplotlib._pylab_helpers")
    managers = helpers.Gcf.get_all_fig_managers() if helpers else []
    return [manager.canvas.figure for manager in sorted(managers, key=lambda m: m.num)]


def close_all() -> None:
    if open_figures():
        _modules["matplotlib._pylab_helpers"].Gcf.destroy_all()


def figure_png(figure: Any) -> bytes:
    png = io.BytesIO()
    box = tight_box(figure)
    dpi = min(figure.dpi, MAX_SIDE_PIXELS / max(box.size))
    colors = {"facecolor": figure.get_facecolor(), "edgecolor": figure.get_edgecolor()}
    figure.savefig(png, format="png", dpi=dpi, bbox_inches=box, transparent=False, **colors)
    return png.getvalue()


def tight_box(figure: Any) -> Any:
    """In inches, what `bbox_inches="tight"` would take, without what is far outside."""
    add_fallback_fonts(figure)
    box = _measured(figure)
    if _is_near(figure, box):
        return box
    print("[Something is drawn far outside the figure, and is left out.]", file=sys.stderr)
    return figure.bbox_inches.frozen()


def has_strays(figure: Any) -> bool:
    return not _is_near(figure, _measured(figure))


def _measured(figure: Any) -> Any:
    dpi = figure.dpi
    try:
        # Measuring takes a canvas of the figure's size, which may be huge.
        figure.set_dpi(min(dpi, MAX_SIDE_PIXELS / max(figure.get_size_inches())))
        if figure.get_layout_engine() is not None:
            figure.draw_without_rendering()
        return figure.get_tightbbox().padded(0.1)
    finally:
        figure.set_dpi(dpi)


def _is_near(figure: Any, box: Any) -> bool:
    return all(box.size <= figure.get_size_inches() + _MAX_OVERHANG_INCHES)


def forget_warnings() -> None:
    _reported_characters.clear()


def add_fallback_fonts(figure: Any) -> None:
    """Give each text a fallback font for the characters that its own fonts lack."""
    fonts = _modules["matplotlib.font_manager"]
    missing: set[str] = set()
    for text in figure.findobj(_modules["matplotlib.text"].Text):
        if text.get_text().isascii():
            continue
        lacking = {c for c in text.get_text() if not c.isascii() and c.isprintable()}
        lacking -= _covered(fonts.findfont(text.get_fontproperties()), lacking)
        for font in fonts.fontManager.ttflist:
            if not lacking:
                break
            if "Last Resort" in font.name:
                continue
            found = _covered(font.fname, lacking)
            if found:
                text.set_fontfamily([*text.get_fontfamily(), font.name])
                lacking -= found
        missing |= lacking
    if missing - _reported_characters:
        _reported_characters.update(missing)
        sample = "".join(sorted(missing)[:20])
        print(f"[No font here can draw {sample}: label the plot in English.]", file=sys.stderr)


def _covered(font_file: str, characters: set[str]) -> set[str]:
    font = _modules["matplotlib.font_manager"].get_font(font_file)
    return {character for character in characters if font.get_char_index(ord(character))}
