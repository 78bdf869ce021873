"""System call filters for two protections that Linux has and gVisor lacks."""

import ctypes
import errno
import os
import struct

# gVisor accepts only its own architecture's system call numbers, so no others need filtering.
_CLONE_AND_UNSHARE = {"x86_64": (56, 272), "aarch64": (220, 97)}
_CLONE3 = 435
# These are kill, tkill, tgkill, rt_sigqueueinfo, rt_tgsigqueueinfo and pidfd_open.
_SIGNALLING = {"x86_64": (62, 200, 234, 129, 297, 434), "aarch64": (129, 130, 131, 138, 240, 434)}
_NEW_USER_NAMESPACE = 0x1000_0000
_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_BITS = 0x45
_RETURN = 0x06
_ALLOW = 0x7FFF_0000
_FAIL = 0x0005_0000
_SYSCALL_NUMBER = 0
_FIRST_ARGUMENT = 16
_PR_SET_SECCOMP = 22
_FILTER = 2


def forbid_user_namespaces() -> None:
    """In its own namespace the code could mount, and get around `disk_mb` and `allow_programs`."""
    clone, unshare = _CLONE_AND_UNSHARE[os.uname().machine]
    # A jump skips the first number of instructions if it holds, and the second if not.
    program = (
        (_LOAD, 0, 0, _SYSCALL_NUMBER),
        (_IF_EQUAL, 6, 0, _CLONE3),  # A filter cannot read its flags. libc falls back to clone.
        (_IF_EQUAL, 1, 0, clone),
        (_IF_EQUAL, 0, 2, unshare),
        (_LOAD, 0, 0, _FIRST_ARGUMENT),
        (_IF_BITS, 1, 0, _NEW_USER_NAMESPACE),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _FAIL | errno.EPERM),
        (_RETURN, 0, 0, _FAIL | errno.ENOSYS),
    )
    _install(program)


def forbid_signals_to_init() -> None:
    """Where the code is the guest program's own user, a stray `pkill` would end the sandbox."""
    numbers = _SIGNALLING[os.uname().machine]
    tests = [(_IF_EQUAL, len(numbers) - index, 0, number) for index, number in enumerate(numbers)]
    program = (
        (_LOAD, 0, 0, _SYSCALL_NUMBER),
        *tests,
        (_RETURN, 0, 0, _ALLOW),
        (_LOAD, 0, 0, _FIRST_ARGUMENT),
        (_IF_EQUAL, 1, 0, 1),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _FAIL | errno.EPERM),
    )
    _install(program)


def _install(program: tuple[tuple[int, int, int, int], ...]) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    sock_fprog = struct.pack("HP", len(program), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_FILTER), sock_fprog):
        raise OSError(ctypes.get_errno(), "cannot install a seccomp filter")
