"""Each kind of cached file is damaged, in a copy of the cache."""

import os
import shutil
from pathlib import Path

import pytest

from agent_sandbox import Image, Policy
from agent_sandbox._bridge import run
from agent_sandbox._cache.cache import DamagedEntryError, cached, check
from agent_sandbox._cache.pruning import building

ANSWER = """
with Sandbox(**small) as sandbox:
    print(sandbox.run_code("import colorsys; colorsys.ONE_THIRD * 126").text, sandbox.exec("echo up").text, end="")
"""


def truncate(path):
    path.chmod(path.stat().st_mode | 0o200)
    os.truncate(path, path.stat().st_size // 2)


def flip(path):
    path.chmod(path.stat().st_mode | 0o200)
    with path.open("r+b") as file:
        start = file.read(64)
        file.seek(0)
        file.write(bytes(byte ^ 0xFF for byte in start))


def rot(path):
    """As a failing disk would: neither the size nor the time shows it."""
    before = path.stat()
    flip(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENT_SANDBOX_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entry_of(kind, files=1, builds=None):
    def build(entry):
        for number in range(files):
            (entry / str(number)).write_text("whole")
        if builds is not None:
            builds.append(kind)

    return cached(kind, "key", build)


@pytest.mark.parametrize("damage", [truncate, flip, Path.unlink])
@pytest.mark.parametrize("kind", ["programs", "kernels", "libraries", "drives", "snapshots"])
def test_a_small_entry_is_checked_at_each_use(home, kind, damage, caplog):
    damage(entry_of(kind) / "0")
    assert (entry_of(kind) / "0").read_text() == "whole"
    assert "is damaged, so it is made again" in caplog.text
    assert not list(home.glob("*/*.partial-*"))


@pytest.mark.parametrize("damage", [truncate, flip, Path.unlink])
def test_nothing_is_made_from_a_damaged_layer(home, damage):
    damage(entry_of("layers", files=100) / "0")
    with pytest.raises(DamagedEntryError, match="Try again"), building():
        entry_of("layers", files=100)
        entry_of("images")
    assert (entry_of("layers", files=100) / "0").read_text() == "whole"


def test_what_only_the_content_shows_is_found_by_a_thorough_check(home):
    rot((entry := entry_of("programs")) / "0")
    check([entry])
    with pytest.raises(DamagedEntryError):
        check([entry], thoroughly=True)


@pytest.mark.parametrize("damage", [truncate, flip, Path.unlink, lambda p: p.write_text("[]")])
def test_an_entry_outlives_its_record(home, damage):
    damage(entry_of("programs", builds=(builds := [])).with_suffix(".json"))
    assert (entry_of("programs", builds=builds) / "0").read_text() == "whole"
    assert builds == ["programs"]


def test_a_cache_that_was_copied_without_its_times_is_not_damaged(home):
    os.utime(entry_of("programs", builds=(builds := [])) / "0", (1, 1))
    entry_of("programs", builds=builds)
    assert builds == ["programs"]


def test_a_damaged_entry_stays_on_the_disk_for_those_who_run_on_it(home):
    with building():
        flip(entry_of("programs", files=2) / "0")
        entry_of("programs", files=2)
        assert [path.read_text() for path in home.glob("programs/*.partial-*/1")] == ["whole"]


@pytest.mark.slow
@pytest.mark.only_on("gvisor")
def test_a_sandbox_starts_whatever_is_damaged(own_cache, run_owner):
    home = own_cache(copied=["libraries", "images", "snapshots"])
    for damaged in [
        {"libraries/*/list.json": truncate, "snapshots/*/pages.img": flip},
        {"snapshots/*/checkpoint.img": rot, "libraries/*/list.json": rot},
        {"images/*/tree/usr/local/lib/*/__pycache__/colorsys.*": truncate},
    ]:
        for pattern, damage in damaged.items():
            paths = list(home.glob(pattern))
            assert paths
            for path in paths:
                damage(path)
        done = run_owner(ANSWER, home)
        assert (done.stdout, "made again" in done.stderr) == ("42.0 up\n", True)


@pytest.mark.slow
@pytest.mark.only_on("gvisor")
@pytest.mark.parametrize("damage", [truncate, rot])
def test_a_damaged_runsc_is_fetched_again(template, home, tmp_path, monkeypatch, damage):
    from agent_sandbox._backends.gvisor import binary
    from agent_sandbox._templates.selection import TemplateKey, _build

    class Done(Exception):
        pass

    def prepare(*_):
        raise Done

    good = template.launcher.runsc.path
    monkeypatch.delenv("AGENT_SANDBOX_RUNSC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(binary, "_sources", lambda: [("key", lambda to: shutil.copy(good, to))])
    monkeypatch.setattr(template.backend, "prepare", prepare)
    damage(path := binary.find_runsc().path)
    with pytest.raises(Done):
        run(_build(template.backend, TemplateKey.of("gvisor", Image.minimal(), Policy())))
    assert path.read_bytes() == good.read_bytes()


@pytest.mark.slow
def test_a_snapshot_that_is_damaged_while_in_use_is_made_again(own_cache, run_owner):
    code = f"""
with Sandbox(**small) as sandbox:
    snapshot = sandbox._session.lifecycle.template.snapshot
for file in snapshot.iterdir():
    file.chmod(0o644)
    os.truncate(file, 100)
{ANSWER}"""
    done = run_owner(code, own_cache(copied=["snapshots"]))
    assert (done.stdout, "made again" in done.stderr) == ("42.0 up\n", True)


@pytest.mark.slow
@pytest.mark.only_on("gvisor")
def test_an_owner_whose_folder_is_removed_makes_another(own_cache, run_owner):
    code = f"""
import shutil
with Sandbox(**small) as sandbox:
    shutil.rmtree(os.environ["AGENT_SANDBOX_HOME"] + "/run")
{ANSWER}"""
    assert run_owner(code, own_cache()).stdout == "42.0 up\n"
