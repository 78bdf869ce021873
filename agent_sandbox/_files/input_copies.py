"""Copies inputs into a private folder, and works out what a running guest then lacks. Blocks."""

import errno
import filecmp
import os
import shutil
import stat
import tempfile
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agent_sandbox._config.inputs import MAX_DEPTH, InputChanges, host_tree, is_executable
from agent_sandbox._errors import file_error, host_files
from agent_sandbox._policy import MIB

# What a guest keeps costs it a mount, so it keeps only the largest of its unchanged parts.
_MIN_KEPT_BYTES = MIB
_MAX_KEPT = 64

Index = dict[Path, os.stat_result]
"""Files and folders by their relative paths, each folder before its content."""


class InputUpdate(NamedTuple):
    """What brings a guest's /inputs up to date."""

    to_send: list[Path]
    to_keep: list[Path]
    size: int
    to_remove: list[str]
    """Names at the top. What goes from a folder that stays is just not sent again."""


def copy_inputs(inputs: InputChanges, folder: Path) -> int:
    """Returns the size of all that the folder then holds. An unchanged file keeps its inode."""
    with host_files("copy the inputs"):
        for name, source in inputs.items():
            _check_depth(Path(name))
            target = folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            # A running guest may hold a hard link to the old copy, so that is never written to.
            with tempfile.TemporaryDirectory(dir=folder.parent) as aside:
                old_copy = Path(aside, "old")
                if target.exists():
                    target.rename(old_copy)
                if source is None:
                    _remove_empty_parents(folder, name)
                    continue
                if isinstance(source, bytes):
                    _write_bytes(source, target, old_copy)
                    continue
                for relative, path in host_tree(source, skip=folder.parent):
                    _check_depth(name / relative)
                    _copy_entry(path, target / relative, old_copy / relative)
        staged = _statuses(folder)
        for path, status in staged.items():
            path.chmod(0o755 if status.st_mode & 0o100 else 0o644)
    return _file_bytes(staged.values())


def size_of(folder: Path) -> int:
    return _file_bytes(_statuses(folder).values())


def index_of(folder: Path, inputs: InputChanges) -> Index:
    """A guest replaces whole top-level names, so this lists all beneath those of `inputs`."""
    index = {}
    for top_name in {name.split("/")[0] for name in inputs}:
        if (folder / top_name).exists():
            for relative, path in host_tree(folder / top_name):
                index[top_name / relative] = path.stat()
    return index


def plan_update(in_guest: Index, staged: Index) -> InputUpdate | None:
    """None if nothing has changed."""
    changed: set[Path] = set()
    for path in in_guest.keys() | staged.keys():
        if _version(in_guest.get(path)) != _version(staged.get(path)):
            changed.update([path, *path.parents])
    if not changed:
        return None
    unchanged_bytes: Counter[Path] = Counter()
    for path, status in staged.items():
        if path not in changed:
            unchanged = [part for part in (path, *path.parents[:-1]) if part not in changed]
            outermost = unchanged[-1]
            unchanged_bytes[outermost] += _file_bytes([status])
    largest = unchanged_bytes.most_common(_MAX_KEPT)
    to_keep = {path for path, size in largest if size >= _MIN_KEPT_BYTES}
    to_send = [path for path in staged if to_keep.isdisjoint([path, *path.parents])]
    to_remove = [path.name for path in in_guest.keys() - staged.keys() if len(path.parts) == 1]
    size = _file_bytes(staged[path] for path in to_send)
    return InputUpdate(to_send, sorted(to_keep), size, to_remove)


def _statuses(folder: Path) -> dict[Path, os.stat_result]:
    return {path: path.stat() for path in (folder, *folder.rglob("*"))}


def _version(status: os.stat_result | None) -> object:
    if status is None:
        return None
    if stat.S_ISDIR(status.st_mode):
        return "folder"
    return status.st_ino, status.st_mtime_ns


def _file_bytes(statuses: Iterable[os.stat_result]) -> int:
    return sum(status.st_size for status in statuses if stat.S_ISREG(status.st_mode))


def _remove_empty_parents(folder: Path, name: str) -> None:
    with suppress(OSError):
        for parent in Path(name).parents[:-1]:
            (folder / parent).rmdir()


def _copy_entry(source: Path, target: Path, old_copy: Path) -> None:
    if source.is_dir():
        target.mkdir()
    elif _is_same_file(source, old_copy):
        os.link(old_copy, target)
    else:
        shutil.copyfile(source, target)
        target.chmod(0o755 if is_executable(source) else 0o644)


def _write_bytes(content: bytes, target: Path, old_copy: Path) -> None:
    is_similar = old_copy.is_file() and old_copy.stat().st_size == len(content)
    if is_similar and not is_executable(old_copy) and old_copy.read_bytes() == content:
        os.link(old_copy, target)
    else:
        target.write_bytes(content)


def _is_same_file(source: Path, old_copy: Path) -> bool:
    if not old_copy.is_file() or is_executable(source) != is_executable(old_copy):
        return False
    return filecmp.cmp(source, old_copy, shallow=False)


def _check_depth(target: Path) -> None:
    if len(target.parts) > MAX_DEPTH:
        raise file_error(
            errno.ENAMETOOLONG,
            f"The input {target.parts[0]!r} is more than {MAX_DEPTH} folders deep. "
            "Pack it with tar.",
        )
