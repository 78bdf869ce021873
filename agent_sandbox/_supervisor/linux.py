"""The system calls that the supervisor needs and that Python does not always offer."""

import ctypes
import os
import signal
from collections.abc import Callable

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SYS_PIDFD_OPEN = 434
_CLONE_NEWNET = 0x4000_0000
_libc = ctypes.CDLL(None, use_errno=True)


def open_pidfd(pid: int) -> int:
    """Pythons that are built for old systems, as conda's and uv's are, lack `os.pidfd_open`."""
    fd = int(_libc.syscall(_SYS_PIDFD_OPEN, pid, 0))
    if fd < 0:
        raise OSError(ctypes.get_errno(), "pidfd_open failed: it needs Linux 5.3 or later")
    return fd


def become_subreaper() -> None:
    """From now on, a descendant whose parent dies becomes our child."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def enter_new_network_namespace() -> None:
    _call(_libc.unshare, _CLONE_NEWNET)


def enter_network_namespace(fd: int) -> None:
    _call(_libc.setns, fd, _CLONE_NEWNET)


def _prctl(option: int, value: int) -> None:
    arguments = map(ctypes.c_ulong, (value, 0, 0, 0))
    _call(_libc.prctl, option, *arguments)


def _call(function: Callable[..., int], *arguments: object) -> None:
    if function(*arguments):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
