"""Whole folders in and out, and what `files` keeps of a file besides its content."""

import io
import os
import stat

import pytest

from agent_sandbox import Allow, DeniedError, Deny, FileError, InvalidArgumentError

WHEN = 1_600_000_000


def tree(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    (folder / "v2").mkdir(parents=True)
    (folder / ".git").mkdir()
    (folder / ".git/config").write_text("[core]\n")
    (folder / "v2/run").write_text("#!/bin/sh\necho ran\n")
    (folder / "v2/run").chmod(0o750)
    (folder / "current").symlink_to("v2")
    for name in ("v2/run", "v2"):
        os.utime(folder / name, (WHEN, WHEN))
    return folder


@pytest.mark.contract
def test_an_upload_keeps_modes_times_and_inner_links_and_names_the_rest(sandbox, project, caplog):
    (project.parent / "secret").write_text("hush")
    (project / "absolute").symlink_to(project / "v2/run")
    (project / "out").symlink_to("../secret")
    os.mkfifo(project / "pipe")
    sandbox.files.upload(project, "p")

    assert sandbox.files.list("p") == [".git", "absolute", "current", "v2"]
    assert sandbox.exec("p/current/run; readlink p/absolute").stdout == "ran\nv2/run\n"
    script = sandbox.files.stat("p/v2/run")
    assert (script, script.mode, script.mtime, script.size) == ("run", 0o750, WHEN, 19)
    assert sandbox.files.stat("p/v2").mtime == WHEN
    link = sandbox.files.stat("p/current")
    assert (link.is_link, link.is_dir) == (True, False)
    assert "'out'" in caplog.text and "'pipe'" in caplog.text


def test_a_second_upload_replaces_files_and_links(sandbox, project):
    sandbox.files.upload(project, "p")
    (project / "v2/run").write_text("new")
    (project / "current").unlink()
    (project / "current").symlink_to("v2/run")
    sandbox.files.upload(project, "p")
    assert sandbox.files.read("p/current") == b"new"
    assert sandbox.files.list("p/v2") == ["run"]


def test_an_upload_can_write_only_where_the_code_can(shared, project):
    with pytest.raises(FileError, match="/usr"):
        shared.files.upload(project, "/usr/project")
    assert not shared.files.exists("/usr/project")


def test_a_download_into_its_source_adds_only_what_differs(sandbox, project, caplog):
    (project / "notes").write_text("old")
    sandbox.files.upload(project, "p")
    assert sandbox.exec("echo new >p/notes; echo evil >p/.git/config; touch p/.git/hook").ok
    before = tree(project)
    sandbox.files.download("p", project)
    assert tree(project) == sorted([*before, "notes-1"])
    assert (project / ".git/config").read_text() == "[core]\n"
    assert all(f"'{name}'" in caplog.text for name in ("notes", "current", ".git/config"))


@pytest.mark.contract
def test_a_write_keeps_the_mode_and_respects_a_read_only_file(sandbox):
    assert sandbox.exec("echo a >key; chmod 600 key; echo b >fixed; chmod 444 fixed").ok
    sandbox.files.write("key", "new")
    assert sandbox.files.stat("key").mode == 0o600
    with pytest.raises(PermissionError):
        sandbox.files.write("fixed", "new")
    assert sandbox.files.read("fixed") == b"b\n"


def test_an_open_file_is_streamed(shared, tmp_path):
    content = os.urandom(1_000_001)
    (tmp_path / "a").write_bytes(content)
    with (tmp_path / "a").open("rb") as file:
        shared.files.write("streamed", file)
    assert shared.files.read("streamed") == content
    shared.files.write("streamed", io.StringIO("é"))
    assert shared.files.read("streamed") == "é".encode()


def test_a_file_that_cannot_be_read_leaves_the_old_one(shared, tmp_path):
    shared.files.write("kept", "old")
    with (tmp_path / "a").open("wb") as file, pytest.raises(FileError, match="reading"):
        shared.files.write("kept", file)
    with pytest.raises(InvalidArgumentError):
        shared.files.write("kept", 3)
    assert shared.files.read("kept") == b"old"


def test_exists_counts_a_broken_link_and_nothing_beneath_a_file(shared):
    assert shared.exec("ln -s nowhere broken; touch plain").ok
    names = ["broken", "plain", "nowhere", "plain/below"]
    assert [shared.files.exists(name) for name in names] == [True, True, False, False]


@pytest.mark.contract
def test_a_move_works_within_and_between_the_writable_folders(sandbox):
    assert sandbox.exec("mkdir d; echo x >d/f; chmod 700 d/f; ln -s f d/l").ok
    sandbox.files.move("d", "deep/e")
    sandbox.files.move("deep/e", "/tmp/e")
    assert sandbox.files.list("deep") == []
    assert sandbox.files.read("/tmp/e/l") == b"x\n"
    assert sandbox.files.stat("/tmp/e/f").mode == stat.S_IRWXU


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("missing", "made/x", "No such file"),
        ("/etc/passwd", "passwd", "move"),
        ("stays", "/usr/x", "move"),
        ("stays", "stays/inside", "into itself"),
    ],
)
def test_a_move_that_fails_changes_nothing(shared, source, target, message):
    shared.files.write("stays/file", "x")
    before = shared.files.list()
    with pytest.raises(FileError, match=message):
        shared.files.move(source, target)
    assert shared.files.list() == before
    assert shared.files.list("stays") == ["file"]


@pytest.mark.parametrize("denied", ["remove", "write"])
def test_the_gate_sees_both_ends_of_a_move(make_sandbox, denied):
    sandbox = make_sandbox(gate=lambda request: Deny("no") if request.kind == denied else Allow())
    assert sandbox.exec("touch a").ok
    with pytest.raises(DeniedError):
        sandbox.files.move("a", "b")
    assert sandbox.files.list() == ["a"]
