"""What is selected of a git repository, as git itself then sees it."""

import stat

import pytest

from agent_sandbox._files import packing
from agent_sandbox._workspace.selection import Selection
from tests.workspace.folders import git, read, repository, write

# They need git, which is a system package.
pytestmark = pytest.mark.slow


@pytest.fixture
def top(tmp_path):
    return repository(tmp_path / "top", {"app/a": b"1", ".gitignore": b"*.log", "app/b.log": b""})


@pytest.fixture
def copy_of(tmp_path):
    def copy(top, private=()):
        target = write(tmp_path / "copy", {})
        for member in Selection(top, private).members():
            if stat.S_ISDIR(member.status.st_mode):
                (target / member.path).mkdir()
            else:
                (target / member.path).write_bytes(b"".join(packing.parts_of(member)[1]))
        return target

    return copy


def test_no_hook_or_credential_is_copied_and_none_is_run(top, copy_of, tmp_path):
    secrets = [".env", "app/.env.local", ".aws/credentials", "x.log", "store/other-user"]
    write(top, dict.fromkeys([*secrets, ".git/hooks/pre-push", ".git/FETCH_HEAD"], b"hush"))
    write(top, {".env.example": b""})
    git(top, "remote", "add", "origin", "https://me:hush@example.invalid/x")
    git(top, "config", "core.fsmonitor", f"touch {tmp_path}/ran")
    copy = copy_of(top, [top / "store"])
    assert not any(b"hush" in path.read_bytes() for path in copy.rglob("*") if path.is_file())
    assert git(copy, "status", "--short") == "?? .env.example\n"
    assert not (tmp_path / "ran").exists()


def test_a_linked_worktree_stands_alone(top, copy_of, tmp_path):
    git(top, "worktree", "add", "-q", "-b", "other", tmp_path / "linked")
    copy = copy_of(tmp_path / "linked")
    top.rename(tmp_path / "away")
    assert git(copy, "status", "--short", "--branch") == "## other\n"
    assert git(copy, "log", "--format=%s") == "first\n"


def test_a_submodule_arrives_clean(top, copy_of, tmp_path):
    git(top, "submodule", "-q", "add", repository(tmp_path / "library", {"c": b""}), "vendor")
    git(top, "commit", "-qm", "second")
    copy = copy_of(top)
    assert git(copy, "status", "--short") == ""
    assert git(copy / "vendor", "log", "--format=%s") == "first\n"


def test_a_part_of_a_repository_keeps_its_rules_and_has_no_history(top, copy_of):
    write(top, {"app/c.log": b"", "app/d": b""})
    assert sorted(path.name for path in copy_of(top / "app").iterdir()) == ["a", "b.log", "d"]


@pytest.mark.parametrize("kind", ["file", "link"])
def test_a_strangers_folder_cannot_point_at_another_repository(
    top, copy_of, tmp_path, caplog, kind
):
    pointer = f"gitdir: {top}/.git".encode() if kind == "file" else (f"{top}/.git",)
    copy = copy_of(write(tmp_path / "upload", {".git": pointer, "a": b""}))
    assert (read(copy), (copy / ".git").exists()) == ({"a": b""}, False)
    assert "history elsewhere" in caplog.text


def test_a_git_folder_of_another_name_is_no_ordinary_folder(top, copy_of):
    (top / ".git").rename(top / ".store")
    write(top, {".git": b"gitdir: .store", ".store/hooks/pre-push": b""})
    git(top, "checkout", "-qb", "fix-alternates")
    copy = copy_of(top)
    assert read(copy / ".store") == {}
    assert git(copy, "status", "--short", "--branch") == "## fix-alternates\n"


def test_the_repositorys_settings_on_ignoring_hold(top, copy_of, tmp_path):
    write(tmp_path, {"rules": b"own"})
    write(top, {"own": b"", "A.LOG": b""})
    git(top, "config", "core.excludesfile", tmp_path / "rules")
    git(top, "config", "core.ignorecase", "true")
    assert sorted(read(copy_of(top))) == [".gitignore", "app/a", "app/b.log"]


def test_a_git_that_leads_nowhere_is_passed_over(top, copy_of):
    write(top, {"vendor/.git": b"gitdir: ../gone", "vendor/a": b""})
    assert "vendor/a" in read(copy_of(top))
