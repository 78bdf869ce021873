"""Rich output: figures, images and whatever has a `_repr_*_` method."""

from __future__ import annotations

import binascii
import json
import sys
from collections.abc import Callable

from ..messages import Display
from . import figures

_MAX_DISPLAY_BYTES = 8 * 1024 * 1024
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
    def __init__(
        self, send: Callable[[Display], None], is_current_call: Callable[[], bool]
    ) -> None:
        self._send = send
        self._is_current_call = is_current_call
        self._shown: list[object] = []
        self._end_callbacks: list[Callable[[], object]] = []

    def begin(self) -> None:
        self._end_callbacks.clear()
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

    def on_call_end(self, action: Callable[[], object]) -> None:
        self._end_callbacks.append(action)

    def finish(self) -> None:
        while self._end_callbacks:
            callback = self._end_callbacks.pop()
            callback()
        self.show_figures()

    def discard_figures(self) -> None:
        self._shown.clear()
        figures.close_all()

    def _show_figure(self, figure: object) -> None:
        self._shown.append(figure)
        self._emit("image/png", figures.figure_png(figure))

    def _emit(self, mime: str, data: bytes) -> None:
        if len(data) > _MAX_DISPLAY_BYTES:
            print(f"[{mime} of {len(data)} bytes is too large to display]", file=sys.stderr)
        elif self._is_current_call():
            encoded = binascii.b2a_base64(data, newline=False).decode()
            self._send({"type": "display", "mime": mime, "base64": encoded})


def _rich_forms(value: object) -> dict[str, bytes]:
    bundle = _call_repr_method(value, "_repr_mimebundle_", include=None, exclude=None)
    forms = dict(bundle) if isinstance(bundle, dict) else {}
    for mime, method in _METHODS.items():
        if mime not in forms:
            forms[mime] = _call_repr_method(value, method)
    encoded = {mime: _encode(mime, data) for mime, data in forms.items() if mime != "text/plain"}
    return {mime: data for mime, data in encoded.items() if data}


def _call_repr_method(value: object, method: str, **arguments: object) -> object:
    # It is looked up on the class, because proxies and mocks appear to have every attribute.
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


def install(send: Callable[[Display], None], is_current_call: Callable[[], bool]) -> Displays:
    _installed.append(Displays(send, is_current_call))
    return current()


def current() -> Displays:
    return _installed[0]
