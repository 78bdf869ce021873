"""Assembles seccomp filters, which are programs in classic BPF."""

import errno
import struct

MACHINES = ("x86_64", "aarch64")
"""A system call is given as a pair of its numbers on these two."""
_AUDIT_ARCHITECTURES = (0xC000_003E, 0xC000_00B7)
_X32_CALLS = 0x4000_0000

# BPF's operation codes.
IF_EQUAL = 0x15
IF_ANY_BIT = 0x45
_IF_AT_LEAST = 0x35
_LOAD = 0x20
_RETURN = 0x06
_INSTRUCTION_BYTES = 8

# Offsets in the kernel's `seccomp_data`.
_NUMBER = 0
_ARCHITECTURE = 4
_FIRST_ARGUMENT = 16


def _instruction(code: int, value: int, else_skip: int = 0) -> bytes:
    return struct.pack("HBBI", code, 0, else_skip, value)


def fail_with(error: int) -> bytes:
    return _instruction(_RETURN, 0x0005_0000 | error)


ALLOW = _instruction(_RETURN, 0x7FFF_0000)
ASK_LISTENER = _instruction(_RETURN, 0x7FC0_0000)
FORBID = fail_with(errno.EPERM)
ABSENT = fail_with(errno.ENOSYS)


def load_argument(index: int) -> bytes:
    """Load its lower 32 bits in place of the call's number."""
    return _instruction(_LOAD, _FIRST_ARGUMENT + 8 * index)


def when(test: int, value: int, *then: bytes) -> bytes:
    body = b"".join(then)
    return _instruction(test, value, else_skip=len(body) // _INSTRUCTION_BYTES) + body


def program(machine: str, rules: list[bytes]) -> bytes:
    """The rules start with the call's number loaded. A call that passes them all is allowed."""
    architecture = _AUDIT_ARCHITECTURES[MACHINES.index(machine)]
    first = _instruction(_LOAD, _NUMBER) + when(_IF_AT_LEAST, _X32_CALLS, ABSENT)
    native_calls = when(IF_EQUAL, architecture, first, *rules, ALLOW)
    return _instruction(_LOAD, _ARCHITECTURE) + native_calls + ABSENT
