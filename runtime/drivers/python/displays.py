"""Rich output: figures, images and whatever has a `_repr_*_` method."""

from __future__ import annotations

import binascii
import json
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ..messages import Display
from . import figures, pictures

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
        self.last_figure: Any = None
        """The latest that was shown, and then closed by us and not by the code."""
        self.last_figure_is_old = False
        self._end_callbacks: list[Callable[[], object]] = []

    def begin(self) -> None:
        self._end_callbacks.clear()
        self.last_figure_is_old = True
        figures.forget_warnings()

    def display(self, *values: object, **_: object) -> None:
        for value in values:
            self.show(self.forms_of(value))

    def show(self, forms: Mapping[str, object]) -> None:
        """The plain form of a picture is only a name, which is not worth its tokens."""
        self.send(forms)
        if "text/plain" in forms and not any(forms.get(mime) for mime in pictures.TYPES):
            print(text_of(forms))

    def present(self, value: object) -> str:
        """Send a value's rich forms, and return its plain one."""
        forms = self.forms_of(value)
        self.send(forms)
        return text_of(forms)

    def forms_of(self, value: object) -> dict[str, Any]:
        forms: dict[str, Any] = {}
        if figures.is_figure(value):
            self._shown.append(value)
            forms = {"image/png": figures.figure_png(value)}
        elif figures.is_picture(value):
            forms = dict([pictures.for_viewer(value)])
        elif type(value).__module__ != "builtins" and not isinstance(value, type):
            forms = _rich_forms(value)
        return {**forms, "text/plain": repr(value)}

    def send(self, forms: Mapping[str, object]) -> None:
        """Send all but the plain form, and of several forms of one picture only the first."""
        has_picture = False
        for mime, form in forms.items():
            data = None if mime == "text/plain" else _encode(mime, form)
            if data and not (has_picture and mime in pictures.TYPES):
                has_picture |= mime in pictures.TYPES
                self._emit(*pictures.from_file(mime, data))

    def show_figures(self) -> None:
        for figure in figures.open_figures():
            if not figures.is_blank(figure):
                if not any(figure is shown for shown in self._shown):
                    self.present(figure)
                self.last_figure = figure
                self.last_figure_is_old = False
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

    def _emit(self, mime: str, data: bytes) -> None:
        if len(data) > _MAX_DISPLAY_BYTES:
            print(f"[{mime} of {len(data)} bytes is too large to display]", file=sys.stderr)
        elif self._is_current_call():
            encoded = binascii.b2a_base64(data, newline=False).decode()
            self._send({"type": "display", "mime": mime, "base64": encoded})


def text_of(forms: Mapping[str, object]) -> str:
    """An object such as IPython's `Markdown` has its content only in a rich form."""
    text = str(forms.get("text/plain", ""))
    if text.startswith("<IPython."):
        return str(forms.get("text/markdown") or forms.get("text/latex") or text)
    return text


def _rich_forms(value: object) -> dict[str, object]:
    bundle = _call_repr_method(value, "_repr_mimebundle_", include=None, exclude=None)
    forms = dict(bundle) if isinstance(bundle, dict) else {}
    for mime, method in _METHODS.items():
        if mime not in forms:
            forms[mime] = _call_repr_method(value, method)
    return forms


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
        if mime in pictures.TYPES:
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
