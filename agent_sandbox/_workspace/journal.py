"""Changes many files of a folder as one step, which can be undone after a kill. Blocks.

The journal is a folder inside it. For the nth change it holds the coming file as `n.new`, and the
one that has been moved away as `n.old`. As long as it holds a plan, the step is not complete.
"""

import errno
import json
import os
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypedDict

from agent_sandbox._errors import conflict_error
from agent_sandbox._files.names import available_name
from agent_sandbox._protocol.trees import Blob
from agent_sandbox._workspace.folder import (
    JOURNAL,
    NOT_A_FILE,
    Place,
    blob_at,
    can_be_written,
    folded,
    folders_of,
    place_of,
)
from agent_sandbox._workspace.reading import Change

if sys.platform != "win32":
    import fcntl

_PLAN = "plan.json"
_FORMAT = 1


class _Plan(TypedDict):
    format: int
    files: list[tuple[str, Blob | None]]
    new_folders: list[str]


@contextmanager
def settled(top: Path, *, to_write: bool = False) -> Iterator[None]:
    """Keep other processes from applying changes, and first undo what a killed one has begun."""
    fd = os.open(top, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX if to_write else fcntl.LOCK_SH)
        if os.path.lexists(top / JOURNAL):
            fcntl.flock(fd, fcntl.LOCK_EX)
            _undo(top)
        yield
    finally:
        os.close(fd)


def apply(top: Path, changes: list[Change], source: BinaryIO) -> None:
    """Raises ConflictError or OSError, and then the folder is as it was."""
    with settled(top, to_write=True):
        changes = _still_to_do(top, changes)
        if not changes:
            return
        (top / JOURNAL).mkdir(mode=0o700)
        try:
            with place_of(top, f"{JOURNAL}/{_PLAN}") as plan:
                assert plan is not None
                _carry_out(top, changes, source, plan)
        finally:
            _undo(top)
        emptied = (change.path for change in changes if change.new is None)
        _remove_if_empty(top, {folder for path in emptied for folder in folders_of(path)})


def _still_to_do(top: Path, changes: list[Change]) -> list[Change]:
    """Deletions come first, since they may make room."""
    deleted = set()
    to_do = []
    conflicts = []
    for change in sorted(changes, key=lambda change: change.new is not None):
        present = blob_at(top, change.path)
        # A folder may be about to be emptied, or the name may be about to change its case.
        if change.old is None and (present == NOT_A_FILE or folded(change.path) in deleted):
            present = None
        if change.new is None and present == NOT_A_FILE:
            present = None
        if present == change.old:
            to_do.append(change)
            if change.new is None:
                deleted.add(folded(change.path))
        elif present != change.new:
            conflicts.append(change.path)
    if conflicts:
        raise conflict_error(sorted(conflicts))
    return to_do


def _carry_out(top: Path, changes: list[Change], source: BinaryIO, plan: Place) -> None:
    for index, change in enumerate(changes):
        if change.new is not None:
            _stage(top, change, change.new.mode, source, Place(plan.fd, f"{index}.new"))
    _write_plan(top, changes, plan)
    for index, change in enumerate(changes):
        with place_of(top, change.path, make_folders=change.new is not None) as place:
            if place is None or not _vacate(place, change, Place(plan.fd, f"{index}.old")):
                raise conflict_error([change.path])
            if change.new is not None:
                Place(plan.fd, f"{index}.new").move_to(place)
    os.unlink(plan.name, dir_fd=plan.fd)


def _stage(top: Path, change: Change, mode: int, source: BinaryIO, staged: Place) -> None:
    if stat.S_ISLNK(mode):
        os.symlink(b"".join(change.content(source)), staged.name, dir_fd=staged.fd)
        return
    is_program = bool(mode & stat.S_IXUSR)
    with open(staged.name, "xb", opener=staged.opener(0o777 if is_program else 0o666)) as file:
        file.writelines(change.content(source))
        file.flush()
        with place_of(top, change.path) as place:
            earlier = place and place.status()
        if change.old is not None and earlier and stat.S_ISREG(earlier.st_mode):
            _keep_access(file.fileno(), earlier, is_program)
        os.fsync(file.fileno())


def _keep_access(fd: int, earlier: os.stat_result, is_program: bool) -> None:
    with suppress(PermissionError):
        os.fchown(fd, earlier.st_uid, earlier.st_gid)
    mode = earlier.st_mode & 0o777
    if is_program != bool(mode & stat.S_IXUSR):
        # Whoever may read it may run it.
        mode = mode | (mode & 0o444) >> 2 | stat.S_IXUSR if is_program else mode & 0o666
    os.fchmod(fd, mode)


def _write_plan(top: Path, changes: list[Change], plan: Place) -> None:
    folders = {folder for change in changes for folder in folders_of(change.path)}
    content = _Plan(
        format=_FORMAT,
        files=[(change.path, change.new) for change in changes],
        new_folders=[folder for folder in folders if not _is_folder(top, folder)],
    )
    draft = Place(plan.fd, "draft")
    with open(draft.name, "x", encoding="ascii", opener=draft.opener(0o600)) as file:
        file.write(json.dumps(content))
        file.flush()
        os.fsync(file.fileno())
    draft.move_to(plan)
    os.fsync(plan.fd)


def _vacate(place: Place, change: Change, old: Place) -> bool:
    """It is compared after the move, so that an edit in the last moment counts too."""
    if place.status() is None:
        return change.old is None
    if change.old is None and not _is_bare_folder(place):
        return False
    place.move_to(old)
    return _is_bare_folder(old) if change.old is None else old.blob() == change.old


def _undo(top: Path) -> None:
    """It may be killed too, and then be run again."""
    with place_of(top, f"{JOURNAL}/{_PLAN}") as plan:
        if plan is not None and (status := plan.status()):
            _roll_back(top, _read_plan(b"".join(plan.content(status))), plan.fd)
            os.unlink(plan.name, dir_fd=plan.fd)
    if os.path.lexists(top / JOURNAL):
        shutil.rmtree(top / JOURNAL)


def _read_plan(text: bytes) -> _Plan:
    """A stranger's folder may come with a journal."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        plan: _Plan = json.loads(text)
        files = [(path, blob and Blob(*blob)) for path, blob in plan["files"]]
        paths = [*(path for path, _ in files), *plan["new_folders"]]
        if plan["format"] == _FORMAT and all(map(can_be_written, paths)):
            return _Plan(format=_FORMAT, files=files, new_folders=plan["new_folders"])
    raise OSError(errno.EBADMSG, f"its {JOURNAL} is damaged, so look into it and remove it")


def _roll_back(top: Path, plan: _Plan, journal: int) -> None:
    steps = list(enumerate(plan["files"]))[::-1]
    for index, (path, blob) in steps:
        new = Place(journal, f"{index}.new")
        with place_of(top, path) as place:
            if blob and place and new.status() is None and place.blob() == blob:
                place.move_to(new)
    _remove_if_empty(top, plan["new_folders"])
    for index, (path, _) in steps:
        old = Place(journal, f"{index}.old")
        if old.status() is not None:
            _put_back(top, path, old)


def _put_back(top: Path, path: str, old: Place) -> None:
    """What somebody has written there meanwhile stays, and the earlier file gets a suffix."""
    with place_of(top, path, make_folders=True) as place:
        if place is None:
            raise OSError(errno.ENOTDIR, f"a file in its {JOURNAL} cannot be put back", path)
        fd = place.fd
        name = available_name(place.name, lambda name: Place(fd, name).status() is not None)
        old.move_to(Place(fd, name))


def _is_folder(top: Path, path: str) -> bool:
    with place_of(top, f"{path}/.") as inside:
        return inside is not None


def _is_bare_folder(place: Place) -> bool:
    """Whether it is a folder with nothing but folders in it."""
    status = place.status()
    if status is None or not stat.S_ISDIR(status.st_mode):
        return False
    fd = os.open(place.name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=place.fd)
    try:
        return all(_is_bare_folder(Place(fd, name)) for name in os.listdir(fd))
    finally:
        os.close(fd)


def _remove_if_empty(top: Path, folders: Iterable[str]) -> None:
    for folder in sorted(folders, key=len, reverse=True):
        with suppress(OSError), place_of(top, folder) as place:
            if place is not None:
                os.rmdir(place.name, dir_fd=place.fd)
