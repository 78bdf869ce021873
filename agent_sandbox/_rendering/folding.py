"""Reads output inwards from both ends, cleaning lines and folding repeats on the way.

Cleaning is slow, so the amount cleaned at each end is limited in proportion to the budget. Repeats
and redraws are skipped by string comparison, up to a fixed distance from each end.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from agent_sandbox._rendering.cleaning import clean_line

# Repeats are followed this far from each end, or further if the budget could show more.
_SCAN_CHARS = 1 << 21
# Each end may clean this many characters for each token of the budget.
_CLEANED_CHARS_PER_TOKEN = 100
_MIN_CLEANED_CHARS = 1 << 16
# Each step is charged this much on top of what it cleans, which bounds the number of steps.
_STEP_COST_CHARS = 16
# A longer line is read in pieces of this size.
_PIECE_CHARS = 1 << 12
_MAX_ESCAPE_CHARS = 256
# A Python warning takes two lines, and a cycle in a recursive traceback takes several.
_MAX_BLOCK_LINES = 8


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
    """A Reader that cleans and folds `text[start:stop]`, without copying all of it."""

    def __init__(self, text: str, start: int, stop: int, budget: int) -> None:
        allowance = max(_MIN_CLEANED_CHARS, budget * _CLEANED_CHARS_PER_TOKEN)
        scan_chars = max(_SCAN_CHARS, allowance)
        self._text = text
        self._text_end = stop
        # The unread part is text[_start:_stop], which shrinks from both sides.
        self._start = start
        self._stop = stop
        self._head_limit = start + scan_chars
        self._tail_limit = stop - scan_chars
        self._head = _End(allowance)
        self._tail = _End(allowance)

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
        while more > 0 and self.unread and end.allowance > 0:
            run = take()
            if run is None:
                break
            end.runs.append(run)
            end.allowance -= run.cleaned + _STEP_COST_CHARS
            more -= len(run.text)

    def _take_first(self) -> _Run | None:
        text = self._text
        start = self._start
        limit = min(self._stop, self._head_limit)
        if start >= limit:
            return None
        stop = self._line_end(min(start + _PIECE_CHARS, self._stop))
        if stop is None:
            return self._take_first_of_long_line(limit)

        # If this line occurs again soon, the lines up to there may be a block that repeats.
        newline = text.find("\n" + text[start:stop], stop - 1, min(stop + _PIECE_CHARS, limit))
        if newline >= 0:
            block_end = newline + 1
            block = text[start:block_end]
            times = self._copies_ahead(block, limit)
            if _worth_folding(block, times):
                self._start += len(block) * times
                return self._run(start, block_end, times)
        self._start = stop
        return self._run(start, stop)

    def _take_first_of_long_line(self, limit: int) -> _Run | None:
        text = self._text
        start = self._start
        filler = _filler(text[start : start + _PIECE_CHARS])
        if filler:
            times = self._copies_ahead(filler, limit)
            self._start += times
            return _Run(clean_line(filler), times)

        stop = self._outside_escape(start + _PIECE_CHARS)
        if "\r" in text[start:stop].rstrip("\r"):
            line_end = self._line_end(limit)
            if line_end is None:  # The line's final state is too far away to read.
                self._head_limit = start
                return None
            stop = line_end
            # The last few redraws are kept, because a progress bar often ends by erasing itself.
            redraw = text.rfind("\r", start, stop - _PIECE_CHARS // 2)
            if redraw >= 0:
                self._start = redraw + 1
                return _Run("")
        self._start = stop
        return self._run(start, stop)

    def _take_last(self) -> _Run | None:
        text = self._text
        stop = self._stop
        limit = max(self._start, self._tail_limit)
        if stop <= limit:
            return None
        start = self._line_start(max(stop - _PIECE_CHARS, self._start))
        if start is None:
            return self._take_last_of_long_line(limit)

        line = text[start:stop]
        before = text.rfind("\n" + line, max(start - _PIECE_CHARS, limit), start)
        if before >= 0 and line.endswith("\n"):
            first = before + 1 + len(line)
            block = text[first:stop]
            times = self._copies_behind(block, limit)
            earliest = stop - len(block) * times
            if earliest > self._start and text[earliest - 1] != "\n":
                times -= 1  # The earliest copy is only the end of a longer line.
            if _worth_folding(block, times):
                self._stop -= len(block) * times
                return self._run(first, stop, times)
        self._stop = start
        return self._run(start, stop)

    def _take_last_of_long_line(self, limit: int) -> _Run:
        stop = self._stop
        filler = _filler(self._text[stop - _PIECE_CHARS : stop])
        if filler:
            times = self._copies_behind(filler, limit)
            self._stop -= times
            return _Run(clean_line(filler), times)

        start = self._outside_escape(stop - _PIECE_CHARS)
        redrawn = self._text[start:stop].partition("\r")[2]
        if clean_line(redrawn).strip():  # This overwrites the earlier part of the line.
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
        newline = self._text.find("\n", self._start, limit)
        if newline >= 0:
            return newline + 1
        return limit if limit == self._stop else None

    def _line_start(self, limit: int) -> int | None:
        newline = self._text.rfind("\n", limit, self._stop - 1)
        if newline >= 0:
            return newline + 1
        return limit if limit == self._start else None

    def _outside_escape(self, at: int) -> int:
        """Move the boundary between two pieces back if it might split an escape sequence."""
        escape = self._text.rfind("\x1b", max(at - _MAX_ESCAPE_CHARS, self._start), at)
        return at if escape < 0 else escape

    def _run(self, start: int, stop: int, times: int = 1) -> _Run:
        lines = self._text[start:stop]
        if stop == self._text_end and not lines.endswith("\n"):
            lines += "\n"  # This lets an unterminated last line fold with the lines before it.
        return _Run("\n".join(map(clean_line, lines.split("\n"))), times, len(lines))


def _copies(block: str, occurs: Callable[[str, int], bool]) -> int:
    """Count consecutive copies of `block`. `occurs(s, n)` tells whether `s` is at offset `n`."""
    times = 1
    stride = 1
    many = block
    while occurs(many, times * len(block)):
        times += stride
        if len(many) < 1 << 14:  # Beyond this size, copying costs more than the steps it saves.
            stride *= 2
            many *= 2
    while stride > 1:
        stride //= 2
        if occurs(block * stride, times * len(block)):
            times += stride
    return times


def _filler(piece: str) -> str | None:
    """Return the space or symbol that fills `piece`, if any. Such runs tokenize most slowly."""
    first = piece[0]
    return first if first.isascii() and not first.isalnum() and not piece.strip(first) else None


def _worth_folding(block: str, times: int) -> bool:
    """Leave a few short repeats alone, such as zeros in a column: they are data, and cheap."""
    return times >= 3 and len(block) * (times - 1) >= 80 and block.count("\n") <= _MAX_BLOCK_LINES


def _write(runs: Iterable[_Run]) -> str:
    written: list[str] = []
    for text, same in groupby((run for run in runs if run.text), attrgetter("text")):
        times = sum(run.times for run in same)
        if times >= _PIECE_CHARS and not text.endswith("\n"):
            written.append(f"[{text!r} repeated {times:,} times]")
            continue
        if written and not written[-1].endswith("\n"):  # The first copy ends a longer line.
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
