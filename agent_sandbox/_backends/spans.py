"""Where the pages of a file are. A list of spans is in order, and none overlaps another."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

# The encoder, which imports nothing of ours, has the same size.
PAGE = 4096

_START = attrgetter("start")


class Span(NamedTuple):
    """`pages` pages from the file's page `start` on, which `source` has from its `first` on."""

    start: int
    pages: int
    source: int
    first: int

    @property
    def end(self) -> int:
        return self.start + self.pages


def overlay(lower: Iterable[Span], upper: Iterable[Span]) -> Iterator[Span]:
    """The upper spans, and what they leave of the lower ones."""
    remaining = iter(lower)
    below = next(remaining, None)
    for span in upper:
        while below is not None and below.start < span.end:
            if below.start < span.start:
                yield _trimmed(below, 0, span.start) if below.end > span.start else below
            if below.end > span.end:
                below = _trimmed(below, span.end, below.end)
            else:
                below = next(remaining, None)
        yield span
    if below is not None:
        yield below
        yield from remaining


def within(spans: list[Span], areas: Iterable[Span]) -> list[Span]:
    """The parts of the spans that those areas cover."""
    return [part for area in areas for part in _between(spans, area.start, area.end)]


def by_source(spans: Iterable[Span]) -> dict[int, list[Span]]:
    groups = defaultdict(list)
    for span in spans:
        groups[span.source].append(span)
    return groups


def _between(spans: list[Span], start: int, end: int) -> list[Span]:
    low = bisect_right(spans, start, key=_START)
    if low and spans[low - 1].end > start:
        low -= 1
    found = spans[low : bisect_left(spans, end, key=_START)]
    if found:
        found[0] = _trimmed(found[0], start, end)
        found[-1] = _trimmed(found[-1], start, end)
    return found


def _trimmed(span: Span, start: int, end: int) -> Span:
    start = max(start, span.start)
    end = min(end, span.end)
    return Span(start, end - start, span.source, span.first + start - span.start)
