"""Stores a file that is in layers, and reads only the pages whose place is not known already."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agent_sandbox._backends.layers import ORIGIN, LayeredFile
from agent_sandbox._backends.spans import Span, by_source, overlay, within
from agent_sandbox._checkpoints.encoder import EXTENT, PAGE, ZEROS
from agent_sandbox._checkpoints.page_trees import Entry, Source

_UNKNOWN = -1


class Layered(NamedTuple):
    """A member of a tree. `base` is the folder of the template's snapshot."""

    path: str
    file: LayeredFile
    base: Path | None = None

    @property
    def entry(self) -> Entry:
        return Entry(self.path, "file", self.file.size)


class Stored(NamedTuple):
    """Where one version's pages are, among the sources of a packer's index.

    Memory that repeats one page has an extent for each, so they stay packed.
    """

    version: object
    extents: bytes


class Plan:
    def __init__(
        self, layered: Layered, earlier: Stored | None, sources: Mapping[int, Source]
    ) -> None:
        self._file = layered.file
        self._earlier = earlier
        self._origin = _source_of_origin(layered, sources)
        # The pages of a pack that is no longer kept must be stored again too.
        self._usable = set(sources)
        unknown = (span for span in self._known() if span.source not in self._usable)
        self._to_read = by_source(within(self._file.spans, unknown))

    @property
    def ranges(self) -> dict[str, list[tuple[int, int]]]:
        """What the encoder is to read of each layer, before any other file."""
        return {
            str(self._file.layer(number)): [(span.start, span.pages) for span in spans]
            for number, spans in self._to_read.items()
        }

    def finish(self, encoded: bytes) -> tuple[Stored, bytes]:
        """Returns the tree's extents too: this file's in place of those of its ranges."""
        rest = memoryview(encoded)
        parts: list[Iterator[Span]] = [
            (span for span in self._known() if span.source in self._usable)
        ]
        for spans in self._to_read.values():
            size = _size_of_extents(rest, sum(span.pages for span in spans))
            parts.append(_placed(spans, rest[:size]))
            rest = rest[size:]
        extents = bytearray()
        for extent in _extents(_joined(heapq.merge(*parts)), self._file.size // PAGE):
            extents += extent
        return Stored(self._file.version, bytes(extents)), bytes(extents + rest)

    def _known(self) -> Iterator[Span]:
        """Where the pages were last stored. Those that are left out are empty."""
        file = self._file
        earlier = self._earlier
        if earlier is not None and earlier.version is file.earlier_version:
            stored = _placed([Span(0, file.size // PAGE, _UNKNOWN, 0)], earlier.extents)
            return overlay(stored, (span._replace(source=_UNKNOWN) for span in file.changed))
        return (
            span._replace(source=self._origin if span.source == ORIGIN else _UNKNOWN)
            for span in file.spans
        )


def _size_of_extents(extents: memoryview, pages: int) -> int:
    """How many of the first bytes describe that many pages."""
    size = 0
    while pages > 0:
        pages -= EXTENT.unpack_from(extents, size)[2]
        size += EXTENT.size
    return size


def _placed(areas: list[Span], extents: bytes | memoryview) -> Iterator[Span]:
    """Lay the extents over those areas in turn, and leave out the empty pages."""
    remaining = EXTENT.iter_unpack(extents)
    source = first = count = 0
    for start, pages, _, _ in areas:
        while pages:
            if not count:
                source, first, count = next(remaining)
            step = min(pages, count)
            if source != ZEROS:
                yield Span(start, step, source, first)
            start += step
            pages -= step
            first += step
            count -= step


def _source_of_origin(layered: Layered, sources: Mapping[int, Source]) -> int:
    """A guest that came straight from the template has that snapshot's own file as its origin."""
    file = layered.file
    with suppress(FileNotFoundError):
        if layered.base is not None and file.layer(ORIGIN).samefile(layered.base / file.name):
            numbers = (number for number, source in sources.items() if source == file.name)
            return next(numbers, _UNKNOWN)
    return _UNKNOWN


def _joined(spans: Iterable[Span]) -> Iterator[Span]:
    """Join the spans that follow each other in their source."""
    start = pages = source = first = 0
    for span in spans:
        if (span.source, span.start, span.first) == (source, start + pages, first + pages):
            pages += span.pages
            continue
        if pages:
            yield Span(start, pages, source, first)
        start, pages, source, first = span
    if pages:
        yield Span(start, pages, source, first)


def _extents(spans: Iterable[Span], end: int) -> Iterator[bytes]:
    position = 0
    for start, pages, source, first in spans:
        if position < start:
            yield EXTENT.pack(ZEROS, 0, start - position)
        yield EXTENT.pack(source, first, pages)
        position = start + pages
    if position < end:
        yield EXTENT.pack(ZEROS, 0, end - position)
