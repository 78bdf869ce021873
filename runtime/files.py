"""File operations for the host, done with the same permissions as the code has."""

import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from itertools import islice

from agent_sandbox._protocol.frames import MAX_PAYLOAD, Note
from agent_sandbox._protocol.stream import Stream

from .glances import FolderGlance
from .layout import OUTPUTS, WORKSPACE, as_user

# A path, a size, and whether it is a folder.
Entry = tuple[str, int, bool]
_BATCH_CHARACTERS = 8192
_MAX_OUTPUTS = 10_001  # one more than the host takes, so that it can tell


async def read(stream: Stream, request: Note) -> None:
    with as_user():
        fd = os.open(_path(request), os.O_RDONLY | os.O_NONBLOCK)  # a pipe must not block us
    try:
        status = os.fstat(fd)
        if stat.S_ISDIR(status.st_mode):
            raise OSError(errno.EISDIR, "")
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "")
        stream.write_note({"size": status.st_size})
        while data := os.read(fd, MAX_PAYLOAD):
            await stream.send(data)
        stream.write_note({})
    finally:
        os.close(fd)


async def write(stream: Stream, request: Note) -> None:
    await receive_file(stream, _path(request), request["executable"], as_user)
    stream.write_note({})


async def receive_file(
    stream: Stream, path: str, executable: bool, acting: Callable[[], AbstractContextManager[None]]
) -> None:
    """Replace a file in one step, so that a transfer that fails leaves the old one whole."""
    with acting():
        path = os.path.realpath(path)
        if os.path.isdir(path):
            raise OSError(errno.EISDIR, "")
        os.makedirs(folder := os.path.dirname(path), exist_ok=True)
        executable = executable or os.access(path, os.X_OK)
        partial = f"{folder}/.partial-{os.urandom(8).hex()}"
        fd = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o755 if executable else 0o644)
    try:
        with open(fd, "wb") as file:
            while data := await stream.receive_data():
                file.write(data)
        with acting():
            os.rename(partial, path)
    except BaseException:
        with acting(), suppress(OSError):
            os.unlink(partial)
        raise


async def list_folder(stream: Stream, request: Note) -> None:
    with as_user():
        found = _walk(_path(request), recursive=request["recursive"])
        entries = [_entry(*item) for item in islice(found, request["most"] + 1)]
    for batch in _batches(entries):
        stream.write_note({"files": batch})
        await stream.drain()
    stream.write_note({})


async def make_folder(stream: Stream, request: Note) -> None:
    with as_user():
        os.makedirs(_path(request), exist_ok=True)
    stream.write_note({})


async def remove(stream: Stream, request: Note) -> None:
    path = _path(request)
    with as_user():
        if stat.S_ISDIR(os.lstat(path).st_mode):
            shutil.rmtree(path)
        else:
            os.unlink(path)
    stream.write_note({})


class ChangedOutputs:
    def __init__(self) -> None:
        self._seen: dict[str, tuple[int, int, int]] = {}
        self._top = FolderGlance(OUTPUTS)

    def since_last_time(self) -> Iterator[list[Entry]]:
        seen, self._seen = self._seen, {}
        if self._top.is_empty():
            return iter(())
        changed: list[Entry] = []
        with suppress(OSError):
            for path, status in _walk(OUTPUTS, recursive=True):
                if stat.S_ISREG(status.st_mode):
                    self._seen[path] = (status.st_ino, status.st_size, status.st_ctime_ns)
                    if seen.get(path) != self._seen[path] and len(changed) < _MAX_OUTPUTS:
                        changed.append(_entry(path, status))
        return _batches(sorted(changed))


def _path(request: Note) -> str:
    return os.path.join(WORKSPACE, str(request["path"]))


def _walk(top: str, *, recursive: bool) -> Iterator[tuple[str, os.stat_result]]:
    """Paths relative to `top`. A recursive walk gives files and folders only, never links."""
    folders = [""]
    while folders:
        folder = folders.pop()
        for name in os.listdir(os.path.join(top, folder)):
            path = os.path.join(folder, name)
            try:
                status = os.lstat(os.path.join(top, path))
            except FileNotFoundError:
                continue
            if recursive and stat.S_ISDIR(status.st_mode):
                folders.append(path)
            elif recursive and not stat.S_ISREG(status.st_mode):
                continue
            yield path, status


def _entry(path: str, status: os.stat_result) -> Entry:
    is_folder = stat.S_ISDIR(status.st_mode)
    return path, 0 if is_folder else status.st_size, is_folder


def _batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    size = 0
    for entry in entries:
        batch.append(entry)
        if (size := size + len(entry[0]) + 8) > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
