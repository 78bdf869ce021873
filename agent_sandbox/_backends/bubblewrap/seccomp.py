"""The system calls that a guest may not make, as the BPF program that `bwrap --seccomp` loads."""

import errno

from agent_sandbox._backends import bpf
from agent_sandbox._backends.bpf import IF_ANY_BIT, IF_EQUAL, when

# Each pair below holds a system call's number on x86-64 and on aarch64.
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


def program(machine: str) -> bytes:
    column = bpf.MACHINES.index(machine)
    first_argument = bpf.load_argument(0)
    allow_families = b"".join(when(IF_EQUAL, family, bpf.ALLOW) for family in _SOCKET_FAMILIES)
    no_such_family = bpf.fail_with(errno.EAFNOSUPPORT)
    forbid_namespaces = when(IF_ANY_BIT, _NEW_NAMESPACES, bpf.FORBID)

    rules = [when(IF_EQUAL, numbers[column], bpf.FORBID) for numbers in _FORBIDDEN.values()]
    rules += [when(IF_EQUAL, numbers[column], bpf.ABSENT) for numbers in _ABSENT.values()]
    rules.append(when(IF_EQUAL, _SOCKET[column], first_argument, allow_families, no_such_family))
    rules.append(when(IF_EQUAL, _CLONE[column], first_argument, forbid_namespaces))
    return bpf.program(machine, rules)
