"""A script, run in a VMM's folder, that confines itself without namespaces and becomes the VMM.

Landlock leaves it that folder and /dev/kvm. Before Linux 7.1, Landlock does not govern `connect`
to a socket's path, and the user's D-Bus or Docker socket would run any command. So the VMM never
connects by itself: a child that stays outside hands it a connection to our listener instead.
"""

import ctypes
import fcntl
import os
import select
import socket
import struct
import sys
from contextlib import suppress

_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_ASK_VERSION = 1
_PATH_BENEATH = 1
_EXECUTE = 1
_WRITE_FILE = 1 << 1
_READ_FILE = 1 << 2
_MAKE_FILE = 1 << 8
_MAKE_SOCKET = 1 << 9
_TRUNCATE = 1 << 14
_IOCTL_DEVICE = 1 << 15
# How many rights to files each version of Landlock knows. Later ones know at least 16.
_RIGHT_COUNTS = {1: 13, 2: 14, 3: 15, 4: 15}
_BIND_AND_CONNECT_TCP = 3
_ABSTRACT_SOCKETS_AND_SIGNALS = 3

_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x2008_0522
_SECCOMP = {"x86_64": 317, "aarch64": 277}
_SET_FILTER = 1
_NEW_LISTENER = 8
_INSTRUCTION_BYTES = 8
_RECEIVE_CALL = 0xC050_2100
_ANSWER_CALL = 0xC018_2101
_ADD_DESCRIPTOR = 0x4018_2103
_AT_THIS_NUMBER = 1
# The kernel's `seccomp_notif`, of which only the id and the call's first argument are read.
_CALL = struct.Struct("Q24xI44x")

_libc = ctypes.CDLL(None, use_errno=True)


def confine(seccomp_filter: bytes, listener: str, program: str) -> None:
    """`listener` is the one socket that this process may reach, and `program` what it may run."""
    ours, theirs = socket.socketpair()
    if os.fork() == 0:
        try:
            ours.close()
            os.closerange(0, 3)  # Whoever reads the VMM's output must not wait for this child.
            _serve_connects(theirs, listener)
        finally:
            os._exit(0)
    theirs.close()
    _checked("prctl", _libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    # A container's root could otherwise write to the read-only files that all guests share.
    _checked("capset", _libc.capset(struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24)))
    _restrict_with_landlock(program)
    calls = _install_filter(seccomp_filter)
    with ours:
        socket.send_fds(ours, [b"."], [calls])
    os.close(calls)


def _restrict_with_landlock(program: str) -> None:
    version = _syscall("Landlock", _CREATE_RULESET, None, 0, _ASK_VERSION)
    rights = (1 << _RIGHT_COUNTS.get(version, 16)) - 1
    network = _BIND_AND_CONNECT_TCP if version >= 4 else 0
    scope = _ABSTRACT_SOCKETS_AND_SIGNALS if version >= 6 else 0
    attributes = struct.pack("QQQ", rights, network, scope)
    ruleset = _syscall("Landlock", _CREATE_RULESET, attributes, len(attributes), 0)
    rules = {
        ".": _READ_FILE | _WRITE_FILE | _TRUNCATE | _MAKE_FILE | _MAKE_SOCKET,
        program: _READ_FILE | _EXECUTE,
        "/dev/kvm": _READ_FILE | _WRITE_FILE | _IOCTL_DEVICE,
    }
    for path, allowed in rules.items():
        with suppress(FileNotFoundError):  # What is not there needs no rule.
            target = os.open(path, os.O_PATH)
            rule = struct.pack("=Qi", allowed & rights, target)
            _syscall("Landlock", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
            os.close(target)
    _syscall("Landlock", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _install_filter(seccomp_filter: bytes) -> int:
    """Return the descriptor at which this process's calls of `connect` arrive."""
    code = ctypes.create_string_buffer(seccomp_filter)
    header = struct.pack("HP", len(seccomp_filter) // _INSTRUCTION_BYTES, ctypes.addressof(code))
    return _syscall("seccomp", _SECCOMP[os.uname().machine], _SET_FILTER, _NEW_LISTENER, header)


def _serve_connects(parent: socket.socket, listener: str) -> None:
    """If this ends early, each `connect` of the VMM's fails."""
    _, (calls,), _, _ = socket.recv_fds(parent, 1, 1)
    parent.close()
    waiting = select.poll()
    waiting.register(calls, select.POLLIN)
    while waiting.poll() == [(calls, select.POLLIN)]:
        # These mean that a signal has interrupted the call.
        with suppress(FileNotFoundError, ProcessLookupError):
            _answer_connect(calls, listener)


def _answer_connect(calls: int, listener: str) -> None:
    """The address that was asked for is never read, so the VMM has no say in where this leads."""
    call = bytearray(_CALL.size)
    fcntl.ioctl(calls, _RECEIVE_CALL, call)
    call_id, their_fd = _CALL.unpack(call)
    with socket.socket(socket.AF_UNIX) as connection:
        error = connection.connect_ex(listener)
        if not error:
            swap = (call_id, _AT_THIS_NUMBER, connection.fileno(), their_fd, os.O_CLOEXEC)
            fcntl.ioctl(calls, _ADD_DESCRIPTOR, struct.pack("QIIII", *swap))
    fcntl.ioctl(calls, _ANSWER_CALL, struct.pack("QqiI", call_id, 0, -error, 0))


def _syscall(what: str, *arguments: int | bytes | None) -> int:
    wide = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    return _checked(what, _libc.syscall(*wide))


def _checked(what: str, result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        # This is no FileNotFoundError, whatever the code, since that would be passed over.
        raise OSError(f"{what}: {os.strerror(code)}")
    return result


if __name__ == "__main__":
    # With no command, it only shows whether this host can confine one.
    filter_in_hex, listener_path, *command = sys.argv[1:]
    try:
        confine(bytes.fromhex(filter_in_hex), listener_path, command[0] if command else "")
        if command:
            os.execve(command[0], command, {})
    except OSError as error:
        sys.exit(str(error))
