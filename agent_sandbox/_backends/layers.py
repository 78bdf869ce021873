"""A guest's memory as layers: the file that it was restored from, and the changes since.

A layer is a sparse file that is named by its number, and never changes. So a snapshot needs only
links to the layers, and takes time only for the pages that have changed. All of this blocks.
"""

import os
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from agent_sandbox._backends import sparse
from agent_sandbox._backends.spans import PAGE, Span, by_source, overlay

ORIGIN = 0
"""The number of the layer that the guest was restored from."""

_MAX_LAYERS = 16
# Below this size, copying a layer's last few pages would free too little.
_SMALL_LAYER_PAGES = 1024


@dataclass(frozen=True)
class LayeredFile:
    """One version of a file.

    Attributes:
        spans: Their sources are layers. A page that is in no span is empty.
        changed: All that may differ from `earlier_version`.
    """

    name: str
    size: int
    folder: Path
    spans: list[Span]
    changed: list[Span]
    version: object
    earlier_version: object

    @property
    def used_bytes(self) -> int:
        return sum(span.pages for span in self.spans) * PAGE

    def layer(self, number: int) -> Path:
        return self.folder / str(number)

    def moved_to(self, folder: Path) -> Self:
        self.folder.rename(folder)
        return replace(self, folder=folder)

    def write_into(self, folder: Path) -> None:
        """Make the file itself there. It is whole or absent."""
        unfinished = self.folder / self.name
        _join(self.folder, self.spans, unfinished, self.size)
        unfinished.rename(folder / self.name)


class Layers:
    """Those of one running guest, in a folder that its VMM cannot reach."""

    def __init__(self, folder: Path, size: int, origin: Path | None) -> None:
        folder.mkdir()
        if origin is not None:
            os.link(origin, folder / str(ORIGIN))
        self._folder = folder
        self._size = size
        self._has_unread_origin = origin is not None
        self._spans: list[Span] = []
        self._changed: list[Span] = []
        self._written: dict[int, int] = {}
        """How many pages each layer above the origin holds, in use or not."""
        self._last_number = ORIGIN
        self._versions = (object(), object())

    def add(self, changes: Path) -> None:
        """Take over a file of the pages that have changed, with holes for the others."""
        self._add(changes, self._written_spans(changes))

    def add_whole(self, file: Path) -> None:
        self._add(file, [Span(0, self._size // PAGE, ORIGIN, 0)])

    def link_into(self, folder: Path, name: str) -> LayeredFile:
        """The latest version, which lasts as long as that new folder."""
        folder.mkdir()
        for number in {span.source for span in self._spans}:
            os.link(self._folder / str(number), folder / str(number))
        return LayeredFile(name, self._size, folder, self._spans, self._changed, *self._versions)

    def _add(self, file: Path, changed: list[Span]) -> None:
        if self._has_unread_origin:
            self._spans = self._written_spans(self._folder / str(ORIGIN))
            self._has_unread_origin = False
        self._changed = self._put_on_top(file, changed)
        self._versions = (object(), self._versions[0])
        self._compact()

    def _put_on_top(self, file: Path, areas: list[Span]) -> list[Span]:
        """Make the file the newest layer. Returns those areas, with it as their source."""
        number = self._last_number + 1
        file.rename(self._folder / str(number))
        self._last_number = number
        spans = [area._replace(source=number) for area in areas]
        self._written[number] = sum(span.pages for span in spans)
        self._spans = list(overlay(self._spans, spans))
        return spans

    def _compact(self) -> None:
        """Keep the layers few, and within about twice the size of the pages in use."""
        in_use = Counter(dict.fromkeys(self._written, 0))
        for span in self._spans:
            if span.source != ORIGIN:
                in_use[span.source] += span.pages
        spent = {
            number
            for number, written in self._written.items()
            if not in_use[number] or written > max(2 * in_use[number], _SMALL_LAYER_PAGES)
        }
        if len(self._written) >= _MAX_LAYERS:
            spent.update(number for number, _ in in_use.most_common()[_MAX_LAYERS // 2 :])
        if moved := [span for span in self._spans if span.source in spent]:
            merged = self._folder / "merged"
            _join(self._folder, moved, merged, self._size)
            self._put_on_top(merged, moved)
        for number in spent:
            del self._written[number]
            (self._folder / str(number)).unlink()

    def _written_spans(self, file: Path) -> list[Span]:
        """Their source is `ORIGIN`, until `_put_on_top` numbers them."""
        with file.open("rb") as opened:
            parts = list(sparse.written_parts(opened.fileno(), self._size))
        spans: list[Span] = []
        for start, size in parts:
            # A file system's blocks may be smaller than a page.
            first = max(start // PAGE, spans[-1].end if spans else 0)
            end = -(-(start + size) // PAGE)
            if first < end:
                spans.append(Span(first, end - first, ORIGIN, first))
        return spans


def _join(folder: Path, spans: list[Span], target: Path, size: int) -> None:
    try:
        with target.open("xb") as joined:
            joined.truncate(size)
            for number, parts in by_source(spans).items():
                with (folder / str(number)).open("rb") as layer:
                    for part in parts:
                        start = part.start * PAGE
                        sparse.copy(
                            layer.fileno(), start, joined.fileno(), start, part.pages * PAGE
                        )
        target.chmod(0o444)
    except BaseException:
        target.unlink(missing_ok=True)
        raise
