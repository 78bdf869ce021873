"""A script that runs a command as the root of a folder, with no power over the host.

    python enter.py FOLDER online|offline COMMAND...

On the host, the command is the folder's owner. It sees only that folder and its own processes. It
has one user id, so calls that change owners or users do nothing, and report success.
"""

import ctypes
import errno
import os
import platform
import signal
import struct
import sys
from contextlib import suppress

REFUSED = 125
"""The exit code if the host does not allow the namespaces."""
DEVICES = ("null", "zero", "full", "random", "urandom")

_CLONE_NEWNS = 0x2_0000
_CLONE_NEWUTS = 0x400_0000
_CLONE_NEWIPC = 0x800_0000
_CLONE_NEWUSER = 0x1000_0000
_CLONE_NEWPID = 0x2000_0000
_CLONE_NEWNET = 0x4000_0000
_MS_READ_ONLY_NO_SUID_DEV_EXEC = 0xF
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_PRIVATE = 0x4_0000
_MNT_DETACH = 2
_PR_SET_PDEATHSIG = 1
_PR_SET_SECCOMP = 22
_PR_CAPBSET_DROP = 24
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2
_SECCOMP_ALLOW = 0x7FFF_0000
_SECCOMP_ERRNO = 0x5_0000
_BPF_LOAD = 0x20
_BPF_JUMP_IF_EQUAL = 0x15
_BPF_JUMP_IF_AT_LEAST = 0x35
_BPF_RETURN = 0x06
_FIRST_X32_CALL = 0x4000_0000
# CAP_DAC_OVERRIDE, CAP_FOWNER, CAP_FSETID and CAP_SETFCAP, which reach only the folder's files.
_KEPT_CAPABILITIES = (1, 3, 4, 31)

_AUDIT_ARCHITECTURE = {"x86_64": 0xC000_003E, "aarch64": 0xC000_00B7}
_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}
# The forms of chown, of setuid and of setgid, and setgroups.
_IGNORED_CALLS = {
    "x86_64": (92, 93, 94, 260, 105, 113, 117, 122, 106, 114, 119, 123, 116),
    "aarch64": (54, 55, 145, 146, 147, 151, 143, 144, 149, 152, 159),
}
# add_key, request_key and keyctl, since no namespace hides the caller's keyring.
_REFUSED_CALLS = {"x86_64": (248, 249, 250), "aarch64": (217, 218, 219)}

_libc = ctypes.CDLL(None, use_errno=True)


def main(folder: str, online: bool, argv: list[str]) -> int:
    _end_with_parent()
    os.setsid()  # This gives up the caller's terminal.
    os.umask(0o022)
    _enter_namespaces(os.stat(folder), online)
    first_process = os.fork()
    if first_process:
        return os.waitstatus_to_exitcode(os.waitpid(first_process, 0)[1])
    _change_root(folder)
    _call("sethostname", b"sandbox", len("sandbox"))
    os.setgid(0)
    os.setuid(0)
    # A change of user clears this. When the first process ends, the kernel ends all the others.
    _end_with_parent()
    _drop_capabilities()
    _filter_calls()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and so would its heir.
        signal.signal(number, signal.SIG_DFL)
    os.unsetenv("LD_LIBRARY_PATH")  # It was for Python, and names the host's folders.
    try:
        os.execv(argv[0], argv)
    except OSError as error:
        sys.exit(f"{argv[0]} cannot be run: {error.strerror}")


def _end_with_parent() -> None:
    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def _enter_namespaces(owner: os.stat_result, online: bool) -> None:
    """Make the folder's owner the root of new namespaces. Only a process outside can do that."""
    if owner.st_uid != os.geteuid():
        os.setgroups([])
    group = os.getegid() if owner.st_uid == os.geteuid() else owner.st_gid
    maps = {"setgroups": "deny", "uid_map": f"0 {owner.st_uid} 1", "gid_map": f"0 {group} 1"}
    process = os.readlink("/proc/self")
    waiting, entered = os.pipe()
    mapper = os.fork()
    if mapper == 0:
        os.close(entered)
        if os.read(waiting, 1):
            for name, text in maps.items():
                with open(f"/proc/{process}/{name}", "wb", buffering=0) as file:
                    file.write(text.encode())
        os._exit(0)
    kinds = _CLONE_NEWUSER | _CLONE_NEWNS | _CLONE_NEWPID | _CLONE_NEWIPC | _CLONE_NEWUTS
    _call("unshare", kinds if online else kinds | _CLONE_NEWNET)
    os.write(entered, b".")
    if os.waitpid(mapper, 0)[1]:
        sys.exit(REFUSED)


def _change_root(folder: str) -> None:
    _call("mount", None, b"/", None, _MS_REC | _MS_PRIVATE, None)
    _call("mount", os.fsencode(folder), os.fsencode(folder), None, _MS_BIND, None)
    os.chdir(folder)
    for name in DEVICES:
        _call("mount", f"/dev/{name}".encode(), f"dev/{name}".encode(), None, _MS_BIND, None)
    # A container may forbid a new /proc. Few packages need one, and those fail and say so.
    with suppress(PermissionError):
        _call("mount", b"proc", b"proc", b"proc", _MS_READ_ONLY_NO_SUID_DEV_EXEC, None)
    _call("syscall", _PIVOT_ROOT[platform.machine()], b".", b".")
    _call("umount2", b".", _MNT_DETACH)
    os.chdir("/")


def _drop_capabilities() -> None:
    for capability in set(range(64)).difference(_KEPT_CAPABILITIES):
        try:
            _call("prctl", _PR_CAPBSET_DROP, capability, 0, 0, 0)
        except OSError as error:
            if error.errno != errno.EINVAL:  # The kernel has no capability with this number.
                raise
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def _filter_calls() -> None:
    machine = platform.machine()
    refuse = (_BPF_RETURN, 0, 0, _SECCOMP_ERRNO | errno.ENOSYS)
    succeed = (_BPF_RETURN, 0, 0, _SECCOMP_ERRNO)
    steps = [
        (_BPF_LOAD, 0, 0, 4),  # The call's architecture.
        (_BPF_JUMP_IF_EQUAL, 1, 0, _AUDIT_ARCHITECTURE[machine]),
        refuse,
        (_BPF_LOAD, 0, 0, 0),  # The call's number.
        (_BPF_JUMP_IF_AT_LEAST, 0, 1, _FIRST_X32_CALL),
        refuse,
    ]
    for number in _IGNORED_CALLS[machine]:
        steps += [(_BPF_JUMP_IF_EQUAL, 0, 1, number), succeed]
    for number in _REFUSED_CALLS[machine]:
        steps += [(_BPF_JUMP_IF_EQUAL, 0, 1, number), refuse]
    steps.append((_BPF_RETURN, 0, 0, _SECCOMP_ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    _call("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program, 0, 0)


def _call(function: str, *arguments: int | bytes | None) -> None:
    words = [ctypes.c_ulong(value) if isinstance(value, int) else value for value in arguments]
    if getattr(_libc, function)(*words):
        code = ctypes.get_errno()
        # ENOSPC means too many namespaces here, and its usual words would suggest a full disk.
        raise OSError(code, f"{function}: {errno.errorcode[code]}")


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1], sys.argv[2] == "online", sys.argv[3:]))
    except OSError as error:
        print(error.strerror, file=sys.stderr)
        sys.exit(REFUSED)
