"""The supervisor cleans up after its host process. No guest starts here."""

import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from agent_sandbox._supervisor import procfs

# It runs each line of its input on the core loop, and prints that line's value.
HOST = """
import os, sys
if sys.argv[1] != "linux":
    import builtins, runpy
    builtins.__import__ = runpy.run_path(sys.argv[3])["importing"]
from agent_sandbox._bridge import run
from agent_sandbox._supervisor.client import new_private_folder, supervisor

def touch_at_exit(name):
    supervisor().add_cleanup_command(name, ["/bin/sh", "-c", f'touch "$MARKS/{name}"'])

def fork_a_reader():
    if os.fork() == 0:
        os.read(0, 1)
        os._exit(0)

async def evaluate(line):
    return eval(line)

for line in sys.stdin:
    print(run(evaluate(line)), flush=True)
"""
SLEEP = "supervisor().spawn(['sleep', '300'], new_private_folder())"


class Host:
    def __init__(self, home, marks, platform):
        elsewhere = Path(__file__).with_name("elsewhere.py")
        self.process = subprocess.Popen(
            [sys.executable, "-c", HOST, platform, marks, elsewhere],
            env=os.environ | {"AGENT_SANDBOX_HOME": str(home), "MARKS": str(marks)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.folder = Path(self.evaluate("supervisor().folder"))

    def evaluate(self, line):
        print(line, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, "the host process failed"
        return answer.strip()

    @property
    def supervisor_pid(self):
        return int(self.evaluate("supervisor()._connection._process.pid"))


@pytest.fixture
def home(tmp_path):
    home = tmp_path / "cache"
    home.mkdir(mode=0o700)
    return home


@pytest.fixture
def marks(tmp_path):
    """Each clean-up command that runs leaves a file here."""
    marks = tmp_path / "marks"
    marks.mkdir()
    return marks


@pytest.fixture
def start_host(home, marks):
    hosts = []

    def start(platform="linux"):
        hosts.append(Host(home, marks, platform))
        return hosts[-1]

    yield start
    for host in hosts:
        with host.process:
            host.process.kill()


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_one_supervisor_kills_the_processes_runs_the_commands_and_removes_the_folder(
    start_host, marks, eventually, ending
):
    host = start_host()
    host.evaluate("touch_at_exit('before')")
    host.evaluate(SLEEP)
    host.evaluate("touch_at_exit('after'), touch_at_exit('removed')")
    host.evaluate("supervisor().remove_cleanup_command('removed')")
    (supervisor_pid,) = procfs.children(host.process.pid)
    (sleeper,) = eventually(lambda: procfs.children(supervisor_pid))
    if ending == "exit":
        host.process.communicate()
    else:
        host.process.kill()
        eventually(lambda: has_ended(supervisor_pid))
    assert has_ended(sleeper)
    assert sorted(os.listdir(marks)) == ["after", "before"]
    assert not host.folder.exists()


@pytest.mark.parametrize("platform", ["linux", "darwin", "win32"])
def test_clean_up_commands_need_nothing_of_linuxs(start_host, marks, eventually, platform):
    host = start_host(platform)
    host.evaluate("os.environ.update(LARGE='x' * 100_000), touch_at_exit('ran')")
    start_host(platform)
    assert host.folder.exists()
    assert "_ctypes" not in Path(f"/proc/{host.supervisor_pid}/maps").read_text()
    host.process.kill()
    eventually(lambda: not host.folder.exists())
    assert os.listdir(marks) == ["ran"]


def test_a_forked_child_does_not_put_off_the_clean_up(start_host, marks, eventually):
    host = start_host()
    host.evaluate("touch_at_exit('ran'), fork_a_reader()")
    host.process.kill()
    eventually(lambda: not host.folder.exists())
    assert os.listdir(marks) == ["ran"]


def test_a_supervisor_that_replaces_a_killed_one_gets_its_commands(start_host, marks, eventually):
    host = start_host()
    host.evaluate("touch_at_exit('ran')")
    killed = host.supervisor_pid
    os.kill(killed, signal.SIGKILL)
    eventually(lambda: host.supervisor_pid != killed)
    assert host.folder.exists()
    host.process.kill()
    eventually(lambda: not host.folder.exists())
    assert os.listdir(marks) == ["ran"]


def test_a_deleted_folder_is_replaced_and_the_commands_still_wait_for_the_end(start_host, marks):
    host = start_host()
    host.evaluate("touch_at_exit('ran')")
    host.folder.rmdir()
    folder = Path(host.evaluate("new_private_folder()"))
    assert (folder.is_dir(), os.listdir(marks)) == (True, [])
    host.process.communicate()
    assert (folder.parent.exists(), os.listdir(marks)) == (False, ["ran"])


def test_the_sweep_takes_only_dead_folders_of_either_convention(start_host, home):
    for section in ("run", "owners"):
        (home / section).mkdir(mode=0o700)
        (home / section / "live").mkdir()
        (home / section / "dead").mkdir()
    (home / "owners/dead.lock").touch()
    (home / "run/temporary-file").touch()
    live_fd = os.open(home / "run/live", os.O_RDONLY)
    try:
        fcntl.flock(live_fd, fcntl.LOCK_EX)
        with FileLock(home / "owners/live.lock"):
            host = start_host()
    finally:
        os.close(live_fd)
    assert set(os.listdir(home / "run")) == {"live", "temporary-file", host.folder.name}
    assert (home / "owners/live").exists()
    assert list(home.glob("owners/dead*")) == []


def test_the_supervisor_imports_only_the_standard_library_and_the_codec():
    from agent_sandbox._supervisor.client import _BOOTSTRAP

    imports = _BOOTSTRAP.removesuffix("main()") + "import agent_sandbox._supervisor.processes"
    argv = [sys.executable, "-I", "-S", "-c", f"{imports}; print(*sys.modules)"]
    modules = subprocess.check_output(argv, text=True).split()
    ours = {name for name in modules if name.partition(".")[0] not in sys.stdlib_module_names}
    assert {name for name in ours if "._supervisor" not in name} == {
        "__main__",
        "agent_sandbox",
        "agent_sandbox._protocol",
        "agent_sandbox._protocol.codec",
    }
