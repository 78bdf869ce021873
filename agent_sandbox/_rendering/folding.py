"""Reads output inwards from both ends, cleaning lines and folding repeats on the way.

Cleaning is slow, so each end has an allowance for it that follows the budget. Repeats and redraws
are passed over by string comparison, up to a fixed distance from each end.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from agent_sandbox._rendering.cleaning import clean_line

_REACH = 1 << 21  # characters from each end; more for a budget that could show more
_CLEANED_PER_TOKEN = 100  # characters at each end, for each token of the budget
_MIN_CLEANED = 1 << 16
_STEP = 16  # what a step costs however little it cleans, in characters
_PIECE = 1 << 12  # a longer line is read in pieces
_LONGEST_ESCAPE = 256
_MAX_BLOCK_LINES = 8  # a Python warning is two lines, a cycle of recursion several


class _Run(NamedTuple):
    """Clean lines that occur `times` in a row, or a piece of a line, which has no newline."""

    text: str
    times: int = 1
    cleaned: int = 0


@dataclass
class _End:
    allowance: int
    runs: list[_Run] = field(default_factory=list)


class FoldingReader:
    """Reads `text[start:stop]` without copying it."""

    def __init__(self, text: str, start: int, stop: int, budget: int) -> None:
        allowance = max(_MIN_CLEANED, budget * _CLEANED_PER_TOKEN)
        reach = max(_REACH, allowance)
        self._text, self._start, self._stop, self._end = text, start, stop, stop
        self._head_limit, self._tail_limit = start + reach, stop - reach
        self._head, self._tail = _End(allowance), _End(allowance)

    @property
    def unread(self) -> int:
        return self._stop - self._start

    def head(self, more: int) -> str:
        self._read(self._head, self._take_first, more)
        return _write(self._head.runs)

    def tail(self, more: int) -> str:
        self._read(self._tail, self._take_last, more)
        return _write(reversed(self._tail.runs)).rstrip("\n")

    def whole(self) -> str:
        return _write([*self._head.runs, *reversed(self._tail.runs)]).rstrip("\n")

    def _read(self, end: _End, take: Callable[[], _Run | None], more: int) -> None:
        while more > 0 and self.unread and end.allowance > 0 and (run := take()):
            end.runs.append(run)
            end.allowance -= run.cleaned + _STEP
            more -= len(run.text)

    def _take_first(self) -> _Run | None:
        text, start, limit = self._text, self._start, min(self._stop, self._head_limit)
        if start >= limit:
            return None
        stop = self._line_end(min(start + _PIECE, self._stop))
        if stop is None:
            return self._take_first_of_long_line(limit)

        again = text.find("\n" + text[start:stop], stop - 1, min(stop + _PIECE, limit)) + 1
        if again:
            block = text[start:again]
            times = self._copies_ahead(block, limit)
            if _worth_folding(block, times):
                self._start += len(block) * times
                return self._run(start, again, times)
        self._start = stop
        return self._run(start, stop)

    def _take_first_of_long_line(self, limit: int) -> _Run | None:
        text, start = self._text, self._start
        if filler := _filler(text[start : start + _PIECE]):
            times = self._copies_ahead(filler, limit)
            self._start += times
            return _Run(clean_line(filler), times)

        stop = self._outside_escape(start + _PIECE)
        if "\r" in text[start:stop].rstrip("\r"):
            if (line_end := self._line_end(limit)) is None:  # its last state is out of reach
                self._head_limit = start
                return None
            stop = line_end
            # The last few states are kept in play, because a bar often ends by erasing itself.
            if skip := text.rfind("\r", start, stop - _PIECE // 2) + 1:
                self._start = skip
                return _Run("")
        self._start = stop
        return self._run(start, stop)

    def _take_last(self) -> _Run | None:
        text, stop, limit = self._text, self._stop, max(self._start, self._tail_limit)
        if stop <= limit:
            return None
        start = self._line_start(max(stop - _PIECE, self._start))
        if start is None:
            return self._take_last_of_long_line(limit)

        line = text[start:stop]
        before = text.rfind("\n" + line, max(start - _PIECE, limit), start)
        if before >= 0 and line.endswith("\n"):
            first = before + 1 + len(line)
            block = text[first:stop]
            times = self._copies_behind(block, limit)
            earliest = stop - len(block) * times
            if earliest > self._start and text[earliest - 1] != "\n":
                times -= 1  # that copy is only the end of a longer line
            if _worth_folding(block, times):
                self._stop -= len(block) * times
                return self._run(first, stop, times)
        self._stop = start
        return self._run(start, stop)

    def _take_last_of_long_line(self, limit: int) -> _Run:
        stop = self._stop
        if filler := _filler(self._text[stop - _PIECE : stop]):
            times = self._copies_behind(filler, limit)
            self._stop -= times
            return _Run(clean_line(filler), times)

        start = self._outside_escape(stop - _PIECE)
        if clean_line(self._text[start:stop].partition("\r")[2]).strip():  # the rest is overdrawn
            line_start = self._line_start(limit)
            self._stop = limit if line_start is None else line_start
        else:
            self._stop = start
        return self._run(start, stop)

    def _copies_ahead(self, block: str, limit: int) -> int:
        return _copies(block, lambda s, done: self._text.startswith(s, self._start + done, limit))

    def _copies_behind(self, block: str, limit: int) -> int:
        return _copies(block, lambda s, done: self._text.endswith(s, limit, self._stop - done))

    def _line_end(self, limit: int) -> int | None:
        if found := self._text.find("\n", self._start, limit) + 1:
            return found
        return limit if limit == self._stop else None

    def _line_start(self, limit: int) -> int | None:
        if found := self._text.rfind("\n", limit, self._stop - 1) + 1:
            return found
        return limit if limit == self._start else None

    def _outside_escape(self, at: int) -> int:
        """Moves the edge between two pieces back, where it might halve an escape sequence."""
        escape = self._text.rfind("\x1b", max(at - _LONGEST_ESCAPE, self._start), at)
        return at if escape < 0 else escape

    def _run(self, start: int, stop: int, times: int = 1) -> _Run:
        lines = self._text[start:stop]
        if stop == self._end and not lines.endswith("\n"):
            lines += "\n"  # so that a last line without one folds with those before it
        return _Run("\n".join(map(clean_line, lines.split("\n"))), times, len(lines))


def _copies(block: str, occurs: Callable[[str, int], bool]) -> int:
    """How often `block` occurs in a row. `occurs(s, n)` says if `s` comes after n characters."""
    times = stride = 1
    many = block
    while occurs(many, times * len(block)):
        times += stride
        if len(many) < 1 << 14:  # beyond this, copying costs more than the saved steps
            stride, many = stride * 2, many * 2
    while stride := stride // 2:
        if occurs(block * stride, times * len(block)):
            times += stride
    return times


def _filler(piece: str) -> str | None:
    """The space or sign that fills all of `piece`. Such runs are the slowest text to tokenise."""
    first = piece[0]
    return first if first.isascii() and not first.isalnum() and not piece.strip(first) else None


def _worth_folding(block: str, times: int) -> bool:
    """A few short repeats, such as zeros in a column, are data, and cheaper than a count."""
    return times >= 3 and len(block) * (times - 1) >= 80 and block.count("\n") <= _MAX_BLOCK_LINES


def _write(runs: Iterable[_Run]) -> str:
    written: list[str] = []
    for text, same in groupby((run for run in runs if run.text), attrgetter("text")):
        times = sum(run.times for run in same)
        if times >= _PIECE and not text.endswith("\n"):
            written.append(f"[{text!r} repeated {times:,} times]")
            continue
        if written and not written[-1].endswith("\n"):  # the first copy ends a longer line
            written.append(text)
            times -= 1
        if text.endswith("\n") and _worth_folding(text, times):
            written.append(_with_count(text, times))
        elif times:
            written.append(text * times)
    return "".join(written)


def _with_count(block: str, times: int) -> str:
    lines = block.count("\n")
    if block.isspace():
        return f"[{lines * times:,} blank lines]\n"
    if lines == 1:
        return f"{block[:-1]} [repeated {times:,} times]\n"
    return f"{block}[the {lines} lines above, repeated {times:,} times]\n"
