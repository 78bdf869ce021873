"""The system calls that a guest may not make, as the BPF program that `bwrap --seccomp` loads."""

import errno
import struct

_MACHINES = ("x86_64", "aarch64")
_AUDIT_ARCHITECTURES = (0xC000_003E, 0xC000_00B7)
# Each call's number on each of those machines.
_SOCKET, _CLONE = (41, 198), (56, 220)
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
    # The mask of processors is the CPU limit.
    "sched_setaffinity": (203, 122),
    # Parts of the kernel that no namespace divides, or that are rich in exploits.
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
    "clone3": (435, 435),  # a filter cannot read its flags
    "io_uring_setup": (425, 425),
    "io_uring_enter": (426, 426),
    "io_uring_register": (427, 427),
    # Memory that belongs to no process and to no folder, which the supervisor would not see.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "mq_open": (240, 180),
}
# Unix, IPv4, IPv6 and netlink. Of the rest, vsock reaches past a network namespace.
_SOCKET_FAMILIES = (1, 2, 10, 16)
_NEW_NAMESPACES = 0x7E02_0000
_X32_CALLS = 0x4000_0000

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL_WITH = 0x7FFF_0000, 0x0005_0000


def program(machine: str) -> bytes:
    column = _MACHINES.index(machine)
    allow = _step(_RETURN, _ALLOW)
    forbid, absent, no_family = (
        _step(_RETURN, _FAIL_WITH | code)
        for code in (errno.EPERM, errno.ENOSYS, errno.EAFNOSUPPORT)
    )
    argument = _step(_LOAD, _FIRST_ARGUMENT)
    families = b"".join(_when(_IF_EQUAL, family, allow) for family in _SOCKET_FAMILIES)
    calls = [
        _step(_LOAD, _NUMBER),
        _when(_IF_AT_LEAST, _X32_CALLS, absent),
        *(_when(_IF_EQUAL, numbers[column], forbid) for numbers in _FORBIDDEN.values()),
        *(_when(_IF_EQUAL, numbers[column], absent) for numbers in _ABSENT.values()),
        _when(_IF_EQUAL, _SOCKET[column], argument, families, no_family),
        _when(_IF_EQUAL, _CLONE[column], argument, _when(_IF_ANY_BIT, _NEW_NAMESPACES, forbid)),
        allow,
    ]
    native = _when(_IF_EQUAL, _AUDIT_ARCHITECTURES[column], *calls)
    return _step(_LOAD, _ARCHITECTURE) + native + absent


def _when(test: int, value: int, *then: bytes) -> bytes:
    body = b"".join(then)
    return _step(test, value, else_skip=len(body) // 8) + body


def _step(code: int, value: int, else_skip: int = 0) -> bytes:
    return struct.pack("HBBI", code, 0, else_skip, value)
