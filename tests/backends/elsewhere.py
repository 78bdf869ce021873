"""Run as `elsewhere.py PLATFORM CODE [ARGUMENT...]`: runs code with what that system lacks hidden.

Only this library's own modules are deceived, since the standard library has to go on working.
"""

import builtins
import errno
import functools
import sys
import types
from pathlib import Path

PLATFORM = sys.argv[1]
LACKS = {
    "os": "O_PATH memfd_create pidfd_open pipe2 sched_getaffinity sched_setaffinity setns unshare",
    "socket": "SOCK_SEQPACKET AF_VSOCK",
    "select": "epoll",
    "signal": "",
    "sys": "",
}
MODULES_LACKED = {"ctypes"}  # It exists there, but the C library that we would load does not.
if PLATFORM == "win32":
    LACKS["os"] += (
        " O_CLOEXEC O_DIRECTORY O_NOCTTY O_NOFOLLOW O_NONBLOCK chown fchmod fork getegid geteuid"
        " getpgrp getuid killpg pread register_at_fork statvfs sysconf tcgetpgrp uname"
    )
    LACKS["socket"] += " AF_UNIX MSG_DONTWAIT recv_fds send_fds"
    LACKS["signal"] += "SIGCHLD SIGHUP SIGKILL SIGPIPE SIGQUIT SIGSTOP SIGWINCH"
    LACKS["select"] += " poll"
    MODULES_LACKED |= {"fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"}


def without_folder_descriptors(function):
    @functools.wraps(function)
    def checked(*arguments, **keywords):
        if any(name.endswith("dir_fd") and fd is not None for name, fd in keywords.items()):
            raise NotImplementedError("dir_fd unavailable on this platform")
        if function.__name__ == "open" and Path(arguments[0]).is_dir():
            raise PermissionError(errno.EACCES, "a folder cannot be opened")
        return function(*arguments, **keywords)

    return checked


class Reduced:
    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        module = self._module.__name__
        if name in LACKS[module].split():
            raise AttributeError(f"module {module!r} has no attribute {name!r} on {PLATFORM}")
        value = PLATFORM if (module, name) == ("sys", "platform") else getattr(self._module, name)
        if (module, PLATFORM) == ("os", "win32") and isinstance(value, types.BuiltinFunctionType):
            return without_folder_descriptors(value)
        return value


def importing(name, scope=None, *rest, real=builtins.__import__, **keywords):
    is_ours = (scope or {}).get("__name__", "").startswith("agent_sandbox")
    if is_ours and name in MODULES_LACKED:
        raise ModuleNotFoundError(f"No module named {name!r} on {PLATFORM}")
    module = real(name, scope, *rest, **keywords)
    return Reduced(module) if is_ours and name in LACKS else module


def without_proc(event, arguments):
    if event in ("open", "os.listdir") and str(arguments[0]).startswith(("/proc", "/sys")):
        raise FileNotFoundError(errno.ENOENT, f"not on {PLATFORM}", arguments[0])


if __name__ == "__main__":
    builtins.__import__ = importing
    sys.addaudithook(without_proc)
    code = sys.argv[2]
    sys.argv = ["agent-sandbox", *sys.argv[3:]]
    exec(code, {"__name__": "__main__"})
