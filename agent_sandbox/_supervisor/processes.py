"""The supervisor's loop on Linux, which starts processes, enforces their limits and reaps them."""

import os
import resource
import selectors
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from agent_sandbox._protocol.codec import decode_message, encode_message
from agent_sandbox._supervisor import linux, procfs
from agent_sandbox._supervisor.disks import DiskLimit
from agent_sandbox._supervisor.host_pipe import HostPipe
from agent_sandbox._supervisor.limits import (
    FAST_TICK_SECONDS,
    SLOW_TICK_SECONDS,
    KernelLimits,
    ProcessLimits,
)
from agent_sandbox._supervisor.messages import (
    MAX_PACKET_BYTES,
    Acknowledged,
    EnforceDiskLimit,
    EnforceKernelLimits,
    EnforceProcessLimits,
    Exit,
    MemoryPressure,
    ProcessEvent,
    ProcessRequest,
    ProcessStarted,
    SetFrozen,
    SignalProcess,
    StartProcess,
)
from agent_sandbox._supervisor.spawning import spawn

_READ_BYTES = 65536
_MAX_LOG_BYTES = 8192
_MAX_DESCRIPTORS = 1 << 20
_CANNOT_RUN_EXIT_CODE = 127


def supervise(pipe: HostPipe, control_fd: int, host_pid: int) -> None:
    """Serve the host process until it ends, and then kill every descendant of ours."""
    try:
        linux.become_subreaper()
        _raise_descriptor_limit()
        _Loop(pipe, socket.socket(fileno=control_fd), host_pid).run()
    finally:
        _kill_all_descendants()
        pipe.drain()


class _ProcessTree:
    """A supervised process and all of its descendants."""

    def __init__(self, host_socket: socket.socket, pid: int, log_fd: int) -> None:
        self.host_socket = host_socket
        self.pid = pid
        self.log_fd = log_fd
        self.log = b""
        self.limits: KernelLimits | ProcessLimits | None = None
        self.disk: DiskLimit | None = None
        self.exit_code: int | None = None
        self.reason: str | None = None
        self.out_of_memory = False
        self.members = {pid}
        self.essential_pidfds: list[int] = []
        """One for each process without which the guest would run on, but broken."""

    @property
    def is_running(self) -> bool:
        return self.exit_code is None

    def slow_tick(self, now: float) -> None:
        if self.limits is not None:
            self.limits.slow_tick(now)
        for limit in (self.limits, self.disk):
            if isinstance(limit, KernelLimits | DiskLimit) and (reason := limit.violation()):
                self.reason = reason
                self.kill()

    def kill(self) -> None:
        if self.is_running:
            self.members |= set(procfs.family(self.pid))
            for pid in self.members:
                _kill(pid)


class _Loop:
    def __init__(self, pipe: HostPipe, control: socket.socket, host_pid: int) -> None:
        self._pipe = pipe
        self._control = control
        self._selector = selectors.DefaultSelector()
        self._trees: dict[int, _ProcessTree] = {}
        self._is_stopping = False
        self._last_slow_tick = 0.0
        self._cannot_watch_host: OSError | None = None
        wakeup_read_end, wakeup_write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup_write_end, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: self._stop())
        self._on_readable(wakeup_read_end, partial(self._reap, wakeup_read_end))
        self._on_readable(pipe.fd, pipe.read)
        self._on_readable(control, self._start_process)
        try:
            # The pipe alone would not do: a child that the host process forked may hold it open.
            self._on_readable(linux.open_pidfd(host_pid), self._stop)
        except ProcessLookupError:
            self._stop()
        except OSError as error:
            # To exit here would run the clean-up commands of a host process that is still alive.
            self._cannot_watch_host = error

    def run(self) -> None:
        while self._pipe.is_open and not self._is_stopping:
            for key, _ in self._selector.select(self._check_limits()):
                # An earlier callback may have closed this descriptor.
                if self._selector.get_map().get(key.fd) is key:
                    key.data()

    def _on_readable(self, source: int | socket.socket, callback: Callable[[], None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, callback)

    def _stop(self) -> None:
        self._is_stopping = True

    def _start_process(self) -> None:
        packet, fds, _, _ = socket.recv_fds(self._control, MAX_PACKET_BYTES, 2)
        if not packet:
            self._stop()
            return
        host_socket = socket.socket(fileno=fds[0])
        stdin_fds = fds[1:]
        try:
            pid, log_fd = self._spawn(decode_message(packet, StartProcess), stdin_fds)
        except OSError as error:
            _send(host_socket, Exit(exit_code=_CANNOT_RUN_EXIT_CODE, log=str(error)))
            host_socket.close()
            return
        finally:
            for fd in stdin_fds:
                os.close(fd)
        tree = _ProcessTree(host_socket, pid, log_fd)
        self._trees[pid] = tree
        _send(host_socket, ProcessStarted(pid=pid))
        os.set_blocking(log_fd, False)
        self._on_readable(log_fd, partial(self._read_log, tree))
        self._on_readable(host_socket, partial(self._handle_request, tree))

    def _spawn(self, request: StartProcess, stdin_fds: list[int]) -> tuple[int, int]:
        if self._cannot_watch_host is not None:
            raise self._cannot_watch_host
        return spawn(request, stdin_fds[0] if stdin_fds else subprocess.DEVNULL)

    def _handle_request(self, tree: _ProcessTree) -> None:
        packet = b""
        with suppress(OSError):
            packet = tree.host_socket.recv(MAX_PACKET_BYTES)
        if not packet:
            self._selector.unregister(tree.host_socket)
            tree.kill()
            return
        request = decode_message(packet, ProcessRequest)
        match request:
            case SetFrozen():
                if tree.is_running and isinstance(tree.limits, KernelLimits):
                    tree.limits.set_frozen(request.frozen)
            case SignalProcess():
                if tree.is_running:
                    os.kill(tree.pid, request.number)
                _send(tree.host_socket, Acknowledged())
            case EnforceKernelLimits() | EnforceProcessLimits() | EnforceDiskLimit():
                try:
                    self._enforce_limits(tree, request)
                except OSError as error:
                    tree.log += f"\nits limits cannot be enforced: {error}".encode()
                    tree.kill()
                else:
                    _send(tree.host_socket, Acknowledged())

    def _enforce_limits(
        self,
        tree: _ProcessTree,
        request: EnforceKernelLimits | EnforceProcessLimits | EnforceDiskLimit,
    ) -> None:
        now = time.monotonic()
        if isinstance(request, EnforceDiskLimit):
            tree.disk = DiskLimit(request.path, request.disk_mb)
            return
        if isinstance(request, EnforceProcessLimits):
            tree.limits = ProcessLimits(tree.pid, request.folders, request.memory_mb, now)
            return
        limits = KernelLimits(tree.pid, request, now)
        tree.limits = limits
        for pid in limits.essential_pids:
            pidfd = linux.open_pidfd(pid)
            tree.essential_pidfds.append(pidfd)
            self._on_readable(pidfd, partial(self._on_essential_exit, tree, pidfd))

    def _on_essential_exit(self, tree: _ProcessTree, pidfd: int) -> None:
        self._selector.unregister(pidfd)
        tree.kill()

    def _read_log(self, tree: _ProcessTree) -> None:
        try:
            data = os.read(tree.log_fd, _READ_BYTES)
        except BlockingIOError:
            return
        if data:
            tree.log = (tree.log + data)[-_MAX_LOG_BYTES:]
        else:
            with suppress(KeyError):
                self._selector.unregister(tree.log_fd)

    def _reap(self, wakeup_fd: int) -> None:
        os.read(wakeup_fd, _READ_BYTES)
        for pid, exit_code in _reap_ended_children().items():
            if pid in self._trees:
                self._trees[pid].exit_code = exit_code
        # The children of a killed VMM become ours, and would run on with no limits.
        orphans = set(procfs.children(os.getpid())) - self._trees.keys()
        for pid in orphans:
            _kill(pid)
        ended = [tree for tree in self._trees.values() if not tree.is_running]
        for tree in ended:
            tree.members |= orphans
            if not any(os.path.exists(f"/proc/{pid}") for pid in tree.members):
                self._report_exit(tree)

    def _report_exit(self, tree: _ProcessTree) -> None:
        del self._trees[tree.pid]
        self._read_log(tree)
        for fd in (tree.log_fd, tree.host_socket.fileno(), *tree.essential_pidfds):
            with suppress(KeyError):
                self._selector.unregister(fd)
        for limit in (tree.limits, tree.disk):
            if limit is not None:
                limit.close()
        log = tree.log.decode(errors="replace")
        event = Exit(
            exit_code=tree.exit_code, log=log, out_of_memory=tree.out_of_memory, reason=tree.reason
        )
        _send(tree.host_socket, event)
        tree.host_socket.close()
        for fd in (tree.log_fd, *tree.essential_pidfds):
            os.close(fd)

    def _check_limits(self) -> float | None:
        """Return the seconds until the next check, or None if there are no limits to check."""
        now = time.monotonic()
        limited = [(tree, tree.limits) for tree in self._trees.values() if tree.limits]
        if now - self._last_slow_tick >= SLOW_TICK_SECONDS:
            self._last_slow_tick = now
            for tree in self._trees.values():
                tree.slow_tick(now)
        for tree, limits in limited:
            action = limits.fast_tick(now)
            if action == "warn":
                _send(tree.host_socket, MemoryPressure())
            elif action == "kill":
                tree.out_of_memory = True
                tree.kill()
        if not limited and not any(tree.disk for tree in self._trees.values()):
            return None
        if any(limits.is_busy for _, limits in limited):
            return FAST_TICK_SECONDS
        return SLOW_TICK_SECONDS


def _send(host_socket: socket.socket, event: ProcessEvent) -> None:
    """Never wait, since the host process may be stopped."""
    with suppress(OSError):
        host_socket.send(encode_message(event), socket.MSG_DONTWAIT)


def _raise_descriptor_limit() -> None:
    """Each guest takes six descriptors, and the usual soft limit is 1,024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = min(hard_limit, _MAX_DESCRIPTORS)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))


def _reap_ended_children() -> dict[int, int]:
    """Return the exit code of each, by its process id."""
    exit_codes = {}
    with suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            exit_codes[pid] = os.waitstatus_to_exitcode(status)
    return exit_codes


def _kill(pid: int) -> None:
    with suppress(OSError):
        os.kill(pid, signal.SIGKILL)


def _kill_all_descendants() -> None:
    """As the subreaper we inherit every orphan, so no child left means no descendant left."""
    with suppress(ChildProcessError):
        while True:
            for pid in procfs.family(os.getpid())[1:]:
                _kill(pid)
            os.wait()
            _reap_ended_children()
