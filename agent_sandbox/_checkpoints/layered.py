"""Stores a file that is in layers, and reads only the pages whose place is not known already."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agent_sandbox._backends.layers import ORIGIN, LayeredFile, by_source
from agent_sandbox._backends.spans import Span, overlay, within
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
    """Where one version's pages are, among the sources of a packer's index."""

    version: object
    spans: list[Span]


class Plan:
    def __init__(
        self, layered: Layered, earlier: Stored | None, sources: Mapping[int, Source]
    ) -> None:
        self._file = file = layered.file
        if earlier is not None and earlier.version is file.earlier_version:
            changed = (span._replace(source=_UNKNOWN) for span in file.changed)
            self._known = overlay(earlier.spans, changed)
        else:
            origin = _source_of_origin(layered, sources)
            self._known = [
                span._replace(source=origin if span.source == ORIGIN else _UNKNOWN)
                for span in file.spans
            ]
        # The pages of a pack that is no longer kept must be stored again too.
        usable = {ZEROS, *sources}
        unknown = (span for span in self._known if span.source not in usable)
        self._to_read = by_source(within(file.spans, unknown))

    @property
    def ranges(self) -> dict[str, list[tuple[int, int]]]:
        """What the encoder is to read of each layer, before any other file."""
        return {
            str(self._file.layer(number)): [(span.start, span.pages) for span in spans]
            for number, spans in self._to_read.items()
        }

    def finish(self, encoded: bytes) -> tuple[Stored, bytes]:
        """Returns the tree's extents too: this file's in place of those of its ranges."""
        placed = []
        offset = 0
        source = first = count = 0
        for spans in self._to_read.values():
            for start, pages, _, _ in spans:
                while pages:
                    if not count:
                        source, first, count = EXTENT.unpack_from(encoded, offset)
                        offset += EXTENT.size
                    step = min(pages, count)
                    placed.append(Span(start, step, source, first))
                    start += step
                    pages -= step
                    first += step
                    count -= step
        whole = list(_joined(overlay(self._known, sorted(placed))))
        extents = b"".join(_extents(whole, self._file.size // PAGE))
        return Stored(self._file.version, whole), extents + encoded[offset:]


def _source_of_origin(layered: Layered, sources: Mapping[int, Source]) -> int:
    """A guest that came straight from the template has that snapshot's own file as its origin."""
    file = layered.file
    with suppress(FileNotFoundError):
        if layered.base is not None and file.layer(ORIGIN).samefile(layered.base / file.name):
            numbers = (number for number, source in sources.items() if source == file.name)
            return next(numbers, _UNKNOWN)
    return _UNKNOWN


def _joined(spans: list[Span]) -> Iterator[Span]:
    """Leave out the empty pages, and join the spans that follow each other in their source."""
    start = pages = source = first = 0
    for span in spans:
        if span.source == ZEROS:
            continue
        if (span.source, span.start, span.first) == (source, start + pages, first + pages):
            pages += span.pages
            continue
        if pages:
            yield Span(start, pages, source, first)
        start, pages, source, first = span
    if pages:
        yield Span(start, pages, source, first)


def _extents(spans: list[Span], end: int) -> Iterator[bytes]:
    position = 0
    for start, pages, source, first in spans:
        if position < start:
            yield EXTENT.pack(ZEROS, 0, start - position)
        yield EXTENT.pack(source, first, pages)
        position = start + pages
    if position < end:
        yield EXTENT.pack(ZEROS, 0, end - position)
