"""Rich output: figures, images and whatever has a `_repr_*_` method."""

from __future__ import annotations

import binascii
import json
import sys
from collections.abc import Callable
from typing import Any

from . import figures

_LARGEST = 8 * 1024 * 1024
_METHODS = {
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "image/svg+xml": "_repr_svg_",
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "application/json": "_repr_json_",
}


class Displays:
    def __init__(self, send: Callable[[dict[str, Any]], None], wanted: Callable[[], bool]) -> None:
        self._send, self._wanted = send, wanted
        self._shown: list[object] = []
        self._endings: list[Callable[[], object]] = []

    def begin(self) -> None:
        self._endings.clear()
        figures.forget_warnings()

    def display(self, *values: object, **_: object) -> None:
        for value in values:
            print(self.present(value))

    def present(self, value: object) -> str:
        """Send a value's rich forms, and return its plain one."""
        if figures.is_figure(value):
            self._show_figure(value)
        elif figures.is_image(value):
            self._emit("image/png", figures.image_png(value))
        elif type(value).__module__ != "builtins" and not isinstance(value, type):
            for mime, data in _rich_forms(value).items():
                self._emit(mime, data)
        return repr(value)

    def show_figures(self) -> None:
        for figure in figures.open_figures():
            if not any(figure is shown for shown in self._shown) and not figures.is_blank(figure):
                self._show_figure(figure)
        self.discard_figures()

    def at_the_end(self, action: Callable[[], object]) -> None:
        self._endings.append(action)

    def finish(self) -> None:
        while self._endings:
            self._endings.pop()()
        self.show_figures()

    def discard_figures(self) -> None:
        self._shown.clear()
        figures.close_all()

    def _show_figure(self, figure: object) -> None:
        self._shown.append(figure)
        self._emit("image/png", figures.figure_png(figure))

    def _emit(self, mime: str, data: bytes) -> None:
        if len(data) > _LARGEST:
            print(f"[{mime} of {len(data)} bytes is too large to display]", file=sys.stderr)
        elif self._wanted():
            self._send({"display": mime, "data": binascii.b2a_base64(data, newline=False).decode()})


def _rich_forms(value: object) -> dict[str, bytes]:
    bundle = _try(value, "_repr_mimebundle_", include=None, exclude=None)
    forms = dict(bundle) if isinstance(bundle, dict) else {}
    for mime, method in _METHODS.items():
        if mime not in forms:
            forms[mime] = _try(value, method)
    encoded = {mime: _encode(mime, data) for mime, data in forms.items() if mime != "text/plain"}
    return {mime: data for mime, data in encoded.items() if data}


def _try(value: object, method: str, **arguments: object) -> object:
    # Looked up on the class, because proxies and mocks claim to have every attribute.
    if not hasattr(type(value), method):
        return None
    try:
        form = getattr(value, method)(**arguments)
    except Exception:
        return None
    return form[0] if isinstance(form, tuple) and form else form


def _encode(mime: str, data: object) -> bytes | None:
    try:
        if data is None or isinstance(data, bytes):
            return data
        if not isinstance(data, str):
            return json.dumps(data).encode()
        if mime in ("image/png", "image/jpeg", "image/gif"):
            return binascii.a2b_base64(data)
    except (TypeError, ValueError):
        return None
    return data.encode(errors="replace")


_installed: list[Displays] = []


def install(send: Callable[[dict[str, Any]], None], wanted: Callable[[], bool]) -> Displays:
    _installed.append(Displays(send, wanted))
    return current()


def current() -> Displays:
    return _installed[0]
