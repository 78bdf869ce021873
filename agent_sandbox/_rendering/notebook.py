"""Displays a Result in Jupyter.

HTML in a notebook runs with the kernel's privileges, so no tag from the guest is passed through.
"""

import base64
import html
import re

from agent_sandbox._rendering.cleaning import clean_line, label
from agent_sandbox._rendering.protocols import DisplayLike, ResultLike

_MAX_CHARACTERS = 20_000
_MAX_HTML_BYTES = 1024 * 1024
_MAX_LISTED = 20
_MAX_TAG_DEPTH = 32
# A browser runs no script and fetches nothing for an SVG that is the source of an <img>.
_IMAGE_TYPES = {"image/png", "image/jpeg", "image/gif", "image/svg+xml"}
_VOID_TAGS = {"br", "hr"}
_ALLOWED_TAGS = {
    "table",
    "caption",
    "thead",
    "tbody",
    "tfoot",
    "tr",
    "th",
    "td",
    "ul",
    "ol",
    "li",
    "p",
    "pre",
    "code",
    "b",
    "strong",
    "i",
    "em",
    "sub",
    "sup",
    "h1",
    "h2",
    "h3",
    "h4",
}
_TAG = re.compile(r"<(/?)([A-Za-z!][^\s<>/]*+)([^<>]*+)>")
_SPAN = re.compile(r"\b(colspan|rowspan)=[\"']?([0-9]{1,3})\b")
_ERROR_STYLE = "border-left: 3px solid #d33; padding-left: 0.5em"


def mime_bundle(result: ResultLike) -> dict[str, str]:
    """Return the plain text and the HTML that Jupyter shows for a result."""
    shown = []
    for display in result.displays:
        markup = _markup(display)
        if markup:
            shown.append((display.mime, markup))
    text = result.text
    failure = ""
    if result.error and result.error.traceback:
        failure = result.error.traceback
        text = text.removesuffix(failure)
    if result.error and not (failure and result.status == "error"):
        failure += f"{result.error.name}: {result.error.message}"
    elif not result.ok and not failure:
        failure = f"Exit code {result.exit_code}"
    failure = _plain(failure)
    notices = _notices(result)
    plain = "\n".join(filter(None, (_plain(text), failure, notices)))
    if result.value and shown and shown[-1][0] == "text/html":
        text = text.removesuffix(result.value)  # The HTML already shows the value.
    parts = [_block(_plain(text)), *(markup for _, markup in shown), _block(failure, _ERROR_STYLE)]
    body = "".join(parts) + _block(notices, "opacity: 0.7")
    # MathJax would treat the guest's dollar signs as TeX, which can create links.
    page = f'<div class="tex2jax_ignore mathjax_ignore">{body or _block("(no output)")}</div>'
    return {"text/plain": plain or "(no output)", "text/html": page}


def _notices(result: ResultLike) -> str:
    lines = [f"{file.host_path or file.path} ({file.size} bytes)" for file in result.files]
    if len(lines) > _MAX_LISTED:
        lines[_MAX_LISTED:] = [f"and {len(lines) - _MAX_LISTED} more files"]
    if result.state_lost:
        lines.append("Variables did not survive this call.")
    return "\n".join(label(line, 500) for line in (*lines, *result.notes))


def _plain(text: str) -> str:
    excess = len(text) - _MAX_CHARACTERS
    if excess > 0:
        half = _MAX_CHARACTERS // 2
        text = f"{text[:half]}\n[... {excess} characters are not shown ...]\n{text[-half:]}"
    return "\n".join(map(clean_line, text.split("\n"))).rstrip("\n")


def _block(text: str, style: str = "") -> str:
    return f'<pre style="{style}">{html.escape(text)}</pre>' if text else ""


def _markup(display: DisplayLike) -> str:
    if display.mime in _IMAGE_TYPES:
        return f'<img src="data:{display.mime};base64,{base64.b64encode(display.data).decode()}">'
    if display.mime == "text/html" and len(display.data) <= _MAX_HTML_BYTES:
        return _sanitize_html(display.data.decode(errors="replace"))
    return ""


def _sanitize_html(source: str) -> str:
    """Rebuild HTML from its text and an allow-list of tags. Return "" if it has no text."""
    written: list[str] = []
    opened: list[str] = []
    position = 0
    hidden_by = None
    has_text = False
    source += "<end>"  # This last tag makes the loop handle the trailing text.
    for tag in _TAG.finditer(source):
        text = source[position : tag.start()]
        position = tag.end()
        closes = bool(tag[1])
        name = tag[2].lower()
        if hidden_by:
            if closes and name == hidden_by:
                hidden_by = None
            continue
        written.append(text.replace("<", "&lt;").replace(">", "&gt;"))
        has_text |= bool(text.strip())
        if closes:
            while name in opened:
                last = opened.pop()
                written.append(f"</{last}>")
                if last == name:
                    break
        elif name in ("script", "style"):
            hidden_by = name
        elif name in _VOID_TAGS:
            written.append(f"<{name}>")
        elif name in _ALLOWED_TAGS and len(opened) < _MAX_TAG_DEPTH:
            spans = "".join(f' {span}="{n}"' for span, n in dict(_SPAN.findall(tag[3])).items())
            written.append(f"<{name}{spans}>")
            opened.append(name)
    if not has_text:
        return ""
    written += [f"</{name}>" for name in reversed(opened)]
    return "".join(written)
