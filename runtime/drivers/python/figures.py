"""Turns matplotlib figures and PIL images into PNG, without importing either library itself."""

from __future__ import annotations

import io
import sys
from typing import Any

# Model providers scale larger images down, or refuse them.
_MAX_SIDE_PIXELS = 2000
_modules: dict[str, Any] = sys.modules
_reported_characters: set[str] = set()


def is_figure(value: object) -> bool:
    return isinstance(value, getattr(_modules.get("matplotlib.figure"), "Figure", ()))


def is_image(value: object) -> bool:
    return isinstance(value, getattr(_modules.get("PIL.Image"), "Image", ()))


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
    dpi = min(figure.dpi, _MAX_SIDE_PIXELS / max(figure.get_size_inches()))
    figure.savefig(png, format="png", dpi=dpi, bbox_inches="tight")
    return png.getvalue()


def image_png(image: Any) -> bytes:
    image = image.copy() if image.mode in ("1", "L", "RGB", "RGBA") else image.convert("RGBA")
    image.thumbnail((_MAX_SIDE_PIXELS, _MAX_SIDE_PIXELS))
    png = io.BytesIO()
    image.save(png, format="png")
    return png.getvalue()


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
