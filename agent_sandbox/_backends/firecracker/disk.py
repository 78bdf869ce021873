"""A microVM's writable disk: a sparse file, which the host formats and then only copies.

A snapshot holds only the parts that have been written, and a map of where they belong. So nothing
that handles snapshots takes time for the disk's size. All of this blocks.
"""

import json
from pathlib import Path

from agent_sandbox._backends import sparse
from agent_sandbox._backends.firecracker import drives
from agent_sandbox._policy import MIB
from agent_sandbox._provision.tools import run_tool

_DATA = "disk"
_MAP = "disk-map"
_BYTES_PER_INODE = 8192
_MAX_INODES = 1 << 24
# It needs no journal, since it is only ever used with the memory that it was snapshotted with.
_FEATURES = (
    "none,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super2,large_file,huge_file,"
    "dir_nlink,extra_isize,uninit_bg"
)
# These keep mke2fs from writing what a sparse file has already.
_LAZY = "lazy_itable_init=1,num_backup_sb=0,packed_meta_blocks=1,nodiscard,root_owner=0:0"


def create(disk: Path, disk_mb: int) -> None:
    with disk.open("xb") as file:
        file.truncate(disk_mb * MIB)
    program, environment = drives.mke2fs()
    inodes = min(disk_mb * MIB // _BYTES_PER_INODE, _MAX_INODES)
    geometry = ("-b", "4096", "-I", "256", "-N", str(inodes), "-m", "0")
    run_tool(program, "-q", "-F", "-O", _FEATURES, "-E", _LAZY, *geometry, disk, env=environment)


def save(disk: Path, disk_mb: int, snapshot: Path) -> None:
    """The guest must be paused."""
    with disk.open("rb") as source, (snapshot / _DATA).open("xb") as target:
        parts = list(sparse.written_parts(source.fileno(), disk_mb * MIB))
        position = 0
        for start, size in parts:
            sparse.copy(source.fileno(), start, target.fileno(), position, size)
            position += size
    (snapshot / _MAP).write_text(json.dumps(parts))


def restore(snapshot: Path, disk: Path, disk_mb: int) -> None:
    with (snapshot / _DATA).open("rb") as source, disk.open("xb") as target:
        target.truncate(disk_mb * MIB)
        position = 0
        for start, size in json.loads((snapshot / _MAP).read_text()):
            sparse.copy(source.fileno(), position, target.fileno(), start, size)
            position += size
