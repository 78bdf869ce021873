"""A later turn sees the host's inputs as they are then."""

import os
import shutil
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from agent_sandbox import scope
from agent_sandbox._pool import fingerprints, input_sync

READ = (
    "import pathlib; top = pathlib.Path('/inputs/data'); "
    "{str(p.relative_to(top)): p.is_file() and p.read_text() for p in sorted(top.rglob('*'))}"
)


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "data"
    (folder / "deep").mkdir(parents=True)
    (folder / "a.csv").write_text("old")
    (folder / "deep" / "b.csv").write_text("old")
    return folder


def on_the_host(top):
    paths = sorted(top.rglob("*"))
    return repr({str(p.relative_to(top)): p.is_file() and p.read_text() for p in paths})


def edit_keeping_size_and_time(path):
    before = path.stat()
    path.write_text(path.read_text()[::-1])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = [
    lambda data: (data / "a.csv").write_text("longer"),
    lambda data: edit_keeping_size_and_time(data / "deep" / "b.csv"),
    lambda data: (data / "deep" / "c.csv").write_text("added"),
    lambda data: (data / "deep" / "c.csv").rename(data / "deep" / "d.csv"),
    lambda data: (data / "deep" / "b.csv").unlink(),
    lambda data: (data / "deep" / "empty").mkdir(),
    lambda data: shutil.rmtree(data / "deep"),
]


@pytest.mark.parametrize("given_to", ["every turn", "the tool"])
def test_every_change_in_a_folder_reaches_the_next_turn(make_tool, agent, key, data, given_to):
    tool = make_tool(inputs=[data] if given_to == "the tool" else None)
    with scope(key, inputs=None if given_to == "the tool" else [data]):
        tool("x = 1", agent())
    for change in CHANGES:
        change(data)
        with scope(key, inputs=[data] if given_to == "every turn" else None):
            result = tool(f"assert x; {READ}", agent())
        assert (result.value, result.state_lost) == (on_the_host(data), False)


def test_a_path_that_is_reused_for_another_user_does_not_reach_an_earlier_one(tool, key, data):
    upload = data / "a.csv"
    read = "open('/inputs/a.csv').read()"
    with scope(key, inputs=[upload]):
        tool("1")
    upload.write_text("bob's")
    with scope(key):
        assert tool(read).value == "'old'"


def test_an_input_that_was_passed_again_in_a_turn_without_calls_arrives_later(tool, key, data):
    with scope(key, inputs=[data]):
        tool("1")
    (data / "a.csv").write_text("new")
    with scope(key, inputs=[data]):
        pass
    with scope(key):
        assert tool(READ).value == on_the_host(data)


def test_the_model_is_told_when_a_replacement_was_deleted_before_it_was_copied(tool, key, data):
    with scope(key, inputs={"table": data / "a.csv"}):
        tool("1")
    with scope(key, inputs={"table": data / "deep/b.csv"}):
        (data / "deep/b.csv").unlink()
        assert "older versions" in tool("1").notes[0]


@pytest.mark.slow
def test_small_changes_beside_large_files_never_cost_the_sandbox(tool, key, data, backend):
    """Three copies of the large files would pass a quarter of the guest's memory."""
    for large in (data / "large", data / "deep/large"):
        large.write_bytes(b"x" * (12 << 20))
    look = "cd /inputs/data; cat a.csv deep/b.csv; stat -c ' %s' large deep/large"
    for turn, name in enumerate(["a.csv", "a.csv", "deep/b.csv", "a.csv"]):
        (data / name).write_text(str(turn))
        with scope(key, inputs=[data]):
            result = tool.reply({"code": look, "language": "bash"}).result
        small = (data / "a.csv").read_text() + (data / "deep/b.csv").read_text()
        assert result.text == f"{small} 12582912\n 12582912\n"
        assert not result.state_lost


def test_a_scope_object_that_is_entered_again_sees_a_changed_file(tool, key, data):
    conversation = scope(key, inputs=[data / "a.csv"])
    for expected in ("'old'", "'dlo'"):
        with conversation:
            assert tool("open('/inputs/a.csv').read()").value == expected
        edit_keeping_size_and_time(data / "a.csv")


def test_a_threads_next_run_sees_a_change_in_the_tools_inputs(make_tool, agent, key, data):
    tool = make_tool(inputs=[data])
    first = tool(READ, replace(agent(), thread=key))
    (data / "a.csv").write_text("new")
    second = tool(READ, replace(agent(), thread=key))
    assert (second.value, second.sandbox_id) == (on_the_host(data), first.sandbox_id)


def test_the_host_is_examined_once_a_turn_off_the_core_and_nothing_is_copied_twice(
    make_tool, agent, key, data, monkeypatch
):
    def take_fingerprint(source):
        threads.append(threading.current_thread().name)
        return fingerprints.take_fingerprint(source)

    threads = []
    events = []
    monkeypatch.setattr(input_sync, "take_fingerprint", take_fingerprint)
    tool = make_tool(audit=events.append)
    for _ in range(2):
        with scope(key, inputs={"data": data, "upload": b"bytes"}):
            caller = agent()
            assert all(tool("1", caller).ok for _ in range(3))
    assert threads == ["agent-sandbox-worker"] * 2
    assert sum(event.get("kind") == "inputs" for event in events) == 1


def test_a_deleted_input_stays_in_its_sandbox_and_a_new_sandbox_reports_it(tool, agent, key, data):
    expected = on_the_host(data)
    with scope(key, inputs=[data]):
        tool("1", agent())
    shutil.rmtree(data)
    with scope(key):
        kept = tool(READ, agent())
        fresh = tool(READ, agent("helper", nested=True))
    assert (kept.value, kept.notes) == (expected, [])
    assert fresh.notes == ["These inputs were deleted, and are not in /inputs: data."]


def test_an_edit_within_one_step_of_the_files_clock_is_found(data, monkeypatch):
    file = data / "a.csv"
    frozen = file.stat()
    real_stat = Path.stat
    monkeypatch.setattr(Path, "stat", lambda p, **k: frozen if p == file else real_stat(p, **k))
    monkeypatch.setattr(fingerprints, "time", SimpleNamespace(time_ns=lambda: frozen.st_ctime_ns))
    before = fingerprints.take_fingerprint(file)
    assert not fingerprints.has_changed(before, fingerprints.take_fingerprint(file))
    file.write_text("new")
    after = fingerprints.take_fingerprint(file)
    assert after.metadata == before.metadata and fingerprints.has_changed(before, after)
