"""A host process with a low limit on open files, or one that has reached its limit."""

import errno
import os

import pytest

from agent_sandbox import FileError
from agent_sandbox._cache.cache import cached, check

LIMIT = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, ({0}, {0}))\n"


@pytest.mark.only_on("gvisor")
def test_too_low_a_limit_is_named_and_the_snapshot_is_kept(own_cache, run_owner):
    home = own_cache()
    snapshots = list(home.glob("snapshots/*"))
    code = LIMIT.format(256) + "Sandbox(**small).run_code('1')"
    error = run_owner(code, home, status=1).stderr.splitlines()[-1]
    assert "hard limit is 256" in error and "ulimit -n" in error
    assert snapshots and list(home.glob("snapshots/*")) == snapshots


@pytest.mark.slow
@pytest.mark.only_on("gvisor")
def test_under_the_lowest_limit_a_guest_reads_more_files_than_that(own_cache, run_owner):
    guest = "import glob; sum(bool(open(p).name) for p in glob.glob('/usr/**/*.py*', recursive=True)) > 1024"
    code = LIMIT.format(1024) + f"print(Sandbox(**small).run_code({guest!r}).text)"
    assert run_owner(code, own_cache()).stdout == "True\n"


@pytest.mark.slow
@pytest.mark.only_on("gvisor")
def test_each_operation_names_the_limit_and_harms_nothing(own_cache, run_owner, tmp_path):
    code = f"""
import errno, resource
def with_spare_files(count, operation):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, limits[1]))
    held = []
    try:
        while True:
            held.append(os.dup(0))
    except OSError:
        for _ in range(count):
            os.close(held.pop())
    try:
        operation()
        return True
    except FileError as error:
        assert error.errno == errno.EMFILE and "may have 100 open" in str(error), error
        assert "AGENT_SANDBOX_HOME" not in str(error), error
        return False
    finally:
        for fd in held:
            os.close(fd)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

def start():
    with Sandbox(**small, inputs={{"a": b"1"}}) as other:
        assert other.run_code("1").ok

with Sandbox(**small) as sandbox:
    sandbox.run_code("x = 0")
    for operation in (lambda: sandbox.fork().close(), lambda: sandbox.save({str(tmp_path / "save")!r}), start):
        spare = 0
        while not with_spare_files(spare, operation):
            assert sandbox.run_code("x += 1").ok
            spare += 1
        print(spare > 0)
"""
    done = run_owner(code, own_cache())
    assert (done.stdout.split(), done.stderr) == (["True"] * 3, "")


def test_an_entry_that_cannot_be_checked_is_not_taken_for_damaged(tmp_path, monkeypatch):
    def scandir(_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setenv("AGENT_SANDBOX_HOME", str(tmp_path / "cache"))
    entry = cached("programs", "key", lambda entry: (entry / "file").touch())
    with monkeypatch.context() as patch, pytest.raises(FileError, match="ulimit -n"):
        patch.setattr(os, "scandir", scandir)
        check([entry])
    assert (entry / "file").exists()
