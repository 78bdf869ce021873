"""Listing, deleting and collecting, and what a store takes on disk."""

import asyncio
import json
import os
import shutil
import stat
import threading
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from agent_sandbox import InvalidArgumentError, Store, scope
from agent_sandbox._agents.checkpoint_writer import CheckpointWriter
from agent_sandbox._checkpoints.page_trees import Tree
from agent_sandbox._store import retention
from agent_sandbox._store import store as store_module
from agent_sandbox._store.journal import Journal, Tool
from agent_sandbox._store.layout import Conversation


def files_in(store, folder=""):
    return [path for path in Path(store.location, folder).rglob("*") if path.is_file()]


def age(paths, days):
    then = time.time() - days * 86_400
    for path in paths:
        os.utime(path, (then, then))


@pytest.mark.empty_store
@pytest.mark.slow
def test_conversations_are_listed_privately_and_share_only_the_image(worker, make_chat, store):
    odd_key = "a/../b \udcff\n"
    worker(make_chat("ann"), "import os; blob = os.urandom(3_000_000)")
    with scope(odd_key):
        worker(make_chat(), "1")
    worker.stop()
    listed = {conversation.key: conversation for conversation in store.conversations()}
    assert listed.keys() == {"ann", odd_key}
    assert listed["ann"].size_bytes > 3_000_000 > listed[odd_key].size_bytes
    assert datetime.now(UTC) - listed["ann"].updated < timedelta(hours=1)
    assert len(list(Path(store.location, "shared").iterdir())) == 2
    for path in [Path(store.location), *Path(store.location).rglob("*")]:
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path


@pytest.mark.slow
def test_a_checkpoint_holds_only_what_changed(make_worker, chat, store):
    def size_after(code):
        worker = make_worker()
        assert worker(chat, code).ok
        worker.stop()
        return store.conversations()[0].size_bytes

    files = "for name in 'bcd': open(name, 'wb').write(os.urandom(3_000_000))"
    first = size_after(f"import os; blob = os.urandom(9_000_000); open('a', 'w').close()\n{files}")
    # The files are in the memory and in the portable archive, and are stored once.
    assert 18_000_000 < first < 24_000_000
    assert size_after("open('a', 'w').write('x' * 700)") - first < 1_500_000


@pytest.mark.parametrize("is_this_process", [True, False])
@pytest.mark.slow
def test_delete_removes_every_byte_and_every_live_copy(
    make_worker, make_chat, store, eventually, is_this_process
):
    ann, bob = make_chat(thread=None), make_chat("bob")
    worker = make_worker()
    other = make_worker()
    with scope("ann", inputs={"upload.txt": b"private"}):
        worker(ann, "x = 1")
    with scope("ann"):
        other(ann, "x = 2")
    worker(bob, "x = 3")
    if not is_this_process:
        store_module.on_deletion.clear()
    store.delete("ann")
    if not is_this_process:
        eventually(lambda: (worker.pool.stats().live, other.pool.stats().live) == (1, 0))
    assert (worker.pool.stats().live, other.pool.stats().live) == (1, 0)
    eventually(lambda: len(list(Path(store.location, "conversations").iterdir())) == 1)
    assert [conversation.key for conversation in store.conversations()] == ["bob"]
    with scope("ann"):
        result = other(ann, "import os; 'x' in globals(), os.listdir('/inputs')")
    assert (result.value, result.state_lost) == ("(False, [])", True)
    assert make_worker()(bob, "x").value == "3"


@pytest.mark.slow
def test_a_live_copy_is_not_used_after_a_deletion_elsewhere(worker, make_chat, store, monkeypatch):
    monkeypatch.setattr(store._objects, "poll_seconds", 3600)
    chat = make_chat(marks=None)
    worker(chat, "x = 1")
    store_module.on_deletion.clear()
    store.delete("ann")
    result = worker(chat, "'x' in globals()")
    assert (result.value, result.state_lost) == ("False", True)
    assert "deleted" in result.render()


@pytest.mark.slow
def test_a_call_that_follows_a_deletion_is_not_ended_for_it(worker, make_chat, store, monkeypatch):
    async def find_it_deleted(writer):
        await wait_until_ready(writer)
        retention.delete_conversation(Conversation.named(store._objects, "ann"))
        await asyncio.sleep(1)

    wait_until_ready = CheckpointWriter.wait_until_ready
    monkeypatch.setattr(store._objects, "poll_seconds", 0.05)
    chat = make_chat(marks=None)
    worker(chat, "x = 1")
    monkeypatch.setattr(CheckpointWriter, "wait_until_ready", find_it_deleted)
    assert worker(chat, "'x' in globals()").value == "False"


@pytest.mark.parametrize("begins", ["before", "during the listing", "never"])
def test_a_late_write_removes_nothing_of_a_conversation_that_begins_again(
    store, monkeypatch, begins
):
    def begin():
        conversation.register()
        objects.write(conversation.name("scopes", "new"), b"a narrow policy")

    def begin_and_list(folder):
        begin()
        return list_folder(folder)

    objects = store._objects
    objects.open()
    conversation = Conversation.named(objects, "ann")
    objects.write(conversation.name("packs", "late"), b"old")
    list_folder = objects.list
    if begins == "before":
        begin()
    elif begins == "during the listing":
        monkeypatch.setattr(objects, "list", begin_and_list)
    retention.delete_leftovers(conversation)
    if begins == "never":
        assert not list(list_folder(conversation.folder))
    else:
        assert objects.read(conversation.name("scopes", "new")) == b"a narrow policy"


def test_a_write_and_a_lock_outlast_the_removal_of_their_new_folder(store, monkeypatch):
    def prepare_and_remove(name):
        path = prepare(name)
        if name not in seen:
            seen.add(name)
            shutil.rmtree(path.parent)
        return path

    objects = store._objects
    objects.open()
    prepare = objects._prepare
    seen = set()
    monkeypatch.setattr(objects, "_prepare", prepare_and_remove)
    assert objects.swap("conversations/a/heads/b", b"head", None)
    assert objects.read("conversations/a/heads/b") == b"head"


@pytest.mark.parametrize("begins_again", [False, True])
@pytest.mark.slow
def test_a_call_that_is_under_way_at_a_deletion_stores_nothing(
    make_worker, chat, store, stored, monkeypatch, begins_again
):
    def claim_after_deletion(journal, *arguments):
        if not deletions:
            deletions.append(retention.delete_conversation(journal.conversation))
            if begins_again:
                Journal(journal.conversation, "another").position(Tool("name", "digest", "turn"))
        return claim(journal, *arguments)

    monkeypatch.setattr(store._objects, "poll_seconds", 3600)
    first = make_worker()
    first(chat, "private = 1")
    first.stop()
    deletions = []
    claim = Journal.claim
    monkeypatch.setattr(Journal, "claim", claim_after_deletion)
    worker = make_worker()
    assert worker(chat, "private").value == "1"
    worker.stop()
    assert stored("packs") == stored("checkpoints") == []
    assert bool(files_in(store, "conversations")) == begins_again


@pytest.mark.slow
def test_a_write_that_races_with_a_deletion_damages_no_later_checkpoint(
    make_worker, make_chat, store, monkeypatch
):
    def write_after_deletion(tree, objects, folder):
        if folder == conversation.folder and not was_deleted.is_set():
            retention.delete_conversation(conversation)
            Journal(conversation, "another").position(Tool("name", "digest", "turn"))
            was_deleted.set()
        return write(tree, objects, folder)

    conversation = Conversation.named(store._objects, "ann")
    was_deleted = threading.Event()
    write = Tree.write
    monkeypatch.setattr(Tree, "write", write_after_deletion)
    monkeypatch.setattr(store._objects, "poll_seconds", 3600)
    chat = make_chat(marks=None)
    same_pages = "import random; open('a', 'wb').write(random.Random(0).randbytes(20_000_000))"
    worker = make_worker()
    worker(chat, same_pages)
    assert was_deleted.wait(120)
    worker(chat, f"x = 1; {same_pages}")
    worker.stop()
    result = make_worker()(chat, "x")
    assert (result.value, result.state_lost) == ("1", False)


@pytest.mark.empty_store
@pytest.mark.slow
def test_collect_removes_what_has_expired_and_then_its_image(make_worker, make_chat, store):
    old, recent = make_chat("old"), make_chat("recent")
    worker = make_worker()
    worker(old, "1")
    worker.stop()
    age(files_in(store), days=31)
    worker = make_worker()
    worker(recent, "x = 2")
    worker.stop()
    store.collect()
    assert [conversation.key for conversation in store.conversations()] == ["recent"]
    worker = make_worker()
    assert worker(recent, "x").value == "2"
    worker.stop()
    age(files_in(store), days=31)
    Store(store.location, retention_days=32).collect()
    assert store.conversations()
    store.collect()
    assert {path.name for path in files_in(store)} == {"store.json", "collected"}


@pytest.mark.slow
def test_workers_collect_by_themselves(make_worker, make_chat, store, eventually):
    worker = make_worker()
    worker(make_chat("old"), "1")
    worker.stop()
    eventually(Path(store.location, "collected").exists)
    age(files_in(store, "conversations"), days=31)
    Path(store.location, "collected").unlink()
    make_worker(store=store.location)(make_chat("recent"), "1")
    eventually(lambda: [conversation.key for conversation in store.conversations()] == ["recent"])


def test_a_store_of_a_later_version_is_refused(tmp_path):
    marker = {"format": "agent-microvm store", "version": 2}
    (tmp_path / "store.json").write_text(json.dumps(marker))
    with pytest.raises(InvalidArgumentError, match=r"version 2.*Upgrade"):
        Store(tmp_path).conversations()


def test_a_folder_that_others_can_write_is_refused(tmp_path):
    tmp_path.chmod(0o777)
    with pytest.raises(InvalidArgumentError, match="chmod 700"):
        Store(tmp_path).conversations()


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("", "folder or a URL"),
        (None, "folder or a URL"),
        (b"folder", "folder or a URL"),
        (__file__, "is a file"),
        ("postgres://host/db", "cannot name a store"),
        ("s3://", "cannot name a store"),
        ("s3://key:hunter2@bucket", "Credentials go in the environment"),
        (Path("s3://bucket"), "as a string"),
    ],
)
def test_a_location_that_cannot_work_is_refused_at_once(location, message):
    with pytest.raises(InvalidArgumentError, match=message) as raised:
        Store(location)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("days", [0, -1, float("nan"), "30", None, True])
def test_retention_must_be_a_positive_number(tmp_path, days):
    with pytest.raises(InvalidArgumentError, match="retention_days"):
        Store(tmp_path, retention_days=days)


def test_making_a_store_touches_nothing(tmp_path):
    store = Store(tmp_path / "new")
    assert not (tmp_path / "new").exists()
    assert store.conversations() == []
    store.delete("nobody")
