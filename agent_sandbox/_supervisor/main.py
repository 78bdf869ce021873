"""The supervisor's loop. Each VMM has a socket of its own to the owner, for orders and events."""

import ctypes
import itertools
import json
import os
import resource
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any

from . import procfs
from .limits import FAST_TICK, KINDS, SLOW_TICK, Limits, ProcessLimits

MESSAGE_BYTES = 65536
_LOG_BYTES = 8192
_MAX_DESCRIPTORS = 1 << 20
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SYS_PIDFD_OPEN = 434
_CLONE_NEWNET = 0x4000_0000
_cpu_turns = itertools.count(os.getpid())
_libc = ctypes.CDLL(None, use_errno=True)


class Ward:
    """A VMM and all of its descendants."""

    def __init__(self, owner: socket.socket, pid: int, log: int) -> None:
        self.owner, self.pid, self.log = owner, pid, log
        self.limits: Limits | ProcessLimits | None = None
        self.said = b""
        self.exit_code: int | None = None
        self.out_of_memory = False
        self.members = {pid}
        self.vital: list[int] = []
        """A pidfd for each process without which the guest would run on, but broken."""

    def tell(self, **event: object) -> None:
        with suppress(OSError):
            self.owner.send(json.dumps(event).encode(), socket.MSG_DONTWAIT)

    def kill(self) -> None:
        if self.exit_code is None:
            self.members |= set(procfs.family(self.pid))
            for pid in self.members:
                _kill(pid)


class Supervisor:
    def __init__(self, control: socket.socket, owner: int) -> None:
        self._control = control
        self._selector = selectors.DefaultSelector()
        self._wards: dict[int, Ward] = {}
        self._running = True
        self._last_slow_tick = 0.0
        wake_up, alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: self._stop())
        self._on(wake_up, partial(self._reap, wake_up))
        self._on(control, self._start)
        # The control socket alone would not do: the owner's forked children hold it open.
        self._on(_open_pidfd(owner), self._stop)

    def serve(self) -> None:
        while self._running:
            for key, _ in self._selector.select(self._tick()):
                if self._selector.get_map().get(key.fd) is key:
                    key.data()

    def _on(self, source: int | socket.socket, action: Callable[[], None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, action)

    def _stop(self) -> None:
        self._running = False

    def _start(self) -> None:
        message, fds, _, _ = socket.recv_fds(self._control, MESSAGE_BYTES, 2)
        if not message:
            self._stop()
            return
        owner, stdin = socket.socket(fileno=fds[0]), fds[1:]
        try:
            pid, log = _spawn_logged(json.loads(message), stdin[0] if stdin else subprocess.DEVNULL)
        except OSError as error:
            Ward(owner, 0, -1).tell(exit_code=127, log=str(error))
            owner.close()
            return
        finally:
            for fd in stdin:
                os.close(fd)
        ward = self._wards[pid] = Ward(owner, pid, log)
        ward.tell(started=pid)
        os.set_blocking(log, False)
        self._on(log, partial(self._read_log, ward))
        self._on(owner, partial(self._obey, ward))

    def _obey(self, ward: Ward) -> None:
        message = b""
        with suppress(OSError):
            message = ward.owner.recv(MESSAGE_BYTES)
        if not message:
            self._selector.unregister(ward.owner)
            ward.kill()
        elif "frozen" in (order := json.loads(message)):
            if ward.exit_code is None and isinstance(ward.limits, Limits):
                ward.limits.set_frozen(order["frozen"])
        elif "signal" in order:
            if ward.exit_code is None:
                os.kill(ward.pid, order["signal"])
            ward.tell(obeyed=True)
        else:
            try:
                ward.limits = KINDS[order["kind"]](
                    ward.pid, **order["limits"], now=time.monotonic()
                )
                for pid in ward.limits.vital:
                    ward.vital.append(pidfd := _open_pidfd(pid))
                    self._on(pidfd, partial(self._end, ward, pidfd))
                ward.tell(obeyed=True)
            except OSError as error:
                ward.said += f"\nits limits cannot be held: {error}".encode()
                ward.kill()

    def _end(self, ward: Ward, pidfd: int) -> None:
        self._selector.unregister(pidfd)
        ward.kill()

    def _read_log(self, ward: Ward) -> None:
        with suppress(BlockingIOError):
            if data := os.read(ward.log, MESSAGE_BYTES):
                ward.said = (ward.said + data)[-_LOG_BYTES:]
            else:
                with suppress(KeyError):
                    self._selector.unregister(ward.log)

    def _reap(self, wake_up: int) -> None:
        os.read(wake_up, MESSAGE_BYTES)
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ward := self._wards.get(ended[0]):
                    ward.exit_code = os.waitstatus_to_exitcode(ended[1])
        # What a VMM leaves when it is killed comes to us, and would run on with no limits.
        orphans = set(procfs.children(os.getpid())) - self._wards.keys()
        for pid in orphans:
            _kill(pid)
        for ward in [ward for ward in self._wards.values() if ward.exit_code is not None]:
            ward.members |= orphans
            if not any(os.path.exists(f"/proc/{pid}") for pid in ward.members):
                self._release(ward)

    def _release(self, ward: Ward) -> None:
        del self._wards[ward.pid]
        self._read_log(ward)
        for source in (ward.log, ward.owner.fileno(), *ward.vital):
            with suppress(KeyError):
                self._selector.unregister(source)
        if ward.limits is not None:
            ward.limits.close()
        log = ward.said.decode(errors="replace")
        ward.tell(exit_code=ward.exit_code, log=log, out_of_memory=ward.out_of_memory)
        ward.owner.close()
        for fd in (ward.log, *ward.vital):
            os.close(fd)

    def _tick(self) -> float | None:
        """Check the limits, and say how long to wait before the next check."""
        now = time.monotonic()
        watched = [(ward, ward.limits) for ward in self._wards.values() if ward.limits]
        if now - self._last_slow_tick >= SLOW_TICK:
            self._last_slow_tick = now
            for _, limits in watched:
                limits.slow_tick(now)
        for ward, limits in watched:
            if (verdict := limits.fast_tick(now)) == "relieve":
                ward.tell(relieve=True)
            elif verdict == "kill":
                ward.out_of_memory = True
                ward.kill()
        if not watched:
            return None
        return FAST_TICK if any(limits.busy for _, limits in watched) else SLOW_TICK


def _open_pidfd(pid: int) -> int:
    """Pythons that are built for old systems, as conda's and uv's are, lack `os.pidfd_open`."""
    if (fd := int(_libc.syscall(_SYS_PIDFD_OPEN, pid, 0))) < 0:
        raise OSError(ctypes.get_errno(), "pidfd_open failed: it needs Linux 5.3 or later")
    return fd


def _spawn_logged(request: dict[str, Any], stdin: int) -> tuple[int, int]:
    """Its process id, and the pipe that it prints to."""
    read_end, write_end = os.pipe2(os.O_CLOEXEC)
    try:
        # It can read too, so that a VMM which outlives us gets no SIGPIPE as it exits.
        with open(f"/proc/self/fd/{write_end}", "r+b", buffering=0) as log:
            return _spawn(request, stdin, log.fileno()), read_end
    except OSError:
        os.close(read_end)
        raise
    finally:
        os.close(write_end)


def _spawn(request: dict[str, Any], stdin: int, log: int) -> int:
    everywhere = os.sched_getaffinity(0)
    with ExitStack() as inherited:
        if cpus := request["visible_cpus"]:
            inherited.callback(os.sched_setaffinity, 0, everywhere)
            os.sched_setaffinity(0, _next_cpus(sorted(everywhere), cpus))
        if request["without_network"]:
            ours, empty = _network_namespaces()
            inherited.callback(_system_call, _libc.setns, ours, _CLONE_NEWNET)
            _system_call(_libc.setns, empty, _CLONE_NEWNET)
        process = subprocess.Popen(
            request["argv"],
            cwd=request["cwd"],
            stdin=stdin,
            stdout=log,
            stderr=log,
            # If we are killed while it is stopped, the kernel hangs up on a group of its own.
            process_group=0,
            preexec_fn=_die_with_parent if request["dies_with_supervisor"] else None,
        )
    process.returncode = 0  # `_reap` collects every child, so Popen must not try to
    return process.pid


def _die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _prctl(option: int, value: int) -> None:
    _system_call(_libc.prctl, option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _next_cpus(allowed: list[int], count: int) -> set[int]:
    """In turn, since some guests stay on theirs."""
    return {allowed[next(_cpu_turns) % len(allowed)] for _ in range(count)}


@cache
def _network_namespaces() -> tuple[int, int]:
    """Ours, and an empty one. Making one for each VMM would be much of a restore's time."""
    ours = os.open("/proc/self/ns/net", os.O_RDONLY)
    _system_call(_libc.unshare, _CLONE_NEWNET)
    return ours, os.open("/proc/self/ns/net", os.O_RDONLY)


def _system_call(function: Callable[..., int], *arguments: object) -> None:
    if function(*arguments):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))


def _kill(pid: int) -> None:
    with suppress(OSError):
        os.kill(pid, signal.SIGKILL)


def _end_all() -> None:
    """As the subreaper we inherit every orphan, so no child left means no descendant left."""
    with suppress(ChildProcessError):
        while True:
            for pid in procfs.family(os.getpid())[1:]:
                _kill(pid)
            os.wait()
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def main() -> None:
    owner, folder = int(sys.argv[1]), sys.argv[2]
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    # Each guest takes four descriptors, and the usual soft limit is 1,024.
    with suppress(ValueError):
        most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], _MAX_DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        Supervisor(socket.socket(fileno=0), owner).serve()
    finally:
        _end_all()
        shutil.rmtree(folder, ignore_errors=True)
