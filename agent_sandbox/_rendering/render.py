"""Splits a result into parts, and shares the budget among them by what a model needs next."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from agent_sandbox._rendering import remarks
from agent_sandbox._rendering.cleaning import label
from agent_sandbox._rendering.counting import Count, Model, check_budget, counter
from agent_sandbox._rendering.cutting import cut, within
from agent_sandbox._rendering.excerpts import Excerpt, excerpt
from agent_sandbox._rendering.folding import FoldingReader

if TYPE_CHECKING:
    from agent_sandbox._result import Result

# In order of priority: the most that a part takes of what is left, when later parts want it too.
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
    *("output", "value", "frames", "exception"),
    *("status", "state", "notes", "hint", "displays", "files"),
)
_USEFUL = 16  # tokens; a part may take this many whatever its share
_NEARBY = 4096  # characters
_MAX_PATH = 200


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
    """Text that shrinks by losing its middle."""

    ends: Excerpt
    head_share: float
    detail: str

    def __bool__(self) -> bool:
        return bool(self.ends.unread or self.ends.head.strip())

    def need(self, count: Count) -> int:
        marker = count(self.detail) + 2 * _USEFUL if self.ends.unread else 0
        return self.ends.tokens + marker

    def fit(self, budget: int, count: Count) -> str:
        return cut(self.ends, budget, count, head_share=self.head_share, detail=self.detail)


@dataclass(frozen=True)
class _Remark:
    """A sentence that shrinks by taking a shorter wording."""

    wordings: list[str]

    def __bool__(self) -> bool:
        return bool(self.wordings)

    def need(self, count: Count) -> int:
        return count(self.wordings[0])

    def fit(self, budget: int, count: Count) -> str:
        return next((wording for wording in self.wordings if count(wording) <= budget), "")


_Parts = dict[str, _Passage | _Remark]


def render(result: "Result", max_tokens: int, *, model: Model) -> str:
    check_budget(max_tokens)
    count = counter(model)
    parts = {name: part for name, part in _parts(result, max_tokens, count).items() if part}
    return within(max_tokens, partial(_assemble, parts, count), count)


def _assemble(parts: _Parts, count: Count, budget: int) -> str:
    newline = count("\n")
    needs = {name: parts[name].need(count) + newline for name in _SHARES if name in parts}
    left, wanted = budget + newline, sum(needs.values())  # the last part has no newline
    shown = {}
    for name, need in needs.items():
        wanted -= need
        grant = min(max(int(left * _SHARES[name]), left - wanted, _USEFUL + newline), left)
        if text := parts[name].fit(grant - newline, count):
            shown[name] = text
            left -= count(text) + newline
    return "\n".join(shown[name] for name in _READING_ORDER if name in shown) or "…"


def _parts(result: "Result", budget: int, count: Count) -> _Parts:
    def passage(span: _Span, head_share: float, detail: str = "") -> _Passage:
        return _Passage(excerpt(FoldingReader(*span, budget), budget, count), head_share, detail)

    see = _pointer(result.output_path)
    dropped = f", and {result.dropped_bytes:,} bytes dropped" if result.dropped_bytes else ""
    frames, exception = _frames_and_exception(result)
    output = passage(_output(result), 1 / 3, dropped + see)
    value = passage(_Span.of(result.value or ""), 2 / 3, see)
    silent = not (output or value or result.displays or result.files)
    return {
        "output": output,
        "value": value,
        "frames": passage(frames, 1 / 4, see),
        "exception": passage(exception, 2 / 3, see if exception.start else ""),
        "status": _Remark(remarks.status(result, silent=silent)),
        "state": _Remark(remarks.state(result)),
        "notes": passage(_Span.of(remarks.notes(result)), 3 / 4),
        "hint": _Remark(remarks.hint(result, output.ends.tail or output.ends.head)),
        "displays": _Remark(remarks.displays(result)),
        "files": _Remark(remarks.files(result)),
    }


def _pointer(path: str | None) -> str:
    """A path that had to be shortened or cleaned would lead nowhere."""
    return f"; grep or read {path}" if path and label(path, _MAX_PATH) == path else ""


def _output(result: "Result") -> _Span:
    """`text` without the traceback or value that ends it."""
    text = result.text or result.stdout + result.stderr
    ending = (result.error and result.error.traceback) or result.value or ""
    at = len(text) - len(ending)
    # Comparing the two edges is enough, and the ending may be megabytes long.
    ends_so = at >= 0 and text.startswith(ending[:_NEARBY], at) and text.endswith(ending[-_NEARBY:])
    return _Span(text, 0, at if result.text and ends_so else len(text))


def _frames_and_exception(result: "Result") -> tuple[_Span, _Span]:
    """Splits before the exception's own line, so that a long message cannot push out its name."""
    if (error := result.error) is None:
        return _Span.of(""), _Span.of("")
    trace, name, message = error.traceback, label(error.name, 200), error.message
    expected = max(len(trace) - len(message), 0)
    low, high = max(expected - _NEARBY, 0), expected + _NEARBY
    at = trace.rfind(f"{name}: {message[:80]}", low, high) if message else -1
    if at < 0 and result.status == "error":
        # A SyntaxError's line differs from its message, and some exceptions have no message.
        at = trace.rfind(f"\n{name}", max(len(trace) - _NEARBY, 0)) + 1 or -1
    if at < 0 and result.status == "denied" and message.startswith(name):
        return _Span.of(trace), _Span.of(message)
    if at < 0:
        return _Span.of(trace), _Span.of(f"{name}: {message}" if message else name or "Error")
    at = trace.rfind("\n", max(at - _NEARBY, 0), at) + 1  # the name may have a module before it
    return _Span(trace, 0, at), _Span(trace, at, len(trace))
