"""Sets up the guest's kernel: mounts, limits, the clock and randomness."""

import ctypes
import fcntl
import os
import resource
import signal
import socket
import struct
import time
from contextlib import suppress

from .layout import PRIVATE, PRIVILEGED

# These are flags for `mount`.
READ_ONLY = 1
NO_SUID = 2
NO_DEVICES = 4
NO_EXEC = 8
REMOUNT = 32
BIND = 4096
RECURSIVE = 16384
# This one is for `unmount`: the mount lives on, out of sight, while something holds it.
DETACH = 2

_PR_SET_DUMPABLE = 4
_PR_SET_NO_NEW_PRIVS = 38
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_SIOCSIFFLAGS = 0x8914
_IFF_UP_LOOPBACK_RUNNING = 0x49
_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207
_SYSCTLS = {
    "user/max_user_namespaces": "0",  # They would let the code mount its way past disk_mb.
    "vm/oom_dump_tasks": "0",
    "kernel/printk": "1",  # The serial console is slow, and nobody reads it after the boot.
}

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mount.argtypes = [ctypes.c_char_p] * 3 + [ctypes.c_ulong, ctypes.c_char_p]


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    if _libc.mount(
        os.fsencode(source), os.fsencode(target), kind.encode(), flags, options.encode()
    ):
        number = ctypes.get_errno()
        raise OSError(number, f"mount: {os.strerror(number)}", target)


def unmount(target: str, flags: int = 0) -> None:
    if _libc.umount2(os.fsencode(target), flags):
        number = ctypes.get_errno()
        raise OSError(number, f"umount: {os.strerror(number)}", target)


def mount_tmpfs(target: str, options: str) -> None:
    mount("tmpfs", target, "tmpfs", NO_SUID | NO_DEVICES, options)


def boot(*, own_kernel: bool) -> None:
    os.umask(0o022)
    _keep_freed_buffers()
    if own_kernel:
        _boot_linux()
    if PRIVILEGED:
        mount_tmpfs("/run", "mode=755")
        os.makedirs(PRIVATE)
        os.makedirs("/dev/shm", exist_ok=True)
    else:
        os.makedirs(PRIVATE, exist_ok=True)
        _protect_from_own_user()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (16384, 16384))
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)


def _keep_freed_buffers() -> None:
    """Otherwise glibc maps new pages for each frame, and page faults are slow in a guest."""
    with suppress(AttributeError):  # musl has no such settings.
        _libc.mallopt(_M_MMAP_THRESHOLD, 2 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 4 << 20)


def _protect_from_own_user() -> None:
    """The code may neither trace us nor open our files. Process 1 gets only signals it handles."""
    _prctl(_PR_SET_DUMPABLE, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _prctl(option: int, value: int) -> None:
    unused = ctypes.c_ulong(0)
    if _libc.prctl(option, ctypes.c_ulong(value), unused, unused, unused):
        raise OSError(ctypes.get_errno(), f"prctl {option} failed")


def restrict_to_cpus(count: int) -> None:
    """Under a quota, libraries would still start a thread for each of the host's processors."""
    shuffled = sorted(os.sched_getaffinity(0), key=lambda _: os.urandom(4))
    os.sched_setaffinity(0, shuffled[:count])


def _boot_linux() -> None:
    mount("proc", "/proc", "proc", NO_SUID | NO_DEVICES | NO_EXEC)
    mount("sysfs", "/sys", "sysfs", READ_ONLY | NO_SUID | NO_DEVICES | NO_EXEC)
    os.mkdir("/dev/pts")
    mount("devpts", "/dev/pts", "devpts", NO_SUID | NO_EXEC, "ptmxmode=666")
    os.symlink("/proc/self/fd", "/dev/fd")
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.symlink(f"/proc/self/fd/{number}", f"/dev/{name}")
    socket.sethostname("sandbox")
    with socket.socket() as any_socket:
        loopback_up = struct.pack("16sH22x", b"lo", _IFF_UP_LOOPBACK_RUNNING)
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, loopback_up)
    for setting, value in _SYSCTLS.items():
        with suppress(FileNotFoundError), open(f"/proc/sys/{setting}", "w") as file:
            file.write(value)
    # Stay responsive under a fork bomb. Children start at the ordinary priority.
    os.sched_setscheduler(0, os.SCHED_OTHER | os.SCHED_RESET_ON_FORK, os.sched_param(0))
    os.nice(-15)


def set_clock_and_reseed(now: float, entropy: bytes) -> None:
    """Give a restored Linux the right time, and randomness that no other clone has."""
    time.clock_settime(time.CLOCK_REALTIME, now)
    device = os.open("/dev/urandom", os.O_WRONLY)
    try:
        bits_and_bytes = struct.pack("ii", 8 * len(entropy), len(entropy))
        fcntl.ioctl(device, _RNDADDENTROPY, bits_and_bytes + entropy)
        fcntl.ioctl(device, _RNDRESEEDCRNG)
    finally:
        os.close(device)
