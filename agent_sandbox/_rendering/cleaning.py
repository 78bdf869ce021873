"""Removes terminal escapes and control codes from text. Every pattern here takes linear time."""

import re

_TO_FIRST_COLUMN = re.compile(r"\x1b\[[01]?G")
_ESCAPE = re.compile(
    r"""
      (?: \x1b\[ | \x9b ) [0-?]*+ [ -/]*+ [@-~]?            # colours and cursor movement
    | \x1b [\]PX^_] [^\x07\x1b]*+ (?: \x07 | \x1b\\ )       # titles, links and other payloads
    | \x1b [ -/]*+ [0-~]?                                   # the short forms
    """,
    re.VERBOSE,
)
# This matches all control codes but tab and newline, and the marks that change text direction.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]+")
_SURROGATE = re.compile("[\ud800-\udfff]")


def clean_line(line: str) -> str:
    """Return what a terminal would finally show of a line, which is given without its newline."""
    if line.isprintable():
        return line
    line = _ESCAPE.sub("", _TO_FIRST_COLUMN.sub("\r", line)).rstrip("\r")
    if "\r" in line:
        states = (_plain(state).rstrip() for state in reversed(line.split("\r")))
        return next(filter(None, states), "")
    return _plain(line)


def label(text: str, limit: int) -> str:
    """Reduce any text to one clean line of at most `limit` characters and an ellipsis."""
    line = clean_line(" ".join(text[:limit].splitlines())).strip()
    return f"{line}…" if len(text) > limit else line


def without_surrogates(text: str) -> str:
    """Replace lone surrogates, which cannot be encoded and would fail the request to a model."""
    return _SURROGATE.sub("\ufffd", text)


def _plain(text: str) -> str:
    if "\b" in text:
        kept: list[str] = []
        for character in text:
            if character != "\b":
                kept.append(character)
            elif kept:
                kept.pop()
        text = "".join(kept)
    return without_surrogates(_CONTROL.sub("", text))
