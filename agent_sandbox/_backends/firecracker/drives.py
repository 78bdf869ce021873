"""Packs a folder into a read-only ext4 drive, without root."""

import os
from pathlib import Path

from agent_sandbox._cache.cache import cached, digest
from agent_sandbox._errors import BackendUnavailableError
from agent_sandbox._provision import debian
from agent_sandbox._provision.tools import ToolFailed, run_tool, system_tool

_BLOCK = 4096
_INODE = 256


def pack(folder: Path, drive: Path) -> int:
    """Write the drive, and return its size."""
    inodes, blocks = 64, 256
    for parent, folders, files in os.walk(folder):
        for name in (*folders, *files):
            inodes += 1
            # Two more blocks allow for rounding up, its folder entry and its extent tree.
            blocks += os.lstat(os.path.join(parent, name)).st_size // _BLOCK + 2
    blocks += blocks // 32 + inodes * _INODE // _BLOCK
    with drive.open("wb") as file:
        file.truncate(blocks * _BLOCK)
    program, environment = mke2fs()
    features = "none,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,large_file,dir_nlink"
    geometry = ("-b", str(_BLOCK), "-I", str(_INODE), "-N", str(inodes), "-m", "0")
    options = ("-q", "-F", "-O", features, "-E", "root_owner=0:0,no_copy_xattrs", *geometry)
    run_tool(program, *options, "-d", folder, drive, env=environment)
    debugfs = program.with_name("debugfs")
    run_tool(debugfs, "-w", "-R", "rmdir lost+found", drive, env=environment)
    drive.chmod(0o444)
    return blocks * _BLOCK


def mke2fs() -> tuple[Path, dict[str, str]]:
    """The program, and the environment that it needs."""
    environment = {"MKE2FS_CONFIG": os.devnull, "LC_ALL": "C"}
    if installed := system_tool("mke2fs"):
        return installed, environment
    try:
        entry = cached("programs", digest("e2fsprogs"), _unpack)
    except ToolFailed as error:
        raise BackendUnavailableError(
            f"`mke2fs` is missing and cannot be fetched: {error}. Install e2fsprogs."
        ) from None
    libraries = ":".join({str(path.parent) for path in entry.rglob("lib*.so.*")})
    return next(entry.rglob("sbin/mke2fs")), environment | {"LD_LIBRARY_PATH": libraries}


def _unpack(entry: Path) -> None:
    with debian.archive() as archive:
        needs = archive.dependencies("e2fsprogs")
        own = [name for name in needs if name.startswith(("libext2fs", "libcom-err", "libss"))]
        for package in ("e2fsprogs", *own):
            archive.unpack(package, entry)
