"""Keeps the code from making a user namespace, in a kernel that has no switch for that.

In one of its own it could mount: past `disk_mb`, and past `allow_programs`.
"""

import ctypes
import errno
import os
import struct

# The system calls clone and unshare. gVisor serves no other set of numbers than its own.
_NUMBERS = {"x86_64": (56, 272), "aarch64": (220, 97)}
_CLONE3, _NEW_USER_NAMESPACE = 435, 0x1000_0000
_LOAD, _IF_EQUAL, _IF_BITS, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _FAIL = 0x7FFF_0000, 0x0005_0000
_CALL, _FIRST_ARGUMENT = 0, 16
_PR_SET_SECCOMP, _FILTER = 22, 2


def forbid_user_namespaces() -> None:
    clone, unshare = _NUMBERS[os.uname().machine]
    # A jump skips the first number of instructions if it holds, and the second if not.
    program = (
        (_LOAD, 0, 0, _CALL),
        (_IF_EQUAL, 6, 0, _CLONE3),  # a filter cannot read its flags; libc then uses clone
        (_IF_EQUAL, 1, 0, clone),
        (_IF_EQUAL, 0, 2, unshare),
        (_LOAD, 0, 0, _FIRST_ARGUMENT),
        (_IF_BITS, 1, 0, _NEW_USER_NAMESPACE),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _FAIL | errno.EPERM),
        (_RETURN, 0, 0, _FAIL | errno.ENOSYS),
    )
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    described = struct.pack("HP", len(program), ctypes.addressof(code))
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_FILTER), described):
        raise OSError(ctypes.get_errno(), "cannot install a seccomp filter")
