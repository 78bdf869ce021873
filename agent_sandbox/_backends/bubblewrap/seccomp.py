"""The system calls that a guest may not make, as the BPF program that `bwrap --seccomp` loads."""

import errno
import struct

_MACHINES = ("x86_64", "aarch64")
_AUDIT_ARCHITECTURES = (0xC000_003E, 0xC000_00B7)
# Each pair below holds a system call's number on those two machines.
_SOCKET = (41, 198)
_CLONE = (56, 220)
_FORBIDDEN = {
    # A namespace of its own would give the code capabilities, and a tmpfs that nobody counts.
    "unshare": (272, 97),
    "setns": (308, 268),
    "chroot": (161, 51),
    "pivot_root": (155, 41),
    "mount": (165, 40),
    "umount2": (166, 39),
    "mount_setattr": (442, 442),
    "open_tree": (428, 428),
    "move_mount": (429, 429),
    "fsopen": (430, 430),
    "fsconfig": (431, 431),
    "fsmount": (432, 432),
    "fspick": (433, 433),
    # The affinity mask is what enforces the CPU limit.
    "sched_setaffinity": (203, 122),
    # These reach parts of the kernel that no namespace divides, or that are often exploited.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "kexec_load": (246, 104),
    "kexec_file_load": (320, 294),
    "syslog": (103, 116),
    "init_module": (175, 105),
    "finit_module": (313, 273),
    "delete_module": (176, 106),
    "open_by_handle_at": (304, 265),
    "fanotify_init": (300, 262),
    "quotactl": (179, 60),
}
# These seem not to exist, so that libraries fall back on an older way.
_ABSENT = {
    "clone3": (435, 435),  # A filter cannot read its flags.
    "io_uring_setup": (425, 425),
    "io_uring_enter": (426, 426),
    "io_uring_register": (427, 427),
    # These take memory that belongs to no process or folder, which the supervisor would not see.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "mq_open": (240, 180),
}
# Only Unix, IPv4, IPv6 and netlink are allowed. Vsock, for one, reaches past a network namespace.
_SOCKET_FAMILIES = (1, 2, 10, 16)
_NEW_NAMESPACES = 0x7E02_0000
_X32_CALLS = 0x4000_0000

# BPF's operation codes.
_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_AT_LEAST = 0x35
_IF_ANY_BIT = 0x45
_RETURN = 0x06
_INSTRUCTION_BYTES = 8

# Offsets in the kernel's `seccomp_data`.
_NUMBER = 0
_ARCHITECTURE = 4
_FIRST_ARGUMENT = 16

# What a filter can return.
_ALLOW = 0x7FFF_0000
_FAIL_WITH = 0x0005_0000


def program(machine: str) -> bytes:
    column = _MACHINES.index(machine)
    allow = _instruction(_RETURN, _ALLOW)
    forbid = _instruction(_RETURN, _FAIL_WITH | errno.EPERM)
    absent = _instruction(_RETURN, _FAIL_WITH | errno.ENOSYS)
    no_such_family = _instruction(_RETURN, _FAIL_WITH | errno.EAFNOSUPPORT)
    load_argument = _instruction(_LOAD, _FIRST_ARGUMENT)
    allow_families = b"".join(_when(_IF_EQUAL, family, allow) for family in _SOCKET_FAMILIES)
    forbid_namespaces = _when(_IF_ANY_BIT, _NEW_NAMESPACES, forbid)

    rules = [_instruction(_LOAD, _NUMBER), _when(_IF_AT_LEAST, _X32_CALLS, absent)]
    rules += [_when(_IF_EQUAL, numbers[column], forbid) for numbers in _FORBIDDEN.values()]
    rules += [_when(_IF_EQUAL, numbers[column], absent) for numbers in _ABSENT.values()]
    rules.append(_when(_IF_EQUAL, _SOCKET[column], load_argument, allow_families, no_such_family))
    rules.append(_when(_IF_EQUAL, _CLONE[column], load_argument, forbid_namespaces))
    rules.append(allow)
    native_calls = _when(_IF_EQUAL, _AUDIT_ARCHITECTURES[column], *rules)
    return _instruction(_LOAD, _ARCHITECTURE) + native_calls + absent


def _when(test: int, value: int, *then: bytes) -> bytes:
    body = b"".join(then)
    return _instruction(test, value, else_skip=len(body) // _INSTRUCTION_BYTES) + body


def _instruction(code: int, value: int, else_skip: int = 0) -> bytes:
    return struct.pack("HBBI", code, 0, else_skip, value)
