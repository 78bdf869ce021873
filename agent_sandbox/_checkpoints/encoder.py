"""Splits files into pages, and writes a pack of the pages that an index does not have yet.

This runs as a program of its own, with a job as JSON on its standard input. Hashing each page takes
and releases Python's global lock, so in a thread it would slow the application, and be starved by
it. The index is on disk, so memory does not grow with the guest's.

A pack is its blocks, each of up to 16 pages and compressed by zstd; then a table of each block's
size and SHA-256; then each page's hash.
"""

import errno
import hashlib
import json
import os
import sqlite3
import struct
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from typing import IO, TypedDict

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

PAGE = 4096
BLOCK_PAGES = 16
HASH_BYTES = 20
TABLE_ROW = struct.Struct("<I32s")
EXTENT = struct.Struct("<III")
"""A source's number, its first page, and a count of pages."""
ZEROS = 0
"""The number of the source whose pages are all empty."""

_CHUNK_PAGES = 256
_EMPTY_PAGE = bytes(PAGE)
_EMPTY_CHUNK = bytes(PAGE * _CHUNK_PAGES)

Place = tuple[int, int]
"""A source's number, and a page in it."""


class Job(TypedDict):
    """Without a `pack`, nothing is written: each file is indexed as a source of its own."""

    index: str
    forget: list[int]
    learn: list[tuple[int, str]]
    """For each source to add to the index, a file of its pages' hashes."""
    files: list[str]
    ranges: dict[str, list[tuple[int, int]]]
    """For a file of which only parts are wanted: each one's first page, and its count of pages."""
    number: int
    """That of the new pack, or of the first file."""
    pack: str | None
    extents: str


class Report(TypedDict, total=False):
    digest: str
    pages: int
    table_start: int
    table_hash: str
    hashes_hash: str
    errno: int
    problem: str


class _Index:
    def __init__(self, path: str) -> None:
        self._db = sqlite3.connect(path)
        # A job that fails takes its index with it, so that needs no journal.
        self._db.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
            "CREATE TABLE IF NOT EXISTS pages (hash BLOB PRIMARY KEY, source, page) WITHOUT ROWID"
        )

    def forget(self, sources: list[int]) -> None:
        if sources:
            self._db.execute(f"DELETE FROM pages WHERE source IN ({_marks(sources)})", sources)

    def learn(self, source: int, path: str) -> None:
        with open(path, "rb") as file:
            hashes = iter(lambda: file.read(HASH_BYTES), b"")
            self.add((each, source, page) for page, each in enumerate(hashes))

    def add(self, rows: Iterator[tuple[bytes, int, int]]) -> None:
        self._db.executemany("INSERT OR IGNORE INTO pages VALUES (?, ?, ?)", rows)

    def find(self, hashes: list[bytes]) -> dict[bytes, Place]:
        rows = self._db.execute(f"SELECT * FROM pages WHERE hash IN ({_marks(hashes)})", hashes)
        return {each: (source, page) for each, source, page in rows}

    def close(self) -> None:
        self._db.commit()
        self._db.close()


class _Pack:
    def __init__(self, file: IO[bytes], table: IO[bytes], hashes: IO[bytes]) -> None:
        self.pages = 0
        self._file = file
        self._table = table
        self._hashes = hashes
        self._block: list[bytes] = []
        self._compressor = zstd.ZstdCompressor(level=1)

    def add(self, page: bytes, page_hash: bytes) -> int:
        self._block.append(page)
        self._hashes.write(page_hash)
        if len(self._block) == BLOCK_PAGES:
            self._end_block()
        self.pages += 1
        return self.pages - 1

    def finish(self) -> Report:
        self._end_block()
        return Report(
            pages=self.pages,
            table_start=self._file.tell(),
            table_hash=self._append(self._table),
            hashes_hash=self._append(self._hashes),
        )

    def _end_block(self) -> None:
        if self._block:
            data = self._compressor.compress(b"".join(self._block), zstd.ZstdCompressor.FLUSH_FRAME)
            self._file.write(data)
            self._table.write(TABLE_ROW.pack(len(data), hashlib.sha256(data).digest()))
            self._block = []

    def _append(self, part: IO[bytes]) -> str:
        part.seek(0)
        digest = hashlib.sha256()
        while data := part.read(len(_EMPTY_CHUNK)):
            self._file.write(data)
            digest.update(data)
        return digest.hexdigest()


class _Extents:
    """Joins pages that follow each other in their source."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._source = ZEROS
        self._first = 0
        self._count = 0

    def add(self, source: int, page: int, count: int = 1) -> None:
        if source != self._source or (source != ZEROS and page != self._first + self._count):
            self.flush()
            self._source = source
            self._first = page
        self._count += count

    def flush(self) -> None:
        if self._count:
            self._file.write(EXTENT.pack(self._source, self._first, self._count))
        self._source = ZEROS
        self._first = 0
        self._count = 0


def run(job: Job) -> Report:
    digest = hashlib.sha256()
    with ExitStack() as stack:
        index = _Index(job["index"])
        stack.callback(index.close)
        index.forget(job["forget"])
        for source, hashes_path in job["learn"]:
            index.learn(source, hashes_path)
        extents = _Extents(stack.enter_context(open(job["extents"], "wb")))
        pack = None
        if job["pack"] is not None:
            folder = os.path.dirname(job["pack"])
            parts = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(2)]
            pack = _Pack(stack.enter_context(open(job["pack"], "wb")), *parts)
        for offset, path in enumerate(job["files"]):
            ranges = job["ranges"].get(path)
            for first, pages in _chunks(path) if ranges is None else _chunks_within(path, ranges):
                hashes = [_hash(page) for page in pages]
                digest.update(b"|".join(hashes) + b"\n")
                if pack is None:
                    source = job["number"] + offset
                    index.add((each, source, first + at) for at, each in enumerate(hashes) if each)
                else:
                    _encode(pages, hashes, index, pack, job["number"], extents)
            extents.flush()
        report = pack.finish() if pack else Report()
    report["digest"] = digest.hexdigest()
    return report


def _encode(
    pages: list[bytes],
    hashes: list[bytes],
    index: _Index,
    pack: _Pack,
    number: int,
    extents: _Extents,
) -> None:
    if not any(hashes):
        extents.add(ZEROS, 0, len(pages))
        return
    places = index.find(hashes) | {b"": (ZEROS, 0)}
    added = []
    for page, page_hash in zip(pages, hashes, strict=True):
        if page_hash not in places:
            places[page_hash] = number, pack.add(page, page_hash)
            added.append(page_hash)
        extents.add(*places[page_hash])
    index.add((each, number, places[each][1]) for each in added)


def _chunks(path: str) -> Iterator[tuple[int, list[bytes]]]:
    """Each chunk's first page and its pages. The file's last page is filled with zeros."""
    first = 0
    with open(path, "rb") as file:
        while data := file.read(len(_EMPTY_CHUNK)):
            if data == _EMPTY_CHUNK:
                pages = [_EMPTY_PAGE] * _CHUNK_PAGES
            else:
                pages = [data[start : start + PAGE] for start in range(0, len(data), PAGE)]
                pages[-1] = pages[-1].ljust(PAGE, b"\0")
            yield first, pages
            first += len(pages)


def _chunks_within(path: str, ranges: list[tuple[int, int]]) -> Iterator[tuple[int, list[bytes]]]:
    """As if the file were those pages alone."""
    numbers = (number for start, count in ranges for number in range(start, start + count))
    first = 0
    with open(path, "rb", buffering=0) as file:
        while chunk := list(islice(numbers, _CHUNK_PAGES)):
            pages = [os.pread(file.fileno(), PAGE, number * PAGE) for number in chunk]
            yield first, [page.ljust(PAGE, b"\0") for page in pages]
            first += len(pages)


def _hash(page: bytes) -> bytes:
    """Empty for a page of zeros. The guest chooses the content, so the hash is cryptographic."""
    return b"" if page == _EMPTY_PAGE else hashlib.sha256(page).digest()[:HASH_BYTES]


def _marks(values: list[int] | list[bytes]) -> str:
    return ",".join("?" * len(values))


def _main() -> Report:
    try:
        return run(json.load(sys.stdin))
    except OSError as error:
        return Report(errno=error.errno or errno.EIO, problem=error.strerror or str(error))
    except sqlite3.Error as error:
        is_full = error.sqlite_errorcode == sqlite3.SQLITE_FULL
        return Report(errno=errno.ENOSPC if is_full else errno.EIO, problem=str(error))


if __name__ == "__main__":
    json.dump(_main(), sys.stdout)
