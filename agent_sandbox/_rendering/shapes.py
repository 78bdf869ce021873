"""Describes a huge JSON value or table by its shape, which tells more than its two ends do."""

import csv
import json
from itertools import islice

# Parsing more of these would take too much of the host's memory.
_MAX_ITEMS = 500_000
_MAX_JSON_CHARS = 1 << 24
_MAX_DEPTH = 4
_MAX_KEYS = 30
_MAX_STRING_CHARS = 80
_MAX_TOP_STRING_CHARS = 800
_SAMPLED_ROWS = 5
_MAX_ROW_CHARS = 10_000
_DELIMITERS = ",\t;|"


def with_json_outlined(text: str, start: int, stop: int) -> str | None:
    """`text[start:stop]`, if most of it is one JSON value, with an outline in its place."""
    middle = (start + stop) // 2
    line_start = text.rfind("\n", start, middle) + 1 or start
    line_end = text.find("\n", middle, stop)
    for first, last in ((line_start, stop if line_end < 0 else line_end), (start, stop)):
        if 2 * (last - first) > stop - start and (outline := _outline(text, first, last)):
            return text[start:first] + outline + text[last:stop]
    return None


def table_shape(text: str, start: int, stop: int, head: str, tail: str) -> str:
    """A clause for the marker of a cut, if the lines at both ends are rows of one table."""
    rows = [*head.split("\n")[:-1][:_SAMPLED_ROWS], *tail.split("\n")[1:][-_SAMPLED_ROWS:]]
    # A comma with a space after it, as in each line of a log, is punctuation.
    is_prose = all(", " in row and '"' not in row for row in rows)
    if len(rows) == 2 * _SAMPLED_ROWS and max(map(len, rows)) <= _MAX_ROW_CHARS:
        for delimiter in _DELIMITERS.replace(",", "") if is_prose else _DELIMITERS:
            widths = {len(next(csv.reader([row.strip("|")], delimiter=delimiter))) for row in rows}
            if len(widths) == 1 and min(widths) > 2:
                lines = text.count("\n", start, stop - 1) + 1
                return f" from a table of {lines:,} lines and {min(widths)} columns"
    return ""


def _outline(text: str, start: int, stop: int) -> str | None:
    # A string's repr has quotes around it.
    is_quoted = text[start : start + 1] == "'" == text[stop - 1 : stop]
    first = text[start + is_quoted : start + 8].lstrip()[:1]
    last = text[max(stop - 8, start) : stop - is_quoted].rstrip()[-1:]
    if first + last not in ("[]", "{}") or stop - start > _MAX_JSON_CHARS:
        return None
    if text.count(",", start, stop) > _MAX_ITEMS:
        return None
    if text.count("[", start, stop) + text.count("{", start, stop) > _MAX_ITEMS:
        return None
    try:
        value = json.loads(text[start + is_quoted : stop - is_quoted])
    except (ValueError, RecursionError):
        return None
    return f"[JSON of {stop - start:,} characters, in outline:]\n{_sketch(value, 0)}"


def _sketch(value: object, depth: int) -> str:
    longest = _MAX_TOP_STRING_CHARS if depth <= 1 else _MAX_STRING_CHARS
    if isinstance(value, str) and len(value) > longest:
        return f"{_scalar(value[:longest])}… ({len(value):,} characters)"
    if isinstance(value, list):
        return f"[{_items(value, depth)}]"
    if isinstance(value, dict):
        return f"{{{_members(value, depth)}}}"
    return _scalar(value)


def _items(items: list[object], depth: int) -> str:
    if depth >= _MAX_DEPTH and items:
        return f"… {len(items):,} items …"
    if len(items) <= 3:
        return ", ".join(_sketch(item, depth + 1) for item in items)
    first, last = _sketch(items[0], depth + 1), _sketch(items[-1], depth + 1)
    return f"{first}, … {len(items):,} items in all …, {last}"


def _members(members: dict[str, object], depth: int) -> str:
    def member(key: str) -> str:
        return f"{_sketch(key, depth)}: {_sketch(members[key], depth + 1)}"

    if depth >= _MAX_DEPTH and members:
        return f"… {len(members):,} keys …"
    if len(members) <= max(_MAX_KEYS >> depth, 8):
        return ", ".join(map(member, members))
    first = ", ".join(map(member, islice(members, 3)))
    return f"{first}, … {len(members):,} keys in all …, {member(next(reversed(members)))}"


def _scalar(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
