"""Starts, reaps and kills the code's processes."""

import asyncio
import fcntl
import itertools
import os
import resource
import signal
import subprocess
import termios
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from .layout import ENVIRONMENT, PRIVILEGED, USER_ID

# Each call marks its processes with a value of RLIMIT_RSS. No kernel enforces that limit, and it
# is inherited through fork, exec and setsid, so it finds even a daemon that the call started.
_marks = itertools.count(1 << 50, 1024)
# A kernel that is shared counts the whole host's kills, and a container's in its cgroup.
_KILL_COUNTERS = (
    ("/proc/vmstat",)
    if PRIVILEGED
    else ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")
)


def new_mark() -> int:
    return next(_marks)


def set_mark(pid: int, mark: int) -> None:
    with suppress(OSError, ValueError):  # the process is gone, or lowered its own hard limit
        resource.prlimit(pid, resource.RLIMIT_RSS, (mark, resource.RLIM_INFINITY))


@dataclass(frozen=True)
class Child:
    pid: int
    exited: asyncio.Future[int]
    """The exit code, or minus the signal that ended it."""

    def signal(self, number: int) -> None:
        if not self.exited.done():
            _signal(self.pid, number)


class Processes:
    def __init__(self) -> None:
        self.environment = dict(ENVIRONMENT)
        self.hidden_interpreters: dict[str, str] = {}
        """Where to find those that `allow_programs` has taken from their usual place."""
        self._children: dict[int, Child] = {}
        self._ended_for_memory = self._memory_kills_seen = 0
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
    ) -> Child:
        def in_the_child() -> None:
            set_mark(0, mark)
            if takes_terminal:
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)

        process = subprocess.Popen(
            argv,
            executable=self.hidden_interpreters.get(argv[0]) if is_interpreter else None,
            cwd=cwd,
            env=self.environment | dict(env or {}),
            stdin=stdio[0],
            stdout=stdio[1],
            stderr=stdio[2],
            user=USER_ID,
            group=USER_ID,
            extra_groups=[] if PRIVILEGED else None,
            start_new_session=True,
            preexec_fn=in_the_child,
        )
        process.returncode = 0  # `_reap` collects every child, so Popen must not try to
        child = Child(process.pid, asyncio.get_running_loop().create_future())
        self._children[child.pid] = child
        return child

    def limit(self, max_processes: int | None) -> None:
        if max_processes is None:  # a cgroup holds it, and ours would count the host's user too
            return
        if not PRIVILEGED:
            max_processes += 1  # this program counts as one of the user's
        for pid in (0, *self._children):
            resource.prlimit(pid, resource.RLIMIT_NPROC, (max_processes, max_processes))

    async def kill_marked(self, mark: int, *, spare: int | None = None) -> None:
        """End every process of one call, parents first.

        Each is barred from forking first, or a fork bomb would outrun us. Stopping them would do
        that too, but the kernel then hangs up on the rest of their process group.
        """
        doomed: set[int] = set()
        while found := {pid for pid in _marked(mark) if pid != spare} - doomed:
            for pid in found:
                with suppress(OSError):
                    resource.prlimit(pid, resource.RLIMIT_NPROC, (0, 0))
            doomed |= found
        for pid in sorted(doomed):
            _signal(pid, signal.SIGKILL)
        for _ in range(100):
            if not (doomed := {pid for pid in doomed if _resident_pages(pid)}):
                break
            await asyncio.sleep(0.005)

    def kill_largest(self) -> None:
        """Stand in for the out-of-memory killer, in a kernel that has none."""
        if largest := max(_pids(), key=_resident_pages, default=None):
            self._ended_for_memory += 1
            _signal(largest, signal.SIGKILL)

    def memory_ran_out(self) -> bool:
        """Whether a process has been killed for memory since this was last asked."""
        kills = self._ended_for_memory
        for path in _KILL_COUNTERS:
            with suppress(OSError), open(path) as lines:
                kills += sum(int(line.split()[1]) for line in lines if line.startswith("oom_kill "))
        seen, self._memory_kills_seen = self._memory_kills_seen, kills
        return kills > seen

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if child := self._children.pop(ended[0], None):
                    child.exited.set_result(os.waitstatus_to_exitcode(ended[1]))


def signal_session(session: int | None, number: int) -> None:
    for pid in _pids():
        with suppress(OSError):
            if os.getsid(pid) == session:
                os.kill(pid, number)


def are_the_only_threads(pids: set[int]) -> bool:
    try:
        return all(pid in pids and len(os.listdir(f"/proc/{pid}/task")) == 1 for pid in _pids())
    except OSError:
        return False


def _pids() -> Iterator[int]:
    return (int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1")


def _marked(mark: int) -> Iterator[int]:
    for pid in _pids():
        with suppress(OSError):
            if resource.prlimit(pid, resource.RLIMIT_RSS)[0] == mark:
                yield pid


def _resident_pages(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/statm", "rb", buffering=0) as figures:
            return int(figures.read(128).split()[1])
    except (OSError, IndexError):
        return 0


def _signal(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)
