"""Finds what sandboxes have left behind. The soak and the fault tests share it."""

import ctypes
import gc
import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from agent_sandbox._supervisor import procfs

_PR_SET_CHILD_SUBREAPER = 36
# These are the names that runsc and the jailer would use. Other programs make cgroups too.
_OUR_CGROUPS = re.compile(r"sandbox|firecracker|runsc.*")


class Leaks:
    """Compares this process, its descendants and some folders with how they were at first."""

    def __init__(self, *folders: Path, cgroups: Path = Path("/sys/fs/cgroup")) -> None:
        self._folders = folders
        self._cgroups = cgroups
        self._before = self._inventory()

    def found(self, seconds: float = 300) -> list[str]:
        """Cleaning up goes on in the background, so it has that long to finish."""
        deadline = time.monotonic() + seconds
        while True:
            new = self._inventory() - self._before
            if not new or time.monotonic() >= deadline:
                return sorted(new.elements())
            gc.collect()
            time.sleep(0.05)

    def _inventory(self) -> Counter[str]:
        me = os.getpid()
        found = Counter(f"descriptor: {target}" for target in descriptors(me))
        for supervisor in supervisors():
            found.update(
                f"descriptor of a supervisor: {target}" for target in descriptors(supervisor)
            )
        found.update(_processes(me))
        for mount in Path("/proc/self/mountinfo").read_text().splitlines():
            if any(str(folder) in mount for folder in self._folders):
                found[f"mount: {mount.split()[4]}"] += 1
        for parent, groups, _ in os.walk(self._cgroups):
            found.update(f"cgroup: {parent}/{g}" for g in groups if _OUR_CGROUPS.fullmatch(g))
        for folder in self._folders:
            for parent, folders, files in os.walk(folder):
                found.update(f"file: {parent}/{name}" for name in (*folders, *files))
        return found


def descriptors(pid: int) -> list[str]:
    """Return what each one leads to. Sockets and pipes are counted, so their inodes are dropped."""
    targets = []
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                targets.append(re.sub(r":\[\d+\]$", "", os.readlink(f"/proc/{pid}/fd/{fd}")))
    return targets


def supervisors() -> list[int]:
    return [pid for pid in procfs.children(os.getpid()) if "_supervisor.main" in command(pid)]


def command(pid: int) -> str:
    """Empty for a process that has ended."""
    try:
        return Path(f"/proc/{pid}/cmdline").read_text(errors="replace").replace("\0", " ")
    except OSError:
        return ""


@contextmanager
def adopting_orphans() -> Iterator[None]:
    """Within this, what outlives a killed process is still our descendant, and so is found."""
    earlier = set(procfs.children(os.getpid()))
    _set_subreaper(True)
    try:
        yield
    finally:
        _set_subreaper(False)
        for pid in set(procfs.children(os.getpid())) - earlier - set(supervisors()):
            with suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)


def _set_subreaper(on: bool) -> None:
    arguments = map(ctypes.c_ulong, (on, 0, 0, 0))
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, *arguments):
        raise OSError(ctypes.get_errno(), "prctl failed")


def _has_ended(pid: int) -> bool:
    """An empty command line would not show that: it is empty during an `exec` too."""
    try:
        state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1]
    except OSError:
        return True
    return state in (b"Z", b"X") and len(procfs.threads(pid)) <= 1


def _processes(me: int) -> Iterator[str]:
    """Our children and theirs. What lies deeper is theirs, or moves up when they end."""
    for child in procfs.children(me):
        # An orphan that has ended is no leak: without us, init would have reaped it.
        if not _has_ended(child):
            for pid in (child, *procfs.children(child)):
                yield f"process: {pid} {command(pid)[:60]}"
