"""A Result in Jupyter, where HTML runs with the kernel's rights. Every tag here is our own."""

import base64
import html
import re
from typing import TYPE_CHECKING

from agent_sandbox._rendering.cleaning import clean_line, label

if TYPE_CHECKING:
    from agent_sandbox._result import Display, Result

_MAX_CHARACTERS = 20_000
_MAX_HTML_BYTES = 1024 * 1024
_MAX_LISTED = 20
_DEEPEST = 32
# A browser runs no script and fetches nothing for an SVG that is the source of an <img>.
_PICTURES = {"image/png", "image/jpeg", "image/gif", "image/svg+xml"}
_EMPTY_TAGS = {"br", "hr"}
_TAGS = {
    *("table", "caption", "thead", "tbody", "tfoot", "tr", "th", "td", "ul", "ol", "li"),
    *("p", "pre", "code", "b", "strong", "i", "em", "sub", "sup", "h1", "h2", "h3", "h4"),
}
_TAG = re.compile(r"<(/?)([A-Za-z!][^\s<>/]*+)([^<>]*+)>")
_SPAN = re.compile(r"\b(colspan|rowspan)=[\"']?([0-9]{1,3})\b")
_RED = "border-left: 3px solid #d33; padding-left: 0.5em"


def mime_bundle(result: "Result") -> dict[str, str]:
    shown = [(display.mime, markup) for display in result.displays if (markup := _markup(display))]
    text, failure = result.text, ""
    if result.error and result.error.traceback:
        text, failure = text.removesuffix(result.error.traceback), result.error.traceback
    if result.error and not (failure and result.status == "error"):
        failure += f"{result.error.name}: {result.error.message}"
    elif not result.ok and not failure:
        failure = f"Exit code {result.exit_code}"
    failure, remarks = _plain(failure), _remarks(result)
    plain = "\n".join(filter(None, (_plain(text), failure, remarks)))
    if result.value and shown and shown[-1][0] == "text/html":
        text = text.removesuffix(result.value)  # the table says the same
    parts = [_block(_plain(text)), *(markup for _, markup in shown), _block(failure, _RED)]
    body = "".join(parts) + _block(remarks, "opacity: 0.7")
    # MathJax would read the guest's dollars as TeX, which can make links.
    page = f'<div class="tex2jax_ignore mathjax_ignore">{body or _block("(no output)")}</div>'
    return {"text/plain": plain or "(no output)", "text/html": page}


def _remarks(result: "Result") -> str:
    lines = [f"{file.host_path or file.path} ({file.size} bytes)" for file in result.files]
    if len(lines) > _MAX_LISTED:
        lines[_MAX_LISTED:] = [f"and {len(lines) - _MAX_LISTED} more files"]
    if result.state_lost:
        lines.append("Variables did not survive this call.")
    return "\n".join(label(line, 500) for line in (*lines, *result.notes))


def _plain(text: str) -> str:
    if (excess := len(text) - _MAX_CHARACTERS) > 0:
        half = _MAX_CHARACTERS // 2
        text = f"{text[:half]}\n[... {excess} characters are not shown ...]\n{text[-half:]}"
    return "\n".join(map(clean_line, text.split("\n"))).rstrip("\n")


def _block(text: str, style: str = "") -> str:
    return text and f'<pre style="{style}">{html.escape(text)}</pre>'


def _markup(display: "Display") -> str:
    if display.mime in _PICTURES:
        return f'<img src="data:{display.mime};base64,{base64.b64encode(display.data).decode()}">'
    if display.mime == "text/html" and len(display.data) <= _MAX_HTML_BYTES:
        return _rebuilt(display.data.decode(errors="replace"))
    return ""


def _rebuilt(source: str) -> str:
    """The text, in tables, lists and emphasis that are written anew; empty if it has no text."""
    written: list[str] = []
    opened: list[str] = []
    at, hidden_by, has_text = 0, None, False
    for tag in _TAG.finditer(source := f"{source}<end>"):
        text, at = source[at : tag.start()], tag.end()
        closes, name = tag[1], tag[2].lower()
        if hidden_by:
            hidden_by = None if closes and name == hidden_by else hidden_by
            continue
        written.append(text.replace("<", "&lt;").replace(">", "&gt;"))
        has_text |= bool(text.strip())
        if closes:
            while name in opened:
                written.append(f"</{(last := opened.pop())}>")
                if last == name:
                    break
        elif name in ("script", "style"):
            hidden_by = name
        elif name in _EMPTY_TAGS:
            written.append(f"<{name}>")
        elif name in _TAGS and len(opened) < _DEEPEST:
            spans = "".join(f' {span}="{n}"' for span, n in dict(_SPAN.findall(tag[3])).items())
            written.append(f"<{name}{spans}>")
            opened.append(name)
    return "".join(written) + "".join(f"</{name}>" for name in opened[::-1]) if has_text else ""
