"""Tells whether a file or folder on the host has changed, mostly without reading it. Blocks."""

import hashlib
import os
import stat
import time
from dataclasses import dataclass, field
from pathlib import Path

from agent_sandbox import _settings
from agent_sandbox._config.inputs import host_tree

_SECOND_NS = 1_000_000_000
# A file's timestamps advance in steps. These cover the kernel's tick, and FAT's two seconds.
_FINE_STEP_NS = _SECOND_NS // 20
_COARSE_STEP_NS = 3 * _SECOND_NS


@dataclass(frozen=True)
class Fingerprint:
    """The state of a tree at one moment.

    Attributes:
        metadata: A digest of every name, size and timestamp. None if the tree was unreadable.
        recent_files: A digest of each file that was written so recently that another write could
            leave its timestamps as they are.
    """

    metadata: bytes | None
    recent_files: dict[Path, bytes | None] = field(default_factory=dict)


def take_fingerprint(source: Path) -> Fingerprint:
    metadata = hashlib.sha256()
    recent_files = {}
    now = time.time_ns()
    try:
        for relative, path in sorted(host_tree(source, skip=_settings.home())):
            status = path.stat()
            metadata.update(os.fsencode(relative) + b"\0")
            if stat.S_ISDIR(status.st_mode):
                continue
            facts = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            metadata.update(f"{facts}\0".encode())
            if _is_recent(status.st_ctime_ns, now):
                recent_files[path] = _content_digest(path)
    except OSError:
        # This counts as a change. The copy that follows reports the error, if it persists.
        return Fingerprint(None)
    return Fingerprint(metadata.digest(), recent_files)


def has_changed(earlier: Fingerprint, current: Fingerprint) -> bool:
    if current.metadata is None or current.metadata != earlier.metadata:
        return True
    return any(_content_digest(path) != digest for path, digest in earlier.recent_files.items())


def _is_recent(timestamp_ns: int, now_ns: int) -> bool:
    step = _FINE_STEP_NS if timestamp_ns % _SECOND_NS else _COARSE_STEP_NS
    return now_ns - timestamp_ns < step


def _content_digest(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError:
        return None
