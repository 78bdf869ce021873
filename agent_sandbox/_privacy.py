"""Folders that no other user can read, write or replace."""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def make_private(folder: Path) -> None:
    """Make a folder with mode 700. Unlike `Path.mkdir`, give its new parents that mode too."""
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
    except FileNotFoundError:
        make_private(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


def find_exposure(folder: Path) -> str | None:
    """Describe how another user could change this folder, or return None if nobody could."""
    if sys.platform == "win32":  # Windows has no owners or modes of this kind.
        return None
    if problem := find_own_exposure(folder):
        return problem
    # In a user namespace, the host's root user has another uid.
    trusted = {0, os.geteuid(), os.stat("/").st_uid}
    for step in _way_to(folder):
        status = step.lstat()
        if status.st_uid not in trusted:
            return f"{step} belongs to another user"
        is_open = stat.S_ISDIR(status.st_mode) and _others_can_write(status)
        if is_open and not status.st_mode & stat.S_ISVTX:
            return f"{step} has the mode {stat.S_IMODE(status.st_mode):o}, and no sticky bit"
    return None


def find_own_exposure(folder: Path) -> str | None:
    """Like `find_exposure`, but without looking at the folders around it."""
    if sys.platform == "win32":
        return None
    status = folder.stat()
    if status.st_uid != os.geteuid():
        return "it belongs to another user"
    if _others_can_write(status):
        return f"it has the mode {stat.S_IMODE(status.st_mode):o}"
    return None


def _way_to(path: Path) -> Iterator[Path]:
    """Yield each folder and symlink on the way to `path`. It must exist, which rules out a loop."""
    for step in (path, *path.parents):
        yield step
        if step.is_symlink():
            yield from _way_to(step.parent / step.readlink())


def _others_can_write(status: os.stat_result) -> bool:
    if status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and not _is_of_one_user(status)


def _is_of_one_user(status: os.stat_result) -> bool:
    """Whether the group is the owner's private one. Many systems' umask lets that group write."""
    import grp
    import pwd

    with suppress(KeyError):
        group = grp.getgrgid(status.st_gid)
        owner = pwd.getpwuid(status.st_uid).pw_name
        return {group.gr_name, *group.gr_mem} == {owner}
    return False
