"""Trees of pages, with no guest."""

import os
import random
import signal
import subprocess
from collections import Counter
from dataclasses import replace

import pytest

from agent_sandbox._checkpoints.encoder import PAGE
from agent_sandbox._checkpoints.packing import Packer, packs_worth_keeping
from agent_sandbox._checkpoints.page_trees import Damaged, Entry, Pack, Tree, contents_of, scan
from agent_sandbox._checkpoints.unpacking import unpack


@pytest.fixture
def objects(store):
    store._objects.open()
    return store._objects


@pytest.fixture
def pack(objects, tmp_path):
    for name in ("scratch", "source"):
        (tmp_path / name).mkdir()
    packer = Packer(objects, "folder", tmp_path / "scratch")
    return lambda *earlier: packer.pack(scan(contents_of(tmp_path / "source")), *earlier)


@pytest.fixture
def unpacked(objects, tmp_path):
    def make(tree, **options):
        into = tmp_path / os.urandom(4).hex()
        into.mkdir()
        name = tree.write(objects, "folder")
        unpack(objects, "folder", Tree.read(objects, "folder", name), into, **options)
        return into

    return make


def test_a_tree_comes_back_whole(pack, unpacked, tmp_path):
    source = tmp_path / "source"
    (source / "folder/empty").mkdir(parents=True)
    contents = {
        "empty": b"",
        "short": b"abc",
        "holes": b"a" + bytes(3_000_000) + b"b" + bytes(PAGE),
        "repeats": b"x" * (40 * PAGE + 1),
        "folder/caf\udce9\n": os.urandom(17 * PAGE - 1),
    }
    for name, content in contents.items():
        (source / name).write_bytes(content)
    (source / "short").chmod(0o700)
    (source / "twin").hardlink_to(source / "short")
    (source / "link").symlink_to("/nowhere")
    copy = unpacked(pack(), links=True)
    assert list(scan(contents_of(copy))) == list(scan(contents_of(source)))
    assert {name: (copy / name).read_bytes() for name in contents} == contents


def test_pages_that_move_are_not_stored_again(pack, unpacked, tmp_path):
    pages = [os.urandom(PAGE) for _ in range(300)]
    (tmp_path / "source/memory").write_bytes(b"".join(pages))
    first = pack().pages_by_pack()
    pages.append(os.urandom(PAGE))
    random.Random(0).shuffle(pages)
    (tmp_path / "source/memory").write_bytes(b"".join(pages))
    second = pack(first)
    assert sorted(each.pages for each in second.pages_by_pack()) == [1, 300]
    assert (unpacked(second) / "memory").read_bytes() == b"".join(pages)


def test_a_long_chain_needs_few_packs_and_copies_each_page_a_few_times():
    live = Counter()
    copied = 0
    for call in range(2000):
        kept = packs_worth_keeping(live)
        merged = sum(count for pack, count in live.items() if pack not in kept)
        copied += merged
        live = Counter({pack: live[pack] for pack in kept})
        new = Pack(table_hash=f"{call:064x}", table_start=0, hashes_hash="0" * 64, pages=merged + 3)
        live[new] = new.pages
        assert len(live) <= 24
    assert copied <= 7 * 3 * 2000


@pytest.mark.parametrize(
    "entries",
    [
        [Entry("../outside", "file")],
        [Entry("/outside", "file")],
        [Entry("a", "folder"), Entry("a/../../outside", "file")],
        [Entry("a", "symlink", target=".."), Entry("a/outside", "file")],
        [Entry("a", "symlink", target="../outside"), Entry("a", "file")],
        [Entry("a", "hardlink", target="../store/store.json")],
        [Entry("a", "file", size=1)],
    ],
)
def test_a_forged_tree_writes_nothing_outside(unpacked, tmp_path, entries):
    with pytest.raises(Damaged):
        unpacked(Tree(entries, {}, b""), links=True)
    assert not (tmp_path / "outside").exists()


def test_a_forged_tree_reads_no_file_of_the_host(pack, unpacked, tmp_path):
    (tmp_path / "source/a").write_bytes(b"a")
    tree = pack()
    for name in ("../store/store.json", str(tmp_path / "store/store.json")):
        with pytest.raises(Damaged):
            unpacked(
                replace(tree, sources=dict.fromkeys(tree.sources, name)), base=lambda: tmp_path
            )


def test_a_forged_snapshot_leads_to_no_file_of_the_host(pack, unpacked, tmp_path):
    """A snapshot that is fetched from a store may have links, and no key vouches for it."""
    (tmp_path / "source/a").write_bytes(b"a")
    tree = pack()
    (tmp_path / "key").write_bytes(b"k")
    (tmp_path / "base").mkdir()
    (tmp_path / "base/memory").symlink_to(tmp_path / "key")
    forged = replace(tree, sources=dict.fromkeys(tree.sources, "memory"))
    with pytest.raises(Damaged):
        unpacked(forged, base=lambda: tmp_path / "base")


def test_a_shutdowns_signal_does_not_stop_the_encoder(pack, tmp_path, monkeypatch):
    class Signalled(subprocess.Popen):
        def communicate(self, given):
            self.send_signal(signal.SIGTERM)
            return super().communicate(given)

    monkeypatch.setattr(subprocess, "Popen", Signalled)
    (tmp_path / "source/a").write_bytes(b"a" * PAGE)
    assert sum(pack([]).pages_by_pack().values()) == 1
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
