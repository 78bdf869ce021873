"""A filter beneath Firecracker's own, which closes the ways around Landlock that it leaves."""

from agent_sandbox._backends import bpf
from agent_sandbox._backends.bpf import ALLOW, FORBID, IF_ANY_BIT, IF_EQUAL, load_argument, when

_SOCKET = (41, 198)
_SOCKETPAIR = (53, 199)
_CONNECT = (42, 203)
_OPENAT = (257, 56)
_IO_URING_SETUP = (425, 425)
_OPEN_ON_X86 = 2
_AF_UNIX = 1
_STREAM_AND_CLOEXEC = 0x8_0001


def program(machine: str) -> bytes:
    column = bpf.MACHINES.index(machine)
    # Any other kind of socket can reach an address without `connect`.
    allow_streams = load_argument(1) + when(IF_EQUAL, _STREAM_AND_CLOEXEC, ALLOW)
    only_unix_streams = load_argument(0) + when(IF_EQUAL, _AF_UNIX, allow_streams) + FORBID
    # Landlock lets any file be opened in mode 3, and before Linux 6.2 be truncated that way.
    no_mode_3 = when(IF_ANY_BIT, 1, when(IF_ANY_BIT, 2, FORBID)) + ALLOW
    rules = [
        when(IF_EQUAL, _CONNECT[column], bpf.ASK_LISTENER),
        when(IF_EQUAL, _SOCKET[column], only_unix_streams),
        when(IF_EQUAL, _SOCKETPAIR[column], FORBID),
        # No filter sees what a ring is asked to do, and it can connect.
        when(IF_EQUAL, _IO_URING_SETUP[column], bpf.ABSENT),
        when(IF_EQUAL, _OPENAT[column], load_argument(2), no_mode_3),
    ]
    if machine == "x86_64":
        rules.append(when(IF_EQUAL, _OPEN_ON_X86, load_argument(1), no_mode_3))
    return bpf.program(machine, rules)
