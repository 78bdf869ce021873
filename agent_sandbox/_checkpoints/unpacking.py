"""Makes a stored tree's files again, and checks each block that it reads. All of this blocks."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import closing
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, NamedTuple

from agent_sandbox._bridge import start_thread
from agent_sandbox._checkpoints.encoder import BLOCK_PAGES, EXTENT, PAGE, TABLE_ROW, ZEROS, zstd
from agent_sandbox._checkpoints.page_trees import Damaged, Entry, Pack, Tree, pack_name, verified
from agent_sandbox._store.objects import Objects

_BLOCK_BYTES = BLOCK_PAGES * PAGE
_BLOCKS_PER_READ = 128
_THREADS = 4


class _Piece(NamedTuple):
    """Bytes to copy from a source into a file."""

    start: int
    size: int
    file: Path
    offset: int


def unpack(
    objects: Objects,
    stored_in: str,
    tree: Tree,
    into: Path,
    base: Callable[[], Path] | None = None,
    *,
    only: Callable[[str], bool] = lambda path: True,
    links: bool = False,
    twin_of: Callable[[Entry], Path | None] = lambda entry: None,
) -> None:
    """Make the entries that `only` accepts.

    `base` gives the folder of the template's snapshot, if the tree turns out to need it. `twin_of`
    may give an equal file to link to.
    """
    entries = [entry for entry in tree.entries if only(entry.path)]
    empty = _make_entries(entries, into, links, twin_of)
    pieces = _pieces_by_source(tree, into, empty)
    if not pieces.keys() <= tree.sources.keys():
        raise Damaged
    jobs = []
    for number, wanted in sorted(pieces.items()):
        source = tree.sources[number]
        if isinstance(source, Pack):
            jobs.append(partial(_read_pack, objects, stored_in, source, wanted))
        elif base is not None and source == Path(source).name:
            jobs.append(partial(_copy, base() / source, wanted))
        else:
            raise Damaged
    _in_parallel(jobs)
    for entry in empty:
        (into / entry.path).chmod(0o755 if entry.is_executable else 0o644)
        os.utime(into / entry.path, ns=(entry.mtime_ns, entry.mtime_ns))


def _in_parallel(jobs: Sequence[Callable[[], None]]) -> None:
    """A ThreadPoolExecutor would refuse work once the program's main thread has ended."""
    pending = iter(jobs)

    def work() -> None:
        while (job := next(pending, None)) is not None:
            job()

    workers = [start_thread(work) for _ in jobs[:_THREADS]]
    wait(workers)
    for worker in workers:
        worker.result()


def _make_entries(
    entries: list[Entry], into: Path, links: bool, twin_of: Callable[[Entry], Path | None]
) -> set[Entry]:
    """Returns the files that have yet to be filled.

    Nothing is made outside `into`, or through a link, whoever wrote the tree.
    """
    empty = set()
    kinds: dict[str, str] = {"": "folder"}
    for entry in entries:
        parent, _, name = entry.path.rpartition("/")
        path = into / entry.path
        is_plain = name not in ("", ".", "..") and "\0" not in name and entry.path[0] != "/"
        if not is_plain or kinds.get(parent) != "folder" or path.parent != into / parent:
            raise Damaged
        if entry.path in kinds:
            raise Damaged
        kinds[entry.path] = entry.kind
        if entry.kind == "folder":
            path.mkdir()
            path.chmod(0o755)
        elif entry.kind == "file" and (twin := twin_of(entry)):
            os.link(twin, path)
        elif entry.kind == "file":
            with path.open("xb") as file:
                file.truncate(entry.size)
            empty.add(entry)
        elif entry.kind == "hardlink" and kinds.get(entry.target) == "file":
            os.link(into / entry.target, path)
        elif entry.kind == "symlink" and links:
            path.symlink_to(entry.target)
        else:
            raise Damaged
    return empty


def _pieces_by_source(tree: Tree, into: Path, wanted: set[Entry]) -> dict[int, list[_Piece]]:
    if len(tree.extents) % EXTENT.size:
        raise Damaged
    extents = EXTENT.iter_unpack(tree.extents)
    pieces = defaultdict(list)
    for entry in tree.entries:
        if entry.kind != "file":
            continue
        path = into / entry.path if entry in wanted else None
        offset = 0
        while offset < entry.size:
            number, first, count = next(extents, (ZEROS, 0, 0))
            if not count:
                raise Damaged
            if path is not None and number != ZEROS:
                size = min(count * PAGE, entry.size - offset)
                pieces[number].append(_Piece(first * PAGE, size, path, offset))
            offset += count * PAGE
    return pieces


def _copy(source: Path, pieces: list[_Piece]) -> None:
    """The kernel copies, and shares the blocks where the file system can."""
    # Whoever can write to a store could plant a link to a file of this host, such as the key.
    if source.is_symlink() or source.is_dir():
        raise Damaged
    with source.open("rb") as file, closing(_Targets()) as targets:
        for start, size, path, offset in pieces:
            target = targets.open(path).fileno()
            # The source's last page may be short. The rest of it is zeros, as the target is.
            while size and (done := os.copy_file_range(file.fileno(), target, size, start, offset)):
                start += done
                offset += done
                size -= done


def _read_pack(objects: Objects, stored_in: str, pack: Pack, pieces: list[_Piece]) -> None:
    by_block = defaultdict(list)
    for piece in pieces:
        for part in _split_at_blocks(piece):
            by_block[part.start // _BLOCK_BYTES].append(part)
    with closing(_Targets()) as targets:
        for block, data in _blocks(objects, pack_name(stored_in, pack), pack, sorted(by_block)):
            for start, size, path, offset in by_block[block]:
                start %= _BLOCK_BYTES
                target = targets.open(path)
                target.seek(offset)
                target.write(data[start : start + size])


def _split_at_blocks(piece: _Piece) -> Iterator[_Piece]:
    start, size, path, offset = piece
    while size:
        part = min(size, _BLOCK_BYTES - start % _BLOCK_BYTES)
        yield _Piece(start, part, path, offset)
        start += part
        offset += part
        size -= part


def _blocks(
    objects: Objects, name: str, pack: Pack, wanted: list[int]
) -> Iterator[tuple[int, memoryview]]:
    (table,) = objects.read_ranges(name, [(pack.table_start, pack.table_size)]) or [b""]
    rows = list(TABLE_ROW.iter_unpack(verified(table, pack.table_hash)))
    if wanted[-1] >= len(rows):
        raise Damaged
    starts = [0, *accumulate(size for size, _ in rows)]
    for first in range(0, len(wanted), _BLOCKS_PER_READ):
        batch = wanted[first : first + _BLOCKS_PER_READ]
        stored = objects.read_ranges(name, [(starts[block], rows[block][0]) for block in batch])
        if stored is None:
            raise Damaged
        for block, data in zip(batch, stored, strict=True):
            if hashlib.sha256(data).digest() != rows[block][1]:
                raise Damaged
            yield block, _decompressed(data)


def _decompressed(data: bytes) -> memoryview:
    try:
        return memoryview(zstd.ZstdDecompressor().decompress(data, _BLOCK_BYTES))
    except zstd.ZstdError:
        raise Damaged from None


class _Targets:
    """Keeps one file open at a time, since a tree can have thousands."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._file: BinaryIO | None = None

    def open(self, path: Path) -> BinaryIO:
        if self._file is None or path is not self._path:
            self.close()
            self._file = path.open("r+b")
            self._path = path
        return self._file

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
