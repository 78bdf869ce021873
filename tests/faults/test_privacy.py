"""What the library keeps is its user's alone, and it runs nothing that another could change."""

import grp
import os
import pwd
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest

from agent_sandbox import InvalidArgumentError
from agent_sandbox._cache.cache import section
from agent_sandbox._rendering import vocabulary


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENT_SANDBOX_HOME", str(home := tmp_path / "above/parent/cache"))
    return home


def modes(*paths):
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


@pytest.mark.parametrize(
    "first_use",
    [lambda _: section("run"), lambda home: vocabulary._keep(b"", home / "vocabularies/a")],
    ids=["sandbox", "vocabulary"],
)
def test_the_cache_and_the_parents_that_it_needs_are_private_under_any_umask(home, first_use):
    umask = os.umask(0)
    try:
        first_use(home)
    finally:
        os.umask(umask)
    assert modes(*home.iterdir(), home, *home.parents[:2]) == {0o700}


@pytest.mark.parametrize("level", [0, 1, 2], ids=["itself", "parent", "above"])
def test_a_cache_that_anyone_can_write_or_replace_is_refused(home, level):
    section("run")
    [home, *home.parents][level].chmod(0o757)
    with pytest.raises(InvalidArgumentError, match=r"Another user can write.*mode 757"):
        section("run")


def test_a_sticky_parent_is_safe_but_a_sticky_cache_is_not(home):
    section("run")
    home.parent.chmod(0o1777)
    assert section("run") == home / "run"
    home.chmod(0o1777)
    with pytest.raises(InvalidArgumentError, match="Another user can write"):
        section("run")


@pytest.mark.parametrize("level", [0, 1], ids=["itself", "parent"])
def test_a_group_may_write_only_if_it_is_the_users_own(home, monkeypatch, level):
    section("run")
    [home, *home.parents][level].chmod(0o770)
    group = SimpleNamespace(gr_name="ann", gr_mem=[])
    monkeypatch.setattr(grp, "getgrgid", lambda _: group)
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_name="ann"))
    assert section("run") == home / "run"
    for group.gr_name, group.gr_mem in [("ann", ["bob"]), ("staff", [])]:
        with pytest.raises(InvalidArgumentError, match="mode 770"):
            section("run")


@pytest.mark.parametrize("name", ["run", "cache", "parent"])
def test_a_folder_of_another_users_is_refused(home, monkeypatch, name):
    section("run")
    real = os.stat

    def owned_by_another(path, **options):
        fields = list(real(path, **options))
        fields[stat.ST_UID] += 4321 * (Path(path).name == name)
        return os.stat_result(fields)

    monkeypatch.setattr(os, "stat", owned_by_another)
    monkeypatch.setattr(os, "lstat", lambda path: owned_by_another(path, follow_symlinks=False))
    with pytest.raises(InvalidArgumentError, match=r"another user|other users"):
        section("run")


def test_a_link_on_the_way_is_followed(home, tmp_path):
    for name in ("open", "safe"):
        (tmp_path / name).mkdir(mode=0o700)
    (tmp_path / "open/link").symlink_to("../safe")
    (tmp_path / "above").symlink_to("open/link")
    assert section("run").resolve() == tmp_path / "safe/parent/cache/run"
    (tmp_path / "open").chmod(0o777)
    with pytest.raises(InvalidArgumentError, match="open has the mode 777"):
        section("run")


def test_a_part_of_the_cache_that_others_can_read_is_refused(home):
    section("snapshots").chmod(0o755)
    with pytest.raises(InvalidArgumentError, match="open to other users"):
        section("snapshots")


@pytest.mark.slow
@pytest.mark.parametrize("umask", [0, pytest.param(0o077, marks=pytest.mark.only_on("gvisor"))])
def test_no_other_user_can_reach_a_socket_an_input_or_a_suspended_sandbox(
    own_cache, start_owner, umask
):
    code = f"""
import time
os.umask({umask})
with Pool(warm=0, suspend_after=0.01) as pool, Sandbox(**small, inputs={{"a": b"a"}}):
    suspended = pool.acquire(**small, inputs={{"b/c": b"in"}})
    while not pool.stats().suspended:
        time.sleep(0.05)
    print("up")
    input()
    print(suspended.exec("cat /inputs/b/c").stdout)
"""
    (home := own_cache()).chmod(0o755)
    (home / "run").rmdir()
    owner = start_owner(code, home)
    assert owner.stdout.readline() == "up\n", owner.stderr.read()
    (owners_folder,) = (home / "run").iterdir()
    assert any(path.is_socket() for path in owners_folder.rglob("*"))
    assert modes(*home.iterdir(), owners_folder) == {0o700}
    assert owner.communicate("\n")[0] == "in\n"


@pytest.mark.slow
@pytest.mark.only_on("gvisor")
def test_a_save_and_its_key_are_private_under_any_umask(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "local/state"))
    umask = os.umask(0)
    try:
        sandbox.save(save := tmp_path / "a.save")
    finally:
        os.umask(umask)
    key = tmp_path / "local/state/agent-microvm/save.key"
    assert (modes(save, key), modes(*key.parents[:3])) == ({0o600}, {0o700})
    save.unlink()
