"""Packs a folder into a read-only ext4 drive, without root."""

import os
from pathlib import Path

from agent_sandbox._cache.cache import cached, digest
from agent_sandbox._errors import BackendUnavailableError
from agent_sandbox._provision import debian
from agent_sandbox._provision.tools import ToolFailed, run_tool, system_tool

_BLOCK_BYTES = 4096
_INODE_BYTES = 256
_E2FSPROGS_LIBRARIES = ("libext2fs", "libcom-err", "libss")


def pack(folder: Path, drive: Path) -> int:
    """Write the drive, and return its size."""
    inodes = 64
    blocks = 256
    for parent, folders, files in os.walk(folder):
        for name in (*folders, *files):
            inodes += 1
            # Two more blocks allow for rounding up, its folder entry and its extent tree.
            blocks += os.lstat(os.path.join(parent, name)).st_size // _BLOCK_BYTES + 2
    blocks += blocks // 32 + inodes * _INODE_BYTES // _BLOCK_BYTES
    with drive.open("wb") as file:
        file.truncate(blocks * _BLOCK_BYTES)
    program, environment = mke2fs()
    features = "none,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,large_file,dir_nlink"
    geometry = ("-b", str(_BLOCK_BYTES), "-I", str(_INODE_BYTES), "-N", str(inodes), "-m", "0")
    options = ("-q", "-F", "-O", features, "-E", "root_owner=0:0,no_copy_xattrs", *geometry)
    run_tool(program, *options, "-d", folder, drive, env=environment)
    debugfs = program.with_name("debugfs")
    run_tool(debugfs, "-w", "-R", "rmdir lost+found", drive, env=environment)
    drive.chmod(0o444)
    return blocks * _BLOCK_BYTES


def mke2fs() -> tuple[Path, dict[str, str]]:
    """Return the program, and the environment that it needs."""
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
        dependencies = archive.dependencies("e2fsprogs")
        libraries = [name for name in dependencies if name.startswith(_E2FSPROGS_LIBRARIES)]
        for package in ("e2fsprogs", *libraries):
            archive.unpack(package, entry)
