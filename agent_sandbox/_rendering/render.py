"""Splits a result into parts, and shares the budget among them by what a model needs next."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

from agent_sandbox._rendering import errors, notices, shapes
from agent_sandbox._rendering.cleaning import clean_line, label
from agent_sandbox._rendering.counting import Count, Model, check_budget, counter
from agent_sandbox._rendering.cutting import cut, fit_to_budget
from agent_sandbox._rendering.excerpts import Excerpt, excerpt
from agent_sandbox._rendering.folding import FoldingReader
from agent_sandbox._rendering.frames import folded
from agent_sandbox._rendering.protocols import ResultLike

# The parts in order of priority, each with the largest share of the remaining budget that it may
# take when later parts need room too.
_SHARES = {
    "status": 0.5,
    "exception": 0.5,
    "state": 0.6,
    "notes": 0.5,
    "hint": 0.4,
    "displays": 0.2,
    "files": 0.2,
    "value": 0.75,
    "frames": 0.5,
    "output": 1.0,
}
_READING_ORDER = (
    "output",
    "value",
    "frames",
    "exception",
    "status",
    "state",
    "notes",
    "hint",
    "displays",
    "files",
)
# A part may take this many tokens, whatever its share.
_MIN_PART_TOKENS = 16
# Searches and comparisons in a long text look at only this many characters.
_WINDOW_CHARS = 4096
_MAX_PATH_CHARS = 200
# No ordinary text has more characters to a token, so a longer one is not even counted.
_MAX_CHARS_PER_TOKEN = 12
_MAX_FOLDED_FRAMES_CHARS = 1 << 18
_MIN_TOKENS_FOR_ERRORS = 100
_ERRORS_SHARE = 0.5
_SAVED = "\n[Among them, by line number:]\n{}[...]"


class _Span(NamedTuple):
    """Part of a string, which may be too long to copy."""

    text: str
    start: int
    stop: int

    @classmethod
    def of(cls, text: str) -> "_Span":
        return cls(text, 0, len(text))


@dataclass(frozen=True)
class _Passage:
    """Text that shrinks by folding its repeats, and then by losing its middle.

    Attributes:
        exact: The text with nothing folded, unless that is surely too long.
        error_lines: Finds the lines that are to survive a cut.
    """

    ends: Excerpt
    head_share: float
    detail: str
    exact: Excerpt | None = None
    error_lines: Callable[[], list[errors.Line]] = list

    def __bool__(self) -> bool:
        return bool(self.ends.unread or self.ends.head.strip())

    def need(self, count: Count) -> int:
        marker = count(self.detail) + 2 * _MIN_PART_TOKENS if self.ends.unread else 0
        return (self.exact or self.ends).tokens + marker

    def fit(self, budget: int, count: Count) -> str:
        if self.exact is not None and self.exact.tokens <= budget:
            return self.exact.head
        shorten = partial(
            cut, self.ends, count=count, head_share=self.head_share, detail=self.detail
        )
        if (
            self.ends.fits_whole(budget)
            or budget < _MIN_TOKENS_FOR_ERRORS
            or not self.error_lines()
        ):
            return shorten(budget)
        room = int(budget * _ERRORS_SHARE)
        listing = errors.listing(
            self.error_lines(), shorten(budget - room), room - count(_SAVED), count
        )
        saved = _SAVED.format(listing) if listing else ""
        return shorten(budget - count(saved), saved=saved)


@dataclass(frozen=True)
class _Notice:
    """A sentence that shrinks by taking a shorter wording."""

    wordings: list[str]

    def __bool__(self) -> bool:
        return bool(self.wordings)

    def need(self, count: Count) -> int:
        return count(self.wordings[0])

    def fit(self, budget: int, count: Count) -> str:
        return next((wording for wording in self.wordings if count(wording) <= budget), "")


_Parts = dict[str, _Passage | _Notice]


def render(result: ResultLike, max_tokens: int, *, model: Model) -> str:
    """Return what a model should read of `result`, in at most `max_tokens` tokens."""
    check_budget(max_tokens)
    count = counter(model)
    parts = {name: part for name, part in _parts(result, max_tokens, count).items() if part}
    return fit_to_budget(max_tokens, partial(_assemble, parts, count), count)


def _assemble(parts: _Parts, count: Count, budget: int) -> str:
    newline = count("\n")
    needs = {name: parts[name].need(count) + newline for name in _SHARES if name in parts}
    left = budget + newline  # The last part needs no newline.
    wanted = sum(needs.values())
    shown = {}
    for name, need in needs.items():
        wanted -= need
        grant = min(max(int(left * _SHARES[name]), left - wanted, _MIN_PART_TOKENS + newline), left)
        text = parts[name].fit(grant - newline, count)
        if text:
            shown[name] = text
            left -= count(text) + newline
    return "\n".join(shown[name] for name in _READING_ORDER if name in shown) or "…"


def _parts(result: ResultLike, budget: int, count: Count) -> _Parts:
    def passage(span: _Span, head_share: float, detail: str = "") -> _Passage:
        ends = excerpt(FoldingReader(*span, budget), budget, count)
        return _Passage(ends, head_share, detail, _exact(span, ends, budget, count))

    def data(span: _Span, head_share: float, detail: str) -> _Passage:
        """For what the code printed or returned."""
        whole = passage(span, head_share, detail)
        if whole.ends.fits_whole(budget):
            return whole
        error_lines = cache(partial(errors.error_lines, *span))
        outlined = _outlined(span, budget, error_lines)
        if outlined is not None:
            pointer = f"\n[The whole is in {result.output_path}]" if see else ""
            return passage(_Span.of(outlined.rstrip("\n") + pointer), head_share, detail)
        table = shapes.table_shape(*span, whole.ends.head, whole.ends.tail or whole.ends.head)
        return replace(whole, detail=table + detail, error_lines=error_lines)

    see = _pointer(result.output_path)
    dropped = f", and {result.dropped_bytes:,} bytes dropped" if result.dropped_bytes else ""
    frames, exception = _frames_and_exception(result)
    frames = _without_libraries(frames, exception)
    output = data(_output(result), 1 / 3, dropped + see)
    value = data(_Span.of(result.value or ""), 2 / 3, see)
    silent = not (output or value or result.displays or result.files)
    return {
        "output": output,
        "value": value,
        "frames": passage(frames, 1 / 4, see),
        "exception": passage(exception, 2 / 3, see if exception.start else ""),
        "status": _Notice(notices.status(result, silent=silent)),
        "state": _Notice(notices.state(result)),
        "notes": passage(_Span.of(notices.notes(result)), 3 / 4),
        "hint": _Notice(notices.hint(result, output.ends.tail or output.ends.head)),
        "displays": _Notice(notices.displays(result)),
        "files": _Notice(notices.files(result)),
    }


def _outlined(span: _Span, budget: int, error_lines: Callable[[], list[errors.Line]]) -> str | None:
    """None where a cut shows more: much of a shorter text, or the lines that report errors."""
    if span.stop - span.start <= budget * _MAX_CHARS_PER_TOKEN:
        return None
    outlined = shapes.with_json_outlined(*span)
    if outlined is None:
        return None
    is_one_line = span.text.find("\n", (span.start + span.stop) // 2, span.stop - 1) < 0
    if is_one_line or not any(line.rank == errors.Rank.CAUSE for line in error_lines()):
        return outlined
    return None


def _exact(span: _Span, ends: Excerpt, budget: int, count: Count) -> Excerpt | None:
    if ends.unread or span.stop - span.start > budget * _MAX_CHARS_PER_TOKEN:
        return None
    lines = span.text[span.start : span.stop].split("\n")
    text = "\n".join(map(clean_line, lines)).rstrip("\n")
    tokens = ends.tokens if text == ends.head else count(text)
    return Excerpt(text, "", 0, tokens) if tokens <= budget else None


def _without_libraries(frames: _Span, exception: _Span) -> _Span:
    if not 0 < frames.stop - frames.start <= _MAX_FOLDED_FRAMES_CHARS:
        return frames
    last_line = exception.text[exception.start : exception.start + _WINDOW_CHARS]
    return _Span.of(folded(frames.text[frames.start : frames.stop], last_line))


def _pointer(path: str | None) -> str:
    """Tell the model where the full output is, unless the path would be altered in display."""
    return f"; grep or read {path}" if path and label(path, _MAX_PATH_CHARS) == path else ""


def _output(result: ResultLike) -> _Span:
    """Return the result's `text` without the traceback or value at its end."""
    if not result.text:
        return _Span.of(result.stdout + result.stderr)
    text = result.text
    traceback = result.error.traceback if result.error else ""
    suffix = traceback or result.value or ""
    start = len(text) - len(suffix)
    # The suffix may be megabytes long, and comparing its two ends is enough.
    has_suffix = (
        start >= 0
        and text.startswith(suffix[:_WINDOW_CHARS], start)
        and text.endswith(suffix[-_WINDOW_CHARS:])
    )
    return _Span(text, 0, start if has_suffix else len(text))


def _frames_and_exception(result: ResultLike) -> tuple[_Span, _Span]:
    """Split a traceback before the exception's line, so a long message cannot hide its name."""
    error = result.error
    if error is None:
        return _Span.of(""), _Span.of("")
    trace = error.traceback
    name = label(error.name, 200)
    message = error.message
    expected = max(len(trace) - len(message), 0)
    low = max(expected - _WINDOW_CHARS, 0)
    high = expected + _WINDOW_CHARS
    at = trace.rfind(f"{name}: {message[:80]}", low, high) if message else -1
    if at < 0 and result.status == "error":
        # A SyntaxError's line differs from its message, and some exceptions have no message.
        newline = trace.rfind(f"\n{name}", max(len(trace) - _WINDOW_CHARS, 0))
        if newline >= 0:
            at = newline + 1
    if at < 0 and result.status == "denied" and message.startswith(name):
        return _Span.of(trace), _Span.of(message)
    if at < 0:
        return _Span.of(trace), _Span.of(f"{name}: {message}" if message else name or "Error")
    at = (
        trace.rfind("\n", max(at - _WINDOW_CHARS, 0), at) + 1
    )  # A module's name may precede the name.
    return _Span(trace, 0, at), _Span(trace, at, len(trace))
