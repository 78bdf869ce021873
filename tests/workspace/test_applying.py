"""The host's side of `apply` and `patch`, for any changes that a guest might send."""

import os
import random
import subprocess
import sys
from contextlib import suppress
from itertools import count

import pytest

from agent_sandbox import ConflictError, FileError
from agent_sandbox._protocol import trees
from agent_sandbox._workspace import applier, holding, journal, patches
from agent_sandbox._workspace.folder import JOURNAL, Place
from agent_sandbox._workspace.line_diff import hunks
from agent_sandbox._workspace.reading import read_changes
from tests.workspace.folders import changes_between, git, read, repository, stream, write

OLD = {"same": b"s", "edit": b"1", "gone/x": b"x", "file": b"f", "folder/y": b"y", "l": ("same",)}
NEW = {"same": b"s", "edit": b"#!2", "new/z": b"z", "file/w": b"w", "folder": b"d", "l": b"l"}


@pytest.fixture
def top(tmp_path):
    return write(tmp_path / "top", OLD)


def apply(top, old, new):
    file = top.parent / "changes"
    changes = changes_between(old, new, file)
    with file.open("rb") as source:
        journal.apply(top, changes, source)


def held(top, new, old=None, private=()):
    file = top.parent / "changes"
    changes = changes_between(old or {}, new, file)
    with file.open("rb") as source:
        return holding.held_back(top, private, changes, source)


def test_every_kind_of_change_is_applied_and_again_is_no_conflict(top):
    (top / "edit").chmod(0o640)
    for _ in range(2):
        apply(top, OLD, NEW)
        assert read(top) == NEW
    assert sorted(os.listdir(top)) == ["edit", "file", "folder", "l", "new", "same"]
    assert (top / "edit").stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize(
    ("edit", "conflict"),
    [
        ({"edit": b"mine"}, "edit"),
        ({"gone/x": b"mine"}, "gone/x"),
        ({"new/z": b"mine"}, "new/z"),
        ({"new": b"mine"}, "new/z"),
        ({"folder/mine": b"mine"}, "folder"),
    ],
)
def test_an_edit_on_the_host_is_never_overwritten(top, edit, conflict):
    write(top, edit)
    before = sorted(top.rglob("*"))
    with pytest.raises(ConflictError) as caught:
        apply(top, OLD, NEW)
    assert caught.value.paths == [conflict]
    assert (read(top), sorted(top.rglob("*"))) == (OLD | edit, before)


def test_an_edit_in_the_last_moment_counts_too(top, monkeypatch):
    write_plan = journal._write_plan
    monkeypatch.setattr(
        journal, "_write_plan", lambda *given: (write_plan(*given), write(top, {"edit": b"late"}))
    )
    with pytest.raises(ConflictError):
        apply(top, OLD, NEW)
    assert read(top) == OLD | {"edit": b"late"}


def test_nothing_is_written_through_a_link(top, tmp_path):
    outside = write(tmp_path / "outside", {})
    (top / "mine").symlink_to(outside)
    for new in ({"mine/x": b"x"}, {"ours": (str(outside),), "ours/x": b"x"}):
        with pytest.raises(ConflictError):
            apply(top, {}, new)
    assert read(outside) == {}


def test_a_kill_at_any_step_is_undone_even_if_the_undoing_is_killed(tmp_path, monkeypatch):
    class Killed(BaseException): ...

    def kill_after(moves):
        left = count(moves, -1)
        monkeypatch.setattr(Place, "move_to", lambda *a: move(*a) if next(left) > 0 else kill())

    def kill():
        raise Killed

    move = Place.move_to
    for moves in count():
        top = write(tmp_path / str(moves), OLD)
        kill_after(moves)
        try:
            apply(top, OLD, NEW)
            break
        except Killed:
            pass
        while (top / JOURNAL).exists():
            kill_after(1)
            with suppress(Killed), journal.settled(top):
                pass
        assert read(top) == OLD
        assert not (top / "new").exists()
    assert moves > 8
    assert read(top) == NEW


@pytest.mark.slow
def test_an_apply_goes_on_when_the_application_is_killed(top, tmp_path):
    new = OLD | {f"many/{number}": b"x" for number in range(300)}
    changes_between(OLD, new, tmp_path / "changes")
    code = f"""
import os, threading
from pathlib import Path
from agent_sandbox._workspace import applier, reading
file, top = Path({str(tmp_path / "changes")!r}), Path({str(top)!r})
threading.Thread(target=applier.apply, args=(top, reading.read_changes(file), file)).start()
while not (top / {JOURNAL!r}).exists() and threading.active_count() > 1: pass
os.killpg(0, 9)"""
    assert subprocess.run([sys.executable, "-c", code], start_new_session=True).returncode == -9
    with journal.settled(top):
        assert read(top) == new


def test_a_planted_journal_cannot_write_a_hook(top):
    plan = b'{"format": 1, "files": [[".git/hooks/pre-commit", null]], "new_folders": []}'
    write(top / JOURNAL, {"plan.json": plan, "0.old": b"#!/bin/sh"})
    with pytest.raises(OSError, match="damaged"), journal.settled(top):
        pass
    assert not (top / ".git").exists()


@pytest.mark.parametrize(
    "new",
    [
        {".git/config": b""},
        {"a/.GIT/hooks/x": b""},
        {".g\u200cit/config": b""},
        {"GIT~1/config": b""},
        {f"{JOURNAL}/plan.json": b""},
        {".VSCode/tasks.json": b""},
        {"a/.envrc": b""},
        {".npmrc": b""},
        {"bare/head": b""},
        {"src/sitecustomize.py": b""},
        {"lefthook-local.yml": b""},
        {"a": ("/etc/passwd",)},
        {"a/b": ("../..",)},
        {"a": ("l/../x",)},
        {"a": (".git/hooks",)},
    ],
    ids=ascii,
)
def test_what_could_act_on_the_host_is_held_back(top, new):
    assert held(top, new | {"plain": b"", "d/link": ("../same",), "here": (".",)}) == list(new)


@pytest.mark.slow
def test_so_is_what_this_folder_runs_ignores_or_keeps_private(tmp_path):
    old = {".gitignore": b"venv/", "hooks/push": b"1", ".vscode": ("editor",), "venv/kept": b"1"}
    top = repository(tmp_path / "top", old)
    git(top, "config", "core.hooksPath", "hooks")
    git(top, "config", "include.path", "../settings")
    risky = ["editor/tasks.json", "hooks/push", "settings", "store/x", "venv/lib/x.pth"]
    new = old | dict.fromkeys([*risky, "venv/kept"], b"2")
    assert held(top, new, old, private=[top / "store"]) == risky


@pytest.mark.slow
def test_so_is_any_way_to_what_git_runs(tmp_path):
    old = {"hooks": ("tools/hooks",), "tools/hooks/a": b"", ".claude/s": ("../s",), "clean": b""}
    top = repository(tmp_path / "top", old)
    git(top, "config", "core.hooksPath", "hooks")
    git(top, "config", "filter.c.clean", "sh './clean' %f")
    git(top, "config", "include.path", "../later/settings")
    git(top, "clone", "-q", "--bare", ".", ".bare")
    (top / "out").symlink_to(tmp_path)
    risky = {"hooks": ("new",), "s": b"", "clean": b"2", "later": ("new",), ".bare/hooks/a": b""}
    risky["through"] = ("out/x",)
    assert held(top, old | risky | {"new/pre-commit": b""}, old) == sorted(risky)


@pytest.mark.parametrize(
    ("new", "is_held"),
    [
        ({}, True),
        ({".gitignore": b""}, True),
        ({".gitignore": b"*.key", "a/.gitignore": b"!b.key"}, True),
        ({".gitignore": b"*.key\n*.log"}, False),
    ],
)
def test_no_change_uncovers_what_the_host_ignores(tmp_path, new, is_held):
    old = {".gitignore": b"*.key"}
    top = write(tmp_path / "top", old | {"a/b.key": b""})
    assert bool(held(top, new, old)) == is_held


def test_a_gitignore_with_endless_rules_is_refused(top):
    with pytest.raises(OSError, match="too many rules"):
        held(top, {".gitignore": b"z\n" * 500_000})


def test_a_change_of_case_can_be_applied_again(top):
    for _ in range(2):
        apply(top, {"same": b"s"}, {"SAME": b"s"})
    assert read(top)["SAME"] == b"s"


@pytest.mark.slow
def test_the_applying_process_imports_nothing_from_the_workspace(top, tmp_path, monkeypatch):
    trap = f"open({str(tmp_path / 'ran')!r}, 'w')".encode()
    write(top / "src", {"sitecustomize.py": trap, "msvcrt.py": trap, "json.py": trap})
    monkeypatch.syspath_prepend(top / "src")
    monkeypatch.setenv("PYTHONPATH", str(top / "src"))
    applier.apply(top, changes_between({}, {"a": b""}, tmp_path / "changes"), tmp_path / "changes")
    assert ((top / "a").exists(), (tmp_path / "ran").exists()) == (True, False)


def entry(path, mode=0o100644, data=b"", version=""):
    return trees.header(trees.Entry(path, mode, 0, len(data))) + data + trees.trailer(version)


@pytest.mark.parametrize(
    ("sent", "problem"),
    [
        (entry("../x"), "no folder can hold"),
        (entry("/x"), "no folder can hold"),
        (entry("a\0"), "no folder can hold"),
        (entry("a") * 2, "twice"),
        (entry("a", 0o104755), "neither"),
        (entry("a", 0o010644), "neither"),
        (entry("a", 0o120000, b"\0"), "a link"),
        (entry("a", 0o120000), "a link"),
        (entry("a/" * 64 + "b"), "deep"),
        (entry("a", version="100644 0 \1"), "vouch"),
        (trees.header(trees.Entry("a", 0o100644, 0, 2**62)), "ended early"),
        (b"".join(entry(f"{n}/" + "a/" * 60 + "b") for n in range(2000)), "too many"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_hostile_stream_is_refused(tmp_path, sent, problem):
    (tmp_path / "changes").write_bytes(sent + trees.END)
    with pytest.raises(FileError, match=problem):
        read_changes(tmp_path / "changes")


def test_a_version_holds_only_for_its_own_path(tmp_path):
    (tmp_path / "changes").write_bytes(stream({"given": b""}, {}).replace(b"given", b"other"))
    with pytest.raises(FileError, match="vouch"):
        read_changes(tmp_path / "changes")


@pytest.mark.slow
@pytest.mark.parametrize("host_has_changed", [False, True])
def test_git_applies_the_patch_to_the_base(top, tmp_path, host_has_changed):
    base = write(tmp_path / "base", OLD)
    changes = changes_between(OLD, NEW, tmp_path / "changes")
    if host_has_changed:
        write(top, {"edit": b"mine", "gone/x": b"mine"})
    with (tmp_path / "changes").open("rb") as source:
        patch = patches.patch_of(changes, patches.old_texts(top, changes), source)
    git(base, "apply", input=patch)
    assert read(base) == NEW
    assert b"mine" not in patch


def test_a_diff_shows_only_the_changed_lines_and_stays_quick_on_hostile_text():
    old = [b"%d\n" % number for number in range(1000)]
    diff = b"".join(hunks(old, [*old[:500], b"new\n", *old[501:]]))
    assert diff == b"@@ -498,7 +498,7 @@\n 497\n 498\n 499\n-500\n+new\n 501\n 502\n 503\n"
    chance = random.Random(0)
    old, new = (chance.choices([b"a\n", b"b\n"], k=100_000) for _ in range(2))
    assert sum(1 for _ in hunks(old, new)) <= 200_001
