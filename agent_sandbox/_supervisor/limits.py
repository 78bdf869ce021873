"""Holds a guest's memory and CPU from outside, where no kernel does."""

import os
import random
import signal
import time
from contextlib import suppress
from typing import Literal

from . import procfs

SLOW_TICK = 0.1
FAST_TICK = 0.01
_MIB = 1024 * 1024
_LEAST_OVERSHOOT = 256 * _MIB
_RELIEF_SECONDS = 0.3
_LONGEST_EXCESS_SECONDS = 5.0
_CPU_BURST_SECONDS = 0.25
_CPU_SLACK = 0.25

Verdict = Literal["fine", "relieve", "kill"]


class MemoryLimit:
    """Over the limit, the guest is asked to end a process; far over, or for long, it is ended."""

    def __init__(self, limit_mb: int) -> None:
        self._limit = limit_mb * _MIB
        self._ceiling = self._limit + max(_LEAST_OVERSHOOT, self._limit // 4)
        self._over_since: float | None = None
        self._last_asked = 0.0

    @property
    def is_exceeded(self) -> bool:
        return self._over_since is not None

    def check(self, now: float, used: int, overhead: int = 0) -> Verdict:
        if used + overhead > self._ceiling:
            return "kill"
        if used <= self._limit:
            self._over_since = None
            return "fine"
        self._over_since = self._over_since or now
        if now - self._over_since > _LONGEST_EXCESS_SECONDS:
            return "kill"
        if now - self._last_asked < _RELIEF_SECONDS:  # freed pages take a moment to be returned
            return "fine"
        self._last_asked = now
        return "relieve"


class CpuLimit:
    """Pins a guest to its number of CPUs, but only while it tries to use more.

    On a single CPU each system call into gVisor costs ten times as much, and guests that were
    always pinned would queue for one CPU while others stood idle.
    """

    def __init__(self, root: int, kernel: int, cpus: int, now: float) -> None:
        self._root, self._kernel, self._cpus = root, kernel, cpus
        self._allowed = sorted(os.sched_getaffinity(0))
        self._used = {pid: procfs.cpu_seconds(pid) for pid in procfs.family(root)}
        self._checked = now
        self._credit = _CPU_BURST_SECONDS
        self._pinned_to: list[int] | None = None

    def check(self, now: float) -> None:
        if self._cpus >= len(self._allowed):
            return
        before = self._used
        self._used = {pid: procfs.cpu_seconds(pid) for pid in procfs.family(self._root)}
        spent_by = {pid: max(0.0, used - before.get(pid, 0.0)) for pid, used in self._used.items()}
        # The kernel spins while it waits for the code, so the two are not added up.
        spent = max(spent_by.pop(self._kernel, 0.0), sum(spent_by.values()))
        earned = (self._cpus + (-_CPU_SLACK if self.pinned else _CPU_SLACK)) * min(
            now - self._checked, 2 * SLOW_TICK
        )
        self._credit = max(
            -_CPU_BURST_SECONDS, min(_CPU_BURST_SECONDS, self._credit + earned - spent)
        )
        self._checked = now
        if self._credit < 0 and self._pinned_to is None:
            self._pinned_to = random.sample(self._allowed, self._cpus)
        elif self._credit >= _CPU_BURST_SECONDS and self._pinned_to is not None:
            self._pinned_to = None
            self._set_affinity(self._allowed)
        if self._pinned_to is not None:
            self._set_affinity(self._pinned_to)  # again each time, for threads that are new

    @property
    def pinned(self) -> bool:
        return self._pinned_to is not None

    def _set_affinity(self, cpus: list[int]) -> None:
        for pid in self._used:
            for thread in procfs.threads(pid):
                with suppress(OSError):
                    os.sched_setaffinity(thread, cpus)


class Limits:
    """For a kernel in user space, whose guest's memory is one file."""

    def __init__(self, root: int, memory_file: str, memory_mb: int, cpus: int, now: float) -> None:
        for self._kernel in procfs.children(root):
            if (file := procfs.open_memory_file(self._kernel, memory_file)) is not None:
                break
        else:
            raise OSError(f"no process of the guest holds a file named {memory_file}")
        self._file, self._memory = file, MemoryLimit(memory_mb)
        self.vital = [pid for pid in procfs.children(root) if pid != self._kernel]
        """Its file server."""
        self._cpu = CpuLimit(root, self._kernel, cpus, now)
        self._kernel_cpu = 0.0
        self.busy = True

    def slow_tick(self, now: float) -> None:
        # The kernel keeps time for as long as any of the guest's code runs.
        before, self._kernel_cpu = self._kernel_cpu, procfs.cpu_seconds(self._kernel)
        was_busy, self.busy = self.busy, self._kernel_cpu != before or self._memory.is_exceeded
        if self.busy or was_busy or self._cpu.pinned:
            self._cpu.check(now)

    def fast_tick(self, now: float) -> Verdict:
        if not self.busy:
            return "fine"
        used = os.fstat(self._file).st_blocks * 512
        # The kernel's own heap grows with the guest's files, pipes and sockets.
        return self._memory.check(now, used, procfs.private_bytes(self._kernel))

    def set_frozen(self, frozen: bool) -> None:
        self.busy = True
        with suppress(OSError):
            os.kill(self._kernel, signal.SIGSTOP if frozen else signal.SIGCONT)

    def close(self) -> None:
        os.close(self._file)


class ProcessLimits:
    """For a guest of the host's own processes: their memory, and the files in its tmpfs folders."""

    def __init__(self, root: int, folders: list[str], memory_mb: int, now: float) -> None:
        if len(children := procfs.children(root)) != 1:
            raise OSError("the guest has no first process")
        self._init, self._limit = children[0], memory_mb * _MIB
        self._folders = [os.open(f"/proc/{self._init}/root{path}", os.O_PATH) for path in folders]
        self._memory = MemoryLimit(memory_mb)
        self.vital: list[int] = []
        self._cpu: dict[int, float] = {}
        self._next_look, self._over = now, False
        self.busy = True

    def slow_tick(self, now: float) -> None:
        before = self._cpu
        self._cpu = {pid: procfs.cpu_seconds(pid) for pid in procfs.family(self._init)}
        self.busy = self._over or self._cpu != before

    def fast_tick(self, now: float) -> Verdict:
        if not self.busy or now < self._next_look:
            return "fine"
        started, family = time.process_time(), procfs.family(self._init)
        disks = map(os.fstatvfs, self._folders)
        files = sum((disk.f_blocks - disk.f_bfree) * disk.f_frsize for disk in disks)
        # The quick figure counts a page once for each forked process that shares it.
        if (used := files + sum(map(procfs.unbacked_bytes, family))) > self._limit:
            used = files + sum(map(procfs.share_of_unbacked_bytes, family))
        self._over = used > self._limit
        # A guest of many processes must not take all of the time that the others need.
        self._next_look = now + min(SLOW_TICK, 4 * (time.process_time() - started))
        return self._memory.check(now, used)

    def close(self) -> None:
        for folder in self._folders:
            os.close(folder)


KINDS: dict[str, type[Limits | ProcessLimits]] = {"kernel": Limits, "processes": ProcessLimits}
