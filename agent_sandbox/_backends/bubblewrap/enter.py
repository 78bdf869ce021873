"""A script, run in the machine's folder, that sets up what `bwrap` cannot and then executes it.

It mounts one tmpfs for all of the writable folders, and lets an ordinary user listen on low ports.
Root becomes another user, so that the process limit applies. What `bwrap` is to bind is left under
STAGE, in a new mount namespace.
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

_CLONE_NEWNS = 0x2_0000
_CLONE_NEWUSER = 0x1000_0000
_CLONE_NEWNET = 0x4000_0000
_MS_NOSUID = 0x2
_MS_NODEV = 0x4
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_PRIVATE = 0x4_0000
_SIOCSIFFLAGS = 0x8914
_IFF_UP_LOOPBACK_RUNNING = 0x49
_BYTES_PER_INODE = 4096

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mount.argtypes = [
    ctypes.c_char_p,
    ctypes.c_char_p,
    ctypes.c_char_p,
    ctypes.c_ulong,
    ctypes.c_char_p,
]


def main(tree: str, disk_mb: int, run_mb: int, host_uid: int, argv: list[str]) -> None:
    """`host_uid` is the user for root to become, and 0 for an ordinary user."""
    os.umask(0o022)
    if not host_uid:
        _enter_user_namespace()
    _checked("unshare", _libc.unshare(_CLONE_NEWNS | _CLONE_NEWNET))
    _mount("", "/", flags=_MS_REC | _MS_PRIVATE)
    _open_loopback()
    # These are opened first, since STAGE may cover them, and another user could not reach them.
    os.dup2(os.open("seccomp", os.O_RDONLY), FILTER_FD)
    bwrap = os.open(argv[0], os.O_PATH)
    root = os.open(tree, os.O_PATH)
    inputs = os.open("inputs", os.O_PATH)
    _mount("tmpfs", STAGE, "tmpfs", options="mode=755")
    os.chdir(STAGE)
    for name, source in (("root", root), ("inputs", inputs)):
        os.mkdir(name)
        _mount(f"/proc/self/fd/{source}", name, flags=_MS_BIND)
    for name, megabytes in (("disk", disk_mb), ("run", run_mb)):
        os.mkdir(name)
        # Empty files take the kernel's memory too, so their number is limited.
        inodes = megabytes * 2**20 // _BYTES_PER_INODE + 1024
        options = f"mode=755,size={megabytes}m,nr_inodes={inodes}"
        _mount("tmpfs", name, "tmpfs", _MS_NOSUID | _MS_NODEV, options)
    disk_folders = [f"disk/{os.path.basename(folder)}" for folder in WRITABLE]
    for folder in disk_folders:
        os.mkdir(folder)
    if host_uid:
        for folder in (*disk_folders, "run"):
            os.chown(folder, host_uid, host_uid)
        os.setgroups([])
        os.setgid(host_uid)
        os.setuid(host_uid)
    _require_process_limit()
    os.execve(bwrap, argv, {})


def _enter_user_namespace() -> None:
    uid = os.geteuid()
    gid = os.getegid()
    _checked("unshare", _libc.unshare(_CLONE_NEWUSER))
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
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), what)


if __name__ == "__main__":
    try:
        main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), sys.argv[5:])
    except OSError as error:
        sys.exit(f"its namespaces cannot be set up: {error}")
