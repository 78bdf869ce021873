"""Stores that are full, gone or damaged, and hosts that cannot use a checkpoint's memory."""

import errno
import shutil
from pathlib import Path

import pytest

from agent_sandbox import FileError, Policy, Sandbox
from agent_sandbox._checkpoints import compatibility
from agent_sandbox._store import folder

KEEP = "x = 1; open('kept', 'w').write('file')"
READ = "globals().get('x'), open('kept').read()"


def assert_only_files_came_back(result, reason):
    assert (result.value, result.state_lost) == ("(None, 'file')", True)
    assert "files are here" in result.render()
    assert reason in result.render()


def flip_a_byte(path, offset=20):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


@pytest.fixture
def stopped(worker, chat):
    """A conversation with one call, whose worker has stopped."""
    worker(chat, KEEP)
    worker.stop()


@pytest.mark.parametrize("changed", ["the processor", "the guest program"])
@pytest.mark.slow
def test_on_another_processor_or_release_the_files_come_back(
    stopped, make_worker, chat, monkeypatch, changed
):
    conditions = compatibility.conditions_of
    monkeypatch.setattr(
        compatibility, "conditions_of", lambda b: conditions(b) | {changed: "other"}
    )
    worker = make_worker()
    assert_only_files_came_back(worker(chat, READ), changed)
    assert not worker(chat, READ).state_lost


@pytest.mark.slow
def test_with_other_limits_the_files_come_back(stopped, make_worker, chat, options):
    policy = Policy(memory_mb=options["policy"].memory_mb, max_processes=64)
    assert_only_files_came_back(make_worker(policy=policy)(chat, READ), "max_processes")


@pytest.mark.slow
def test_files_that_no_longer_fit_do_not_stop_the_conversation(make_worker, chat, options):
    make_worker()(chat, "open('large', 'wb').write(b'x' * 20_000_000)")
    worker = make_worker(policy=Policy(memory_mb=options["policy"].memory_mb, disk_mb=16))
    result = worker(chat, "import os; os.listdir()")
    assert (result.value, result.state_lost) == ("[]", True)
    assert "could not be put back" in result.render()
    assert not worker(chat, "1").state_lost


@pytest.mark.slow
def test_memory_that_the_key_does_not_vouch_for_is_not_restored(
    stopped, make_worker, chat, monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another-host"))
    assert_only_files_came_back(make_worker()(chat, READ), "key does not vouch")


@pytest.mark.parametrize("damage", ["pack", "short pack", "no pack", "tree", "checkpoint"])
@pytest.mark.slow
def test_a_damaged_checkpoint_is_found_and_not_restored(make_worker, chat, stored, damage):
    first = make_worker()
    first(chat, KEEP)
    first(chat, "x = 2; open('kept', 'w').write('later')")
    first.stop()
    if damage == "pack":
        flip_a_byte(stored("packs")[-1])
    elif damage == "short pack":
        stored("packs")[-1].write_bytes(stored("packs")[-1].read_bytes()[:1000])
    elif damage == "no pack":
        stored("packs")[-1].unlink()
    elif damage == "tree":
        flip_a_byte(stored("trees")[-1])
    else:
        stored("checkpoints")[-1].write_bytes(b"")
    result = make_worker()(chat, READ)
    assert result.state_lost
    # The files share the damaged block with the start of the memory, so the earlier state is used.
    assert result.value == "(1, 'file')"
    assert "x = 2" in result.render()


@pytest.mark.slow
def test_where_only_the_memory_is_damaged_the_files_come_back(stopped, make_worker, chat, stored):
    (pack,) = stored("packs")
    flip_a_byte(pack, pack.stat().st_size // 2)
    assert_only_files_came_back(make_worker()(chat, READ), "damaged")


@pytest.mark.slow
def test_a_store_that_is_gone_is_an_error_and_the_sandbox_is_unharmed(worker, chat, store):
    worker(chat, KEEP)
    worker(chat, "1")
    location = Path(store.location)
    location.rename(location.with_name("unmounted"))
    with pytest.raises(FileError, match="Cannot use the store at"):
        worker(chat, "x = 'never'")
    assert not location.exists()
    location.with_name("unmounted").rename(location)
    result = worker(chat, READ)
    assert (result.value, result.state_lost) == ("(1, 'file')", False)


@pytest.mark.slow
def test_a_full_store_is_an_error_and_loses_nothing(
    make_worker, chat, monkeypatch, caplog, eventually
):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    worker = make_worker()
    with monkeypatch.context() as patch:
        # Small records still fit, as on a disk that is nearly full.
        patch.setattr(folder.shutil, "copyfileobj", no_space)
        assert worker(chat, KEEP).ok
        eventually(lambda: "A checkpoint was not stored" in caplog.text)
        with pytest.raises(FileError, match="Free some space") as raised:
            worker(chat, "x = 'never'")
        assert raised.value.errno == errno.ENOSPC
    assert worker(chat, READ).value == "(1, 'file')"
    result = make_worker()(chat.rewound(1), READ)
    assert (result.value, result.state_lost) == ("(1, 'file')", False)


@pytest.mark.slow
def test_a_huge_sparse_file_is_no_fault_of_the_store(make_worker, chat):
    make_worker()(chat, "x = 1; open('huge', 'w').truncate(10**12)")
    result = make_worker()(chat, "import os; x, os.path.getsize('huge')")
    assert (result.value, result.state_lost) == (f"(1, {10**12})", False)


@pytest.mark.empty_store
@pytest.mark.slow
def test_an_image_that_was_removed_from_the_store_is_stored_again(worker, chat, store):
    worker(chat, "1")
    worker(chat, "2")
    worker(chat, "3")
    shared = Path(store.location, "shared")
    records = sorted(shared.glob("*/tree"))
    assert len(records) == 2
    shutil.rmtree(shared)
    worker(chat, "4")
    worker.stop()
    assert sorted(shared.glob("*/tree")) == records


@pytest.mark.slow
def test_a_checkpoint_outlasts_the_record_of_its_call(stopped, make_worker, chat, stored):
    """A power cut can empty the record, which is not written durably."""
    for record in stored("calls"):
        record.write_bytes(b"")
    result = make_worker()(chat, READ)
    assert (result.value, result.state_lost) == ("(1, 'file')", False)


@pytest.mark.slow
def test_a_result_that_the_key_does_not_vouch_for_names_no_file_of_the_host(
    make_worker, chat, monkeypatch, tmp_path
):
    code = "open('/outputs/a', 'w').write('a')"
    worker = make_worker(outputs=tmp_path / "outputs")
    first = worker(chat.rewound(0), code, batch="message", call="1")
    worker.stop()
    assert first.files[0].host_path
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another-host"))
    again = make_worker(outputs=tmp_path / "outputs")(
        chat.rewound(0), code, batch="message", call="1"
    )
    assert again.checkpoint == first.checkpoint
    assert [(file.path, file.host_path) for file in again.files] == [("/outputs/a", None)]


@pytest.mark.slow
def test_a_sandbox_is_not_checkpointed_into_an_empty_mount_point(options, store):
    location = Path(store.location)
    options = {name: options[name] for name in ("policy", "image", "backend")}
    # A collection in the background could have looked at the store just before it went away.
    store._next_collection = float("inf")
    with Sandbox(**options, store=store) as sandbox:
        sandbox.checkpoint()
        location.rename(location.with_name("unmounted"))
        location.mkdir(mode=0o700)
        with pytest.raises(FileError, match="no longer there"):
            sandbox.checkpoint()
    assert not any(location.iterdir())


@pytest.mark.only_on("bubblewrap")
def test_a_checkpoint_with_neither_memory_nor_files_is_refused(make_sandbox):
    sandbox = make_sandbox()
    sandbox.run_code("open('huge', 'w').truncate(10**12)")
    with pytest.raises(FileError):
        sandbox.checkpoint()
