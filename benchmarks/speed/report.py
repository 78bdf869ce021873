"""Rows as a Markdown table, and as a chart."""

import math
from html import escape

from measure import Row

_LABEL_WIDTH = 560
_AXIS_WIDTH = 300
_LINE_HEIGHT = 22
_MIN_RATIO = 0.05
_MAX_RATIO = 5


def table(rows: list[Row]) -> str:
    peers = list(dict.fromkeys(name for row in rows for name in row.peers))
    lines = [["measure", "ours", "baseline", "its figure", "ratio", "at most", *peers]]
    lines.append(["---"] * len(lines[0]))
    for row in rows:
        target = "" if row.max_ratio is None else f"{row.max_ratio:g}"
        if row.missed:
            target += ": **missed**"
        figures = (row.what, row.ours, row.baseline, row.theirs, f"{row.ratio:.2f}", target)
        lines.append([*map(str, figures), *(str(row.peers.get(name, "")) for name in peers)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _x(ratio: float) -> int:
    within = min(max(ratio, _MIN_RATIO), _MAX_RATIO)
    return round(
        _LABEL_WIDTH
        + _AXIS_WIDTH * math.log(within / _MIN_RATIO) / math.log(_MAX_RATIO / _MIN_RATIO)
    )


def _text(x: int, y: int, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(words.replace("`", ""))}</text>'


def chart(sections: dict[str, list[Row]]) -> str:
    """An SVG of each ratio that has a target, on a logarithmic axis."""
    parts = [
        _text(
            8, _LINE_HEIGHT, "Ours over the baseline: shorter is better. A tick marks the target."
        )
    ]
    y = 2 * _LINE_HEIGHT
    for title, rows in sections.items():
        y += _LINE_HEIGHT
        parts.append(_text(8, y, title, 'font-weight="bold"'))
        for row in rows:
            if row.max_ratio is None:
                continue
            y += _LINE_HEIGHT
            colour = "#d95f02" if row.missed else "#1b9e77"
            width = _x(row.ratio) - _LABEL_WIDTH + 1
            bar = f'x="{_LABEL_WIDTH}" y="{y - 12}" width="{width}" height="14"'
            parts += [
                _text(_LABEL_WIDTH - 8, y, f"{row.what} / {row.baseline}", 'text-anchor="end"'),
                f'<rect {bar} fill="{colour}"/>',
                f'<path d="M{_x(row.max_ratio)} {y - 15}v20" stroke="black" stroke-width="2"/>',
                _text(_x(max(row.ratio, row.max_ratio)) + 6, y, f"{row.ratio:.2f}"),
            ]
    for ratio in (0.1, 0.3, 1, 3):
        parts.insert(0, f'<path d="M{_x(ratio)} {2 * _LINE_HEIGHT + 6}V{y + 6}" stroke="#ddd"/>')
        parts.append(_text(_x(ratio), 2 * _LINE_HEIGHT, f"{ratio:g}", 'text-anchor="middle"'))
    size = f'width="{_LABEL_WIDTH + _AXIS_WIDTH + 40}" height="{y + _LINE_HEIGHT}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
