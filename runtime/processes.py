"""Starts, reaps and kills the code's processes."""

import asyncio
import errno
import fcntl
import itertools
import os
import pwd
import re
import resource
import signal
import subprocess
import termios
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from .layout import ENVIRONMENT, PRIVILEGED, USER_ID
from .spawner.client import Launch, Spawner, SpawnerDied

# Each call marks its processes with a value of RLIMIT_RSS. No kernel enforces that limit, and it
# is inherited through fork, exec and setsid, so it finds even a daemon that the call started.
_marks = itertools.count(1 << 50, 1024)
# On a shared kernel /proc/vmstat counts the whole host's kills, so the cgroup's count is used.
_OOM_KILL_COUNTERS = (
    ("/proc/vmstat",)
    if PRIVILEGED
    else ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")
)
_OOM_KILLS = re.compile(rb"(?m)^oom_kill (\d+)")
_COUNTERS_BYTES = 16384
# multiprocessing and joblib leave this process behind, to wait for the interpreter's end.
_RESOURCE_TRACKER = b".resource_tracker import main"
# The guest program and its spawners.
_own_pids = {1}
# A sandbox that runs fewer commands would not win back the spawner's start and its memory.
_EXECS_BEFORE_SPAWNER = 3


def new_mark() -> int:
    return next(_marks)


def set_mark(pid: int, mark: int) -> None:
    # The process may be gone, or may have lowered its own hard limit.
    with suppress(OSError, ValueError):
        resource.prlimit(pid, resource.RLIMIT_RSS, (mark, resource.RLIM_INFINITY))


class Child(NamedTuple):
    pid: int
    exited: asyncio.Future[int]
    """The exit code, or minus the signal that ended it."""

    def signal(self, number: int) -> None:
        if not self.exited.done():
            _signal(self.pid, number)


class Processes:
    def __init__(self, *, forks_slowly: bool) -> None:
        self._forks_slowly = forks_slowly
        self._spawner: Spawner | None = None
        self._exec_count = 0
        self._soft_limit: int | None = None
        self.environment = dict(ENVIRONMENT)
        self.hidden_interpreters: dict[str, str] = {}
        """The new path of each interpreter that `allow_programs` has hidden."""
        self._children: dict[int, Child] = {}
        self._own_memory_kills = 0
        self._memory_kills_seen = 0
        self._kill_counters = [
            os.open(path, os.O_RDONLY) for path in _OOM_KILL_COUNTERS if os.access(path, os.R_OK)
        ]
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    def start(
        self,
        argv: Sequence[str],
        *,
        cwd: str,
        mark: int,
        env: Mapping[str, str] | None = None,
        stdio: tuple[int, int, int] = (subprocess.DEVNULL,) * 3,
        is_interpreter: bool = True,
        takes_terminal: bool = False,
        user: pwd.struct_passwd | None = None,
        is_waited_for: bool = False,
    ) -> Child:
        """`user` is another one than the code's own. `is_waited_for` marks an `exec`."""
        variables = self.environment | dict(env or {})
        if user is not None:
            variables |= _variables_of(user, variables["PATH"])
        executable = self.hidden_interpreters.get(argv[0]) if is_interpreter else None
        if is_waited_for and self._forks_slowly and user is None and not takes_terminal:
            pid = self._spawn(Launch(list(argv), executable, cwd, variables, mark), stdio)
            # After a failure, the usual way finds out what is wrong.
            if pid is not None:
                return self.adopt(pid)
        # Python code in the child copies many pages, so only a terminal has any.
        with _marking_children(mark):
            process = subprocess.Popen(
                argv,
                executable=executable,
                cwd=cwd,
                env=variables,
                stdin=stdio[0],
                stdout=stdio[1],
                stderr=stdio[2],
                start_new_session=True,
                preexec_fn=_take_terminal if takes_terminal else None,
                **_identity_options(user),
            )
        process.returncode = 0  # `_reap` waits for every child, so Popen must not.
        return self.adopt(process.pid)

    def adopt(self, pid: int) -> Child:
        """Have the end of a child that has just been started reported."""
        self._children[pid] = Child(pid, asyncio.get_running_loop().create_future())
        return self._children[pid]

    def limit(self, max_processes: int | None, *, is_soft: bool = False) -> None:
        """The code could raise a soft limit, so `harden_limit` must come before any of it runs."""
        if max_processes is None:
            # A cgroup enforces the limit. RLIMIT_NPROC would count the host user's processes too.
            return
        # Without privileges, this program is one of the user's processes.
        soft = max_processes if PRIVILEGED else max_processes + 1
        hard = resource.getrlimit(resource.RLIMIT_NPROC)[1] if is_soft else soft
        for pid in (0, *self._children):
            resource.prlimit(pid, resource.RLIMIT_NPROC, (soft, hard))
        self._soft_limit = max_processes if is_soft else None

    def harden_limit(self) -> None:
        if self._soft_limit is not None:
            self.limit(self._soft_limit)

    async def kill_marked(self, mark: int, *, except_pid: int | None = None) -> None:
        """End every process of one call, parents first.

        Each is barred from forking first, or a fork bomb would outrun us. Stopping them would do
        that too, but the kernel then hangs up on the rest of their process group.
        """
        targets: set[int] = set()
        while True:
            found = {pid for pid in _marked(mark) if pid != except_pid} - targets
            if not found:
                break
            for pid in found:
                with suppress(OSError):
                    resource.prlimit(pid, resource.RLIMIT_NPROC, (0, 0))
            targets |= found
        for pid in sorted(targets):
            _signal(pid, signal.SIGKILL)
        for _ in range(100):
            targets = {pid for pid in targets if _resident_pages(pid)}
            if not targets:
                break
            await asyncio.sleep(0.005)

    def kill_largest(self) -> None:
        """Stand in for the out-of-memory killer, in a kernel that has none."""
        largest = max(code_pids(), key=_resident_pages, default=None)
        if largest is not None:
            self._own_memory_kills += 1
            _signal(largest, signal.SIGKILL)

    def memory_ran_out(self) -> bool:
        """Whether a process has been killed for memory since this was last asked."""
        kills = self._own_memory_kills
        for fd in self._kill_counters:
            if counted := _OOM_KILLS.search(os.pread(fd, _COUNTERS_BYTES, 0)):
                kills += int(counted[1])
        has_new_kills = kills > self._memory_kills_seen
        self._memory_kills_seen = kills
        return has_new_kills

    def _spawn(self, launch: Launch, stdio: tuple[int, int, int]) -> int | None:
        """Returns the process id, or None if no spawner has started the command."""
        self._exec_count += 1
        if self._spawner is None or self._spawner.has_ended:
            self._start_spawner_if_due()
            return None
        try:
            return self._spawner.spawn(launch, stdio)
        except SpawnerDied:
            for pid in _marked(launch.mark):
                _signal(pid, signal.SIGKILL)
            raise OSError(errno.EINTR, "it was killed as it started") from None

    def _start_spawner_if_due(self) -> None:
        has_failed = self._spawner is not None and not self._spawner.has_started
        if self._exec_count > _EXECS_BEFORE_SPAWNER and not has_failed:
            with suppress(OSError):
                self._spawner = Spawner(self._note_exit)
                _own_pids.add(self._spawner.pid)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if pid == 0:
                    return
                self._note_exit(pid, status)

    def _note_exit(self, pid: int, status: int) -> None:
        _own_pids.discard(pid)
        child = self._children.pop(pid, None)
        if child is not None:
            child.exited.set_result(os.waitstatus_to_exitcode(status))


@contextmanager
def _marking_children(mark: int) -> Iterator[None]:
    """A child inherits the mark that this program has as it forks."""
    own_limits = resource.getrlimit(resource.RLIMIT_RSS)
    set_mark(0, mark)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_RSS, own_limits)


def _take_terminal() -> None:
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def _identity_options(user: pwd.struct_passwd | None) -> dict[str, Any]:
    """Popen uses vfork, which copies no pages, only if it has no user to switch to."""
    if user is None and not PRIVILEGED:
        return {}
    return {
        "user": USER_ID if user is None else user.pw_uid,
        "group": USER_ID if user is None else user.pw_gid,
        "extra_groups": [] if PRIVILEGED else None,
    }


def _variables_of(user: pwd.struct_passwd, path: str) -> dict[str, str]:
    return {
        "HOME": user.pw_dir,
        "USER": user.pw_name,
        "LOGNAME": user.pw_name,
        "PATH": f"{path}:/usr/local/sbin:/usr/sbin:/sbin",
        # The code's own user could not remove what another one left in these.
        "XDG_CACHE_HOME": "",
        "XDG_CONFIG_HOME": "",
        "NPM_CONFIG_CACHE": f"{user.pw_dir}/.npm",
    }


def signal_session(session_id: int | None, number: int) -> None:
    for pid in code_pids():
        with suppress(OSError):
            if os.getsid(pid) == session_id:
                os.kill(pid, number)


def are_the_only_threads(pids: set[int]) -> bool:
    """Whether the code has no other process than these, and each of them has one thread."""
    try:
        return all(pid in pids and len(os.listdir(f"/proc/{pid}/task")) == 1 for pid in code_pids())
    except OSError:
        return False


def has_other_processes(pids: set[int]) -> bool:
    """Whether the code has a living process besides these, and besides Python's own helpers."""
    for pid in set(code_pids()) - pids:
        with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
            if _resident_pages(pid) and _RESOURCE_TRACKER not in file.read():
                return True
    return False


def code_pids() -> Iterator[int]:
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    return (pid for pid in pids if pid not in _own_pids)


def _marked(mark: int) -> Iterator[int]:
    for pid in code_pids():
        with suppress(OSError):
            if resource.prlimit(pid, resource.RLIMIT_RSS)[0] == mark:
                yield pid


def _resident_pages(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/statm", "rb", buffering=0) as statm:
            return int(statm.read(128).split()[1])
    except (OSError, IndexError):
        return 0


def _signal(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)
