"""A microVM's memory as layers, and its checkpoints, beside a plain copy of it. No guest starts."""

import os
import random
from collections import Counter
from itertools import count

import pytest

from agent_sandbox._backends import layers, sparse
from agent_sandbox._backends.base import MachineFailed
from agent_sandbox._backends.firecracker import memory
from agent_sandbox._backends.spans import PAGE
from agent_sandbox._checkpoints import packing, shared
from agent_sandbox._checkpoints.layered import Layered
from agent_sandbox._checkpoints.packing import Packer, packs_worth_keeping
from agent_sandbox._checkpoints.page_trees import scan
from agent_sandbox._checkpoints.unpacking import unpack

PAGES = 200
EMPTY = bytes(PAGE)


class Vmm:
    """Writes snapshots of some pages as Firecracker does, and forgets the changes as it does."""

    def __init__(self, folder, version="1.12.1"):
        self.rng = random.Random(0)
        self.pages = [EMPTY] * PAGES
        self.dirty = set()
        self.kinds = []
        self._folders = (folder / str(number) for number in count())
        self.base = self.new_folder()
        self.change(80)
        self._write(self.base / "memory", "Diff")
        self.folder = self.new_folder()
        self.memory = memory.Memory(self.folder, PAGES * PAGE, self.base, version)

    def new_folder(self):
        folder = next(self._folders)
        folder.mkdir()
        return folder

    def change(self, how_many):
        start = self.rng.randrange(PAGES - how_many + 1)
        in_a_row = range(start, start + how_many)
        for page in self.rng.choice([in_a_row, self.rng.sample(range(PAGES), how_many)]):
            fresh = self.rng.randbytes(PAGE)
            self.pages[page] = self.rng.choice([EMPTY, self.rng.choice(self.pages), fresh, fresh])
            self.dirty.add(page)

    def snapshot(self, *, fails=False, extra=b""):
        into = self.new_folder()
        self.kinds.append(self.memory.begin_snapshot())
        self._write(into / "memory", self.kinds[-1], extra)
        return None if fails else self.memory.end_snapshot(into / "memory", into)

    def _write(self, path, kind, extra=b""):
        with path.open("wb") as file:
            file.truncate(PAGES * PAGE)
            for page in self.dirty if kind == "Diff" else range(PAGES):
                os.pwrite(file.fileno(), self.pages[page], page * PAGE)
            os.pwrite(file.fileno(), extra, PAGES * PAGE)
        self.dirty.clear()

    def whole(self, layered):
        folder = self.new_folder()
        layered.write_into(folder)
        return (folder / "memory").read_bytes()


@pytest.fixture
def vmm(tmp_path):
    return Vmm(tmp_path)


def test_every_version_stays_whole_while_the_layers_stay_few_and_small(vmm, monkeypatch):
    monkeypatch.setattr(layers, "_SMALL_LAYER_PAGES", 4)
    versions = []
    for _ in range(150):
        vmm.change(vmm.rng.choice([0, 1, 2, 3, 3, 5, 60]))
        versions.append((vmm.snapshot(), b"".join(vmm.pages)))
        kept = list((vmm.folder / "layers").iterdir())
        assert len(kept) <= 17
        assert sum(layer.stat().st_blocks * 512 for layer in kept) <= 4 * PAGES * PAGE
    assert set(vmm.kinds) == {"Diff"}
    assert [vmm.whole(layered) == expected for layered, expected in versions] == [True] * 150


def test_no_change_is_lost_with_a_snapshot_that_failed(vmm):
    for fails in (True, False, False):
        vmm.change(9)
        layered = vmm.snapshot(fails=fails)
    assert vmm.whole(layered) == b"".join(vmm.pages)
    assert vmm.kinds == ["Diff", "Full", "Diff"]


def test_a_snapshot_that_is_larger_than_the_memory_is_refused(vmm):
    with pytest.raises(MachineFailed, match="wrong size"):
        vmm.snapshot(extra=b"x" * 9 * PAGE)


def test_a_firecracker_whose_diffs_are_faulty_writes_it_all(tmp_path):
    assert Vmm(tmp_path, "1.14.1").memory.begin_snapshot() == "Full"


@pytest.mark.parametrize("fault", ["has large blocks", "drops zeros"])
def test_so_does_one_on_a_file_system_whose_holes_mislead(vmm, monkeypatch, fault):
    def written_parts(fd, limit):
        for start, size in exactly(fd, limit):
            if fault == "has large blocks":
                yield start - start % (4 * PAGE), size + start % (4 * PAGE)
            elif any(os.pread(fd, size, start)):
                yield start, size

    exactly = sparse.written_parts
    monkeypatch.setattr(sparse, "written_parts", written_parts)
    monkeypatch.setattr(memory, "_has_exact_holes", {})
    vmm.change(30)
    layered = vmm.snapshot()
    assert vmm.kinds == ["Full"]
    assert vmm.whole(layered) == b"".join(vmm.pages)


@pytest.fixture
def checkpoint(vmm, store, monkeypatch):
    """Stores the memory and a file, checks what comes back, and returns how many pages it read."""
    store._objects.open()
    index = vmm.new_folder()
    shared._index(vmm.base, index)
    packer = Packer(store._objects, "folder", vmm.new_folder())
    beside = vmm.new_folder() / "beside"
    jobs, run_encoder = [], packing.run_encoder
    monkeypatch.setattr(packing, "run_encoder", lambda job: jobs.append(job) or run_encoder(job))
    packs = Counter()

    def take(*, keeps_packs=True):
        beside.write_bytes(vmm.pages[0] + b"!")
        earlier = packs_worth_keeping(packs) if keeps_packs else set()
        layered = Layered("memory", vmm.snapshot(), vmm.base)
        tree = packer.pack(scan({"beside": beside}), earlier, index, layered)
        packs.clear()
        packs.update(tree.pages_by_pack())
        assert len(packs.keys() - earlier) <= 1
        into = vmm.new_folder()
        unpack(store._objects, "folder", tree, into, lambda: vmm.base)
        assert (into / "memory").read_bytes() == b"".join(vmm.pages)
        assert (into / "beside").read_bytes() == beside.read_bytes()
        return sum(pages for ranges in jobs[-1]["ranges"].values() for _, pages in ranges)

    return take


def test_a_checkpoint_reads_only_the_pages_that_changed(vmm, checkpoint):
    for changes in (50, 3, 0, 7):
        vmm.change(changes)
        assert checkpoint() == changes


def test_checkpoints_are_whole_across_forks_failures_merges_and_deletions(vmm, checkpoint):
    for step in range(30):
        vmm.change(vmm.rng.choice([1, 2, 3, 40]))
        if step % 7 == 6:
            vmm.snapshot(fails=step % 2)
            vmm.change(2)
        assert checkpoint(keeps_packs=step % 11 != 10) >= 1
