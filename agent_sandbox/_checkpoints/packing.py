"""Stores trees of files, each with only the pages that earlier ones lack. All of this blocks."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from agent_sandbox._checkpoints import encoder
from agent_sandbox._checkpoints.encoder import EXTENT, ZEROS, Job, Report, zstd
from agent_sandbox._checkpoints.layered import Layered, Plan, Stored
from agent_sandbox._checkpoints.page_trees import (
    Damaged,
    Entry,
    Pack,
    Source,
    Tree,
    pack_name,
    verified,
)
from agent_sandbox._store.objects import Objects
from agent_sandbox._supervisor.client import DETACHED

# Packs that are this many pages apart in size, as a power of two, are in different classes.
_BITS_PER_CLASS = 2
_MAX_PACKS_PER_CLASS = 3
# Reading a pack with this many useful pages costs far more than opening it.
_NEVER_MERGED_PAGES = 4096


class Packer:
    """Writes to one folder of a store. It needs a private scratch folder for its index."""

    def __init__(self, objects: Objects, folder: str, scratch: Path) -> None:
        self._objects = objects
        self._folder = folder
        self._scratch = scratch
        self._index = scratch / "index"
        self._base: Path | None = None
        self._sources: dict[int, Source] | None = None
        """What the index holds. None if it must be made again."""
        self._next_number = 1
        self._stored: Stored | None = None

    def pack(
        self,
        files: Mapping[Entry, Path],
        earlier: Iterable[Pack] = (),
        base: Path | None = None,
        layered: Layered | None = None,
    ) -> Tree:
        """The tree may use pages of the `earlier` packs, and of the snapshot indexed in `base`."""
        sources = self._sources if base == self._base else None
        self._sources = None
        if sources is None:
            sources = self._start_index(base)
        job = self._job(files, sources, set(earlier))
        entries = list(files)
        plan = None
        if layered is not None:
            plan = Plan(layered, self._stored, sources)
            entries.insert(0, layered.entry)
            job["ranges"] = plan.ranges
            job["files"] = [*job["ranges"], *job["files"]]
        try:
            report = run_encoder(job)
            if report["pages"]:
                pack = Pack.model_validate(report)
                self._objects.write(pack_name(self._folder, pack), self._scratch / "pack")
                sources[job["number"]] = pack
            extents = Path(job["extents"]).read_bytes()
        finally:
            for path in self._scratch.iterdir():
                if path != self._index:
                    path.unlink()
        if plan is not None:
            self._stored, extents = plan.finish(extents)
        self._sources = sources
        used = {number for number, _, _ in EXTENT.iter_unpack(extents)} - {ZEROS}
        return Tree(entries, {number: sources[number] for number in sorted(used)}, extents)

    def _start_index(self, base: Path | None) -> dict[int, Source]:
        self._base = base
        self._stored = None
        self._index.unlink(missing_ok=True)
        names = []
        if base is not None:
            shutil.copyfile(base / "index", self._index)
            names = json.loads((base / "files").read_text())
        self._next_number = len(names) + 1
        return dict(enumerate(names, 1))

    def _job(self, files: Mapping[Entry, Path], sources: dict[int, Source], keep: set[Pack]) -> Job:
        """Also brings `sources` in step with what the index will hold."""
        packs = {number: each for number, each in sources.items() if isinstance(each, Pack)}
        forget = [number for number, pack in packs.items() if pack not in keep]
        for number in forget:
            del sources[number]
        learn = []
        for pack in keep.difference(packs.values()):
            number = self._take_number()
            path = self._scratch / f"hashes-{number}"
            try:
                path.write_bytes(self._page_hashes(pack))
            except Damaged:
                # Its pages are then stored again.
                continue
            sources[number] = pack
            learn.append((number, str(path)))
        return Job(
            index=str(self._index),
            forget=forget,
            learn=learn,
            files=[str(path) for entry, path in files.items() if entry.kind == "file"],
            ranges={},
            number=self._take_number(),
            pack=str(self._scratch / "pack"),
            extents=str(self._scratch / "extents"),
        )

    def _page_hashes(self, pack: Pack) -> bytes:
        pieces = self._objects.read_ranges(pack_name(self._folder, pack), [pack.hashes_range])
        return verified(pieces[0] if pieces else None, pack.hashes_hash)

    def _take_number(self) -> int:
        self._next_number += 1
        return self._next_number - 1


def packs_worth_keeping(pages: Counter[Pack]) -> set[Pack]:
    """Leave out small packs once there are several of about one size.

    Their pages then go into the next pack. So a tree needs some twenty small packs at most, however
    long its chain, and a page is copied only a few times.
    """
    classes = defaultdict(set)
    for pack, count in pages.items():
        if count < _NEVER_MERGED_PAGES:
            classes[count.bit_length() // _BITS_PER_CLASS].add(pack)
    crowded = [packs for packs in classes.values() if len(packs) > _MAX_PACKS_PER_CLASS]
    return set(pages).difference(*crowded)


def run_encoder(job: Job) -> Report:
    """Raises OSError for a fault."""
    # Without `site` it starts sooner, and is told where the one package that it needs is.
    libraries = Path(zstd.__file__).parents[2]
    with _deaf_to_shutdown():
        process = subprocess.Popen(
            [sys.executable, "-S", "-P", encoder.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": str(libraries)},
            **DETACHED,
        )
    output, errors = process.communicate(json.dumps(job).encode())
    if process.returncode:
        problem = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError(errno.EIO, f"its encoder failed ({problem or process.returncode})")
    report: Report = json.loads(output)
    if "errno" in report:
        raise OSError(report["errno"], report["problem"])
    return report


@contextmanager
def _deaf_to_shutdown() -> Iterator[None]:
    """A child that starts in this block never gets the signals that ask a service to stop.

    Leaving the process group is not enough, since a signal can arrive just before it has left.
    """
    if sys.platform == "win32":
        yield
        return
    signals = {signal.SIGINT, signal.SIGTERM}
    blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals - set(blocked_before))
