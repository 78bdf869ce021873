"""Enforces a guest's memory and CPU limits from outside, where no kernel does.

A slow tick finds out whether a guest is busy. A fast tick reads the memory of one that is.
"""

import os
import random
import signal
import time
from contextlib import suppress
from typing import Literal

from agent_sandbox._supervisor import procfs
from agent_sandbox._supervisor.messages import EnforceKernelLimits

SLOW_TICK_SECONDS = 0.1
FAST_TICK_SECONDS = 0.01
_MIB = 1024 * 1024
_MIN_OVERSHOOT_BYTES = 256 * _MIB
# Freed pages take a moment to be returned, so a guest is not warned again at once.
_SECONDS_BETWEEN_WARNINGS = 0.3
_MAX_EXCESS_SECONDS = 5.0
_CPU_BURST_SECONDS = 0.25
_CPU_SLACK = 0.25
# One process of the guest takes up to this many processes and threads of the host.
_TASKS_PER_PROCESS = 4

MemoryAction = Literal["none", "warn", "kill"]


class MemoryLimit:
    """A guest over the limit is warned to end a process. Far over, or for long, it is killed."""

    def __init__(self, limit_mb: int) -> None:
        self.limit_bytes = limit_mb * _MIB
        self._kill_bytes = self.limit_bytes + max(_MIN_OVERSHOOT_BYTES, self.limit_bytes // 4)
        self._over_since: float | None = None
        self._last_warning = 0.0

    @property
    def is_exceeded(self) -> bool:
        return self._over_since is not None

    def check(self, now: float, used: int, overhead: int = 0) -> MemoryAction:
        if used + overhead > self._kill_bytes:
            return "kill"
        if used <= self.limit_bytes:
            self._over_since = None
            return "none"
        if self._over_since is None:
            self._over_since = now
        if now - self._over_since > _MAX_EXCESS_SECONDS:
            return "kill"
        if now - self._last_warning < _SECONDS_BETWEEN_WARNINGS:
            return "none"
        self._last_warning = now
        return "warn"


class CpuLimit:
    """Pins a guest to its number of CPUs, but only while it tries to use more.

    On a single CPU each system call into gVisor costs ten times as much, and guests that were
    always pinned would queue for one CPU while others stood idle.
    """

    def __init__(self, root_pid: int, kernel_pid: int, cpus: int, now: float) -> None:
        self._root_pid = root_pid
        self._kernel_pid = kernel_pid
        self._cpus = cpus
        self._allowed_cpus = sorted(os.sched_getaffinity(0))
        self._cpu_seconds = _cpu_seconds_by_pid(root_pid)
        self._last_check = now
        self._credit = _CPU_BURST_SECONDS
        self._pinned_to: list[int] | None = None

    @property
    def is_pinned(self) -> bool:
        return self._pinned_to is not None

    def check(self, now: float) -> None:
        if self._cpus >= len(self._allowed_cpus):
            return
        self._update_credit(now)
        if self._credit < 0 and self._pinned_to is None:
            self._pinned_to = random.sample(self._allowed_cpus, self._cpus)
        elif self._credit >= _CPU_BURST_SECONDS and self._pinned_to is not None:
            self._pinned_to = None
            self._set_affinity(self._allowed_cpus)
        if self._pinned_to is not None:
            self._set_affinity(self._pinned_to)  # This is repeated for the sake of new threads.

    def _update_credit(self, now: float) -> None:
        before = self._cpu_seconds
        self._cpu_seconds = _cpu_seconds_by_pid(self._root_pid)
        spent_by_pid = {
            pid: max(0.0, seconds - before.get(pid, 0.0))
            for pid, seconds in self._cpu_seconds.items()
        }
        spent_by_kernel = spent_by_pid.pop(self._kernel_pid, 0.0)
        # The kernel spins while it waits for the code, so the two are not added up.
        spent = max(spent_by_kernel, sum(spent_by_pid.values()))
        slack = -_CPU_SLACK if self.is_pinned else _CPU_SLACK
        elapsed = min(now - self._last_check, 2 * SLOW_TICK_SECONDS)
        credit = self._credit + (self._cpus + slack) * elapsed - spent
        self._credit = max(-_CPU_BURST_SECONDS, min(_CPU_BURST_SECONDS, credit))
        self._last_check = now

    def _set_affinity(self, cpus: list[int]) -> None:
        for pid in self._cpu_seconds:
            for thread in procfs.threads(pid):
                with suppress(OSError):
                    os.sched_setaffinity(thread, cpus)


class KernelLimits:
    """The limits of a guest with a kernel in user space, which keeps its memory in one file."""

    def __init__(self, root_pid: int, limits: EnforceKernelLimits, now: float) -> None:
        self._kernel_pid, self._memory_fd = _find_kernel(root_pid, limits.memory_file)
        self._max_processes = limits.max_processes
        self.essential_pids = [pid for pid in procfs.children(root_pid) if pid != self._kernel_pid]
        """The kernel's file server, without which the guest is broken."""
        self.is_busy = True
        self._memory = MemoryLimit(limits.memory_mb)
        self._cpu = CpuLimit(root_pid, self._kernel_pid, limits.cpus, now)
        self._kernel_cpu_seconds = 0.0

    def slow_tick(self, now: float) -> None:
        # The kernel's timer takes CPU time for as long as any of the guest's code runs.
        before = self._kernel_cpu_seconds
        self._kernel_cpu_seconds = procfs.cpu_seconds(self._kernel_pid)
        was_busy = self.is_busy
        self.is_busy = self._kernel_cpu_seconds != before or self._memory.is_exceeded
        if self.is_busy or was_busy or self._cpu.is_pinned:
            self._cpu.check(now)

    def fast_tick(self, now: float) -> MemoryAction:
        if not self.is_busy:
            return "none"
        used = os.fstat(self._memory_fd).st_blocks * 512
        # The kernel's own heap grows with the guest's files, pipes and sockets.
        return self._memory.check(now, used, procfs.private_bytes(self._kernel_pid))

    def violation(self) -> str | None:
        """Why the guest must end, if it must."""
        if self._max_processes is None or not self.is_busy:
            return None
        family = procfs.family(self._kernel_pid)
        if (
            sum(len(procfs.threads(pid)) for pid in family)
            > _TASKS_PER_PROCESS * self._max_processes
        ):
            return "it started too many processes"
        return None

    def set_frozen(self, frozen: bool) -> None:
        self.is_busy = True
        with suppress(OSError):
            os.kill(self._kernel_pid, signal.SIGSTOP if frozen else signal.SIGCONT)

    def close(self) -> None:
        os.close(self._memory_fd)


class ProcessLimits:
    """The memory limit of a guest on the host's kernel. The files in its tmpfs folders count."""

    def __init__(self, root_pid: int, folders: list[str], memory_mb: int, now: float) -> None:
        children = procfs.children(root_pid)
        if len(children) != 1:
            raise OSError("the guest has no first process")
        self.is_busy = True
        self._init_pid = children[0]
        guest_root = f"/proc/{self._init_pid}/root"
        self._folder_fds = [os.open(guest_root + folder, os.O_PATH) for folder in folders]
        self._memory = MemoryLimit(memory_mb)
        self._cpu_seconds: dict[int, float] = {}
        self._next_check = now
        self._is_over = False

    def slow_tick(self, now: float) -> None:
        before = self._cpu_seconds
        self._cpu_seconds = _cpu_seconds_by_pid(self._init_pid)
        self.is_busy = self._is_over or self._cpu_seconds != before

    def fast_tick(self, now: float) -> MemoryAction:
        if not self.is_busy or now < self._next_check:
            return "none"
        started = time.process_time()
        used = self._used_bytes()
        self._is_over = used > self._memory.limit_bytes
        # Measuring a guest of many processes must not take the time that other guests need.
        cost = time.process_time() - started
        self._next_check = now + min(SLOW_TICK_SECONDS, 4 * cost)
        return self._memory.check(now, used)

    def close(self) -> None:
        for fd in self._folder_fds:
            os.close(fd)

    def _used_bytes(self) -> int:
        pids = procfs.family(self._init_pid)
        disks = map(os.fstatvfs, self._folder_fds)
        file_bytes = sum((disk.f_blocks - disk.f_bfree) * disk.f_frsize for disk in disks)
        # The quick figure counts a page once for each forked process that shares it.
        upper_bound = file_bytes + sum(map(procfs.unbacked_bytes, pids))
        if upper_bound <= self._memory.limit_bytes:
            return upper_bound
        return file_bytes + sum(map(procfs.share_of_unbacked_bytes, pids))


def _find_kernel(root_pid: int, memory_file: str) -> tuple[int, int]:
    """Return the id of the child that has the memory file open, and a descriptor of that file."""
    for pid in procfs.children(root_pid):
        fd = procfs.open_memory_file(pid, memory_file)
        if fd is not None:
            return pid, fd
    raise OSError(f"no process of the guest holds a file named {memory_file}")


def _cpu_seconds_by_pid(root_pid: int) -> dict[int, float]:
    return {pid: procfs.cpu_seconds(pid) for pid in procfs.family(root_pid)}
