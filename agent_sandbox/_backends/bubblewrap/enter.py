"""Sets up what `bwrap` cannot, and becomes it. Run as a script, in the machine's folder.

That is one tmpfs behind all writable folders, low ports for an ordinary user, and for root a user
id that the process limit applies to. It leaves everything under STAGE, in its own mount namespace.
"""

import ctypes
import fcntl
import os
import resource
import socket
import struct
import sys

STAGE = "/tmp"
USER_ID = 1000
FILTER_FD = 9
WRITABLE = ("/workspace", "/outputs", "/tmp", "/dev/shm")

_NEW_MOUNTS, _NEW_USERS, _NEW_NETWORK = 0x2_0000, 0x1000_0000, 0x4000_0000
_NO_SUID_OR_DEVICES, _BIND, _ALL_PRIVATE = 0x6, 0x1000, 0x4_4000
_SIOCSIFFLAGS, _IFF_UP_LOOPBACK_RUNNING = 0x8914, 0x49
_BYTES_TO_A_FILE = 4096

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mount.argtypes = [*[ctypes.c_char_p] * 3, ctypes.c_ulong, ctypes.c_char_p]


def main(tree: str, disk_mb: int, run_mb: int, host_uid: int, argv: list[str]) -> None:
    """`host_uid` is the user for root to become, and 0 for an ordinary user."""
    os.umask(0o022)
    if not host_uid:
        _enter_user_namespace()
    _checked("unshare", _libc.unshare(_NEW_MOUNTS | _NEW_NETWORK))
    _mount("", "/", flags=_ALL_PRIVATE)
    _open_loopback()
    # Opened first, since the stage may cover them, and another user could not reach them.
    os.dup2(os.open("seccomp", os.O_RDONLY), FILTER_FD)
    bwrap, root, inputs = (os.open(path, os.O_PATH) for path in (argv[0], tree, "inputs"))
    _mount("tmpfs", STAGE, "tmpfs", options="mode=755")
    os.chdir(STAGE)
    for name, source in (("root", root), ("inputs", inputs)):
        os.mkdir(name)
        _mount(f"/proc/self/fd/{source}", name, flags=_BIND)
    for name, megabytes in (("disk", disk_mb), ("run", run_mb)):
        os.mkdir(name)
        # Empty files take the kernel's memory too.
        size = f"size={megabytes}m,nr_inodes={megabytes * 2**20 // _BYTES_TO_A_FILE + 1024}"
        _mount("tmpfs", name, "tmpfs", _NO_SUID_OR_DEVICES, f"mode=755,{size}")
    parts = [f"disk/{os.path.basename(folder)}" for folder in WRITABLE]
    for part in parts:
        os.mkdir(part)
    if host_uid:
        for folder in (*parts, "run"):
            os.chown(folder, host_uid, host_uid)
        os.setgroups([])
        os.setgid(host_uid)
        os.setuid(host_uid)
    _require_process_limit()
    os.execve(bwrap, argv, {})


def _enter_user_namespace() -> None:
    uid, gid = os.geteuid(), os.getegid()
    _checked("unshare", _libc.unshare(_NEW_USERS))
    _write("/proc/self/setgroups", "deny")
    _write("/proc/self/uid_map", f"{USER_ID} {uid} 1")
    _write("/proc/self/gid_map", f"{USER_ID} {gid} 1")


def _open_loopback() -> None:
    with socket.socket() as any_socket:
        request = struct.pack("16sH22x", b"lo", _IFF_UP_LOOPBACK_RUNNING)
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, request)
    _write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")


def _require_process_limit() -> None:
    """The kernel exempts the host's root, under whatever id a namespace shows it."""
    limits = resource.getrlimit(resource.RLIMIT_NPROC)
    resource.setrlimit(resource.RLIMIT_NPROC, (0, limits[1]))
    try:
        if os.fork() == 0:
            os._exit(0)
    except BlockingIOError:
        resource.setrlimit(resource.RLIMIT_NPROC, limits)
    else:
        sys.exit(
            "max_processes would not hold: this is the host's root, without the capabilities to "
            "become another user. Run the application as an ordinary user."
        )


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    _checked(f"mount {target}", _libc.mount(*names, flags, options.encode()))


def _write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)


def _checked(what: str, result: int) -> None:
    if result:
        raise OSError(code := ctypes.get_errno(), os.strerror(code), what)


if __name__ == "__main__":
    try:
        main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), sys.argv[5:])
    except OSError as error:
        sys.exit(f"its namespaces cannot be set up: {error}")
