"""The guest kernel's side of things: mounts, the clock and randomness."""

import asyncio
import ctypes
import fcntl
import os
import resource
import signal
import socket
import struct
import time
from contextlib import suppress

from .layout import INPUTS, PRIVATE, PRIVILEGED, USER_ID, WRITABLE

READ_ONLY, NO_SUID, NO_DEVICES, NO_EXEC, REMOUNT, BIND, RECURSIVE = 1, 2, 4, 8, 32, 4096, 16384
_DISK = f"{PRIVATE}/disk"
_PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS = 4, 38
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SIOCSIFFLAGS, _IFF_UP_LOOPBACK_RUNNING = 0x8914, 0x49
_RNDADDENTROPY, _RNDRESEEDCRNG = 0x40085203, 0x5207

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mount.argtypes = [*[ctypes.c_char_p] * 3, ctypes.c_ulong, ctypes.c_char_p]


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    if _libc.mount(*map(os.fsencode, (source, target, kind)), flags, options.encode()):
        raise OSError(code := ctypes.get_errno(), f"mount: {os.strerror(code)}", target)


def mount_tmpfs(target: str, options: str) -> None:
    mount("tmpfs", target, "tmpfs", NO_SUID | NO_DEVICES, options)


def boot(*, own_kernel: bool) -> None:
    os.umask(0o022)
    _keep_freed_buffers()
    if own_kernel:
        _boot_linux()
    if PRIVILEGED:
        mount_tmpfs("/run", "mode=755")
        os.makedirs(_DISK)
        os.makedirs("/dev/shm", exist_ok=True)
    else:
        os.makedirs(PRIVATE, exist_ok=True)
        _keep_own_user_out()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (16384, 16384))
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)


def _keep_freed_buffers() -> None:
    """Or glibc gives each frame of a transfer fresh pages, and a guest's page faults are dear."""
    with suppress(AttributeError):  # musl has no such settings
        _libc.mallopt(_M_MMAP_THRESHOLD, 2 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 4 << 20)


def _keep_own_user_out() -> None:
    """The code may neither trace us nor open our files. Process 1 gets only signals it handles."""
    _prctl(_PR_SET_DUMPABLE, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _prctl(option: int, value: int) -> None:
    if _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), f"prctl {option} failed")


def keep_to_cpus(count: int) -> None:
    """Under a quota, libraries would still start a thread for each of the host's processors."""
    allowed = sorted(os.sched_getaffinity(0), key=lambda _: os.urandom(4))
    os.sched_setaffinity(0, allowed[:count])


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
        fcntl.ioctl(
            any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP_LOOPBACK_RUNNING)
        )
    for setting, value in {
        "user/max_user_namespaces": "0",  # they would let the code mount its way past disk_mb
        "vm/oom_dump_tasks": "0",
        "kernel/printk": "1",  # the serial console is slow, and nobody reads it after the boot
    }.items():
        with suppress(FileNotFoundError), open(f"/proc/sys/{setting}", "w") as file:
            file.write(value)
    # Stay responsive under a fork bomb. Children start at the ordinary priority.
    os.sched_setscheduler(0, os.SCHED_OTHER | os.SCHED_RESET_ON_FORK, os.sched_param(0))
    os.nice(-15)


def mount_writable(disk_mb: int) -> None:
    """Make every writable folder a part of one tmpfs, so that one size bounds them all."""
    if not PRIVILEGED:
        return
    mount_tmpfs(_DISK, f"mode=700,size={disk_mb}m")
    for folder in WRITABLE:
        part = f"{_DISK}/{os.path.basename(folder)}"
        os.mkdir(part)
        os.chown(part, USER_ID, USER_ID)
        mount(part, folder, flags=BIND)


async def mount_inputs(device: str, size: int) -> None:
    # The kernel learns of the swapped drive by an interrupt, which may still be on its way.
    while _device_size(device) != size:
        await asyncio.sleep(0.002)
    mount(device, INPUTS, "ext4", READ_ONLY | NO_SUID | NO_DEVICES)


def _device_size(device: str) -> int:
    with open(device, "rb", buffering=0) as drive:
        return drive.seek(0, os.SEEK_END)


def refresh(now: float, entropy: bytes) -> None:
    """Give a restored Linux the right time, and randomness that no other clone has."""
    time.clock_settime(time.CLOCK_REALTIME, now)
    device = os.open("/dev/urandom", os.O_WRONLY)
    try:
        bits_and_bytes = struct.pack("ii", 8 * len(entropy), len(entropy))
        fcntl.ioctl(device, _RNDADDENTROPY, bits_and_bytes + entropy)
        fcntl.ioctl(device, _RNDRESEEDCRNG)
    finally:
        os.close(device)
