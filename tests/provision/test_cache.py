import os
import subprocess
import sys

import pytest

from agent_sandbox import InvalidArgumentError
from agent_sandbox._cache.cache import cached

BUILDER = """
import sys
from agent_sandbox._cache.cache import cached

def build(entry):
    (entry / "first").write_text("1")
    print("building", flush=True)
    sys.stdin.readline()
    (entry / "second").write_text("2")

print("starting", flush=True)
print(*sorted(path.name for path in cached("things", "key", build).iterdir()))
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENT_SANDBOX_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def start_builder():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    builder = subprocess.Popen([sys.executable, "-c", BUILDER], text=True, **pipes)
    assert builder.stdout.readline() == "starting\n"
    return builder


def test_of_two_processes_one_builds_and_both_get_the_whole(home):
    with start_builder() as first:
        assert first.stdout.readline() == "building\n"
        with start_builder() as second:
            assert first.communicate("\n")[0] == "first second\n"
            assert second.communicate()[0] == "first second\n"


def test_a_killed_build_leaves_no_entry_and_the_next_clears_its_remains(home):
    with start_builder() as killed:
        assert killed.stdout.readline() == "building\n"
        killed.kill()
    assert not (home / "things/key").exists()
    with start_builder() as again:
        assert again.communicate("\n")[0] == "building\nfirst second\n"
    assert {path.name for path in (home / "things").iterdir()} <= {"key", "key.lock", "key.json"}


def test_a_failed_build_leaves_nothing(home):
    with pytest.raises(ZeroDivisionError):
        cached("things", "key", lambda entry: ((entry / "a").touch(), 1 / 0))
    assert not [path for path in (home / "things").iterdir() if path.is_dir()]


def test_the_cache_is_private_whatever_the_umask(home):
    umask = os.umask(0)
    try:
        entry = cached("things", "key", lambda entry: None)
    finally:
        os.umask(umask)
    assert [path.stat().st_mode & 0o77 for path in (home, entry.parent)] == [0, 0]


def test_a_cache_that_others_can_write_is_refused(home):
    home.mkdir()
    home.chmod(0o777)
    with pytest.raises(InvalidArgumentError, match="Another user can write"):
        cached("things", "key", lambda entry: None)
