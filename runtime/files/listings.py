"""Lists a folder, and finds what has changed in /outputs."""

import os
import stat
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress

from agent_sandbox._protocol.messages import (
    MAX_DOCUMENTS,
    MAX_OUTPUT_FILES,
    MAX_TIME_NS,
    FileBatch,
    FileInfo,
)

from ..change_detection import EmptyFolderDetector
from ..layout import OUTPUTS, WORKSPACE
from .watching import TreeWatcher

_DOCUMENTS = (".xlsx", ".docx", ".pptx", ".pdf", ".png", ".jpg", ".svg", ".html", ".csv", ".zip")
# A file's time comes from a coarser clock.
_CLOCK_TICK_NS = 10_000_000
_BATCH_CHARACTERS = 8192
_ENTRY_OVERHEAD_CHARACTERS = 8

# The host asks for a report again before its next call, so only overlapping calls come between.
_MAX_RECENT_REPORTS = 16
# A walk of fewer costs less than finding out which files the code holds open.
_MIN_WATCHED_FILES = 200

_File = tuple[str, os.stat_result]
_Version = tuple[int, int, int]


class ChangedOutputs:
    def __init__(self) -> None:
        self._versions: dict[str, _Version] = {}
        self._folder = EmptyFolderDetector(OUTPUTS)
        self._watcher = TreeWatcher(OUTPUTS)
        self._recent_reports: deque[tuple[int, list[FileInfo]]] = deque(maxlen=_MAX_RECENT_REPORTS)

    def put_back(self, stream_ids: list[int]) -> None:
        """Count the files that were reported on those streams as changed again."""
        for stream_id, files in self._recent_reports:
            if stream_id in stream_ids:
                for path, *_ in files:
                    self._versions.pop(path, None)
                self._watcher.stop()

    def forget_reports(self) -> None:
        self._recent_reports.clear()

    def mark_reported(self, path: str) -> None:
        self._versions[os.path.relpath(path, OUTPUTS)] = _version(os.lstat(path))

    def take_changes(self, stream_id: int = 0) -> Iterable[FileBatch]:
        """Return the files that are new or changed since this was last called."""
        if self._folder.is_empty():
            self._versions = {}
            self._watcher.stop()
            return ()
        previous = self._versions
        files = self._touched_files()
        if files is None:
            files = self._all_files()
            self._versions = {}
        changed: list[FileInfo] = []
        for path, status in files:
            version = _version(status)
            if previous.get(path) != version and len(changed) <= MAX_OUTPUT_FILES:
                changed.append(file_info(path, status))
            self._versions[path] = version
        if changed:
            self._recent_reports.append((stream_id, changed))
        return in_batches(sorted(changed))

    def _touched_files(self) -> Iterable[_File] | None:
        """Those that may have changed, or None if only a walk can tell."""
        paths = self._watcher.take_touched()
        if paths is None:
            return None
        files = []
        for path in paths:
            try:
                status = os.lstat(os.path.join(OUTPUTS, path))
            except OSError:
                return None
            if stat.S_ISREG(status.st_mode):
                if status.st_nlink > 1:
                    return None  # Its other names have changed with it.
                files.append((path, status))
        return files

    def _all_files(self) -> Iterator[_File]:
        if len(self._versions) < _MIN_WATCHED_FILES:
            self._watcher.stop()
        else:
            self._watcher.start()
        return self._walk()

    def _walk(self) -> Iterator[_File]:
        self._watcher.watch("")
        try:
            for path, status in walk(OUTPUTS, recursive=True):
                if stat.S_ISDIR(status.st_mode):
                    self._watcher.watch(path)
                elif stat.S_ISREG(status.st_mode):
                    yield path, status
        except OSError:
            self._watcher.stop()


class NewDocuments:
    """Finds the files that were likely meant for the user, and were saved in /workspace."""

    def __init__(self) -> None:
        self._fd = os.open(WORKSPACE, os.O_RDONLY)
        self._told: set[str] = set()

    def made_since(self, time_ns: int) -> list[str]:
        time_ns -= _CLOCK_TICK_NS
        if os.fstat(self._fd).st_mtime_ns < time_ns:
            return []
        found = []
        with suppress(OSError):
            for name in set(os.listdir(self._fd)) - self._told:
                if (
                    name.lower().endswith(_DOCUMENTS)
                    and os.lstat(name, dir_fd=self._fd).st_mtime_ns >= time_ns
                ):
                    found.append(name)
        found = sorted(found)[:MAX_DOCUMENTS]
        self._told.update(found)
        return found


def _version(status: os.stat_result) -> _Version:
    return status.st_ino, status.st_size, status.st_ctime_ns


def walk(top: str, *, recursive: bool) -> Iterator[tuple[str, os.stat_result]]:
    """Yield paths relative to `top`. No link is followed."""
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
            yield path, status


def file_info(path: str, status: os.stat_result) -> FileInfo:
    size = 0 if stat.S_ISDIR(status.st_mode) else status.st_size
    mtime_ns = max(-MAX_TIME_NS, min(status.st_mtime_ns, MAX_TIME_NS))
    return path, size, status.st_mode, mtime_ns


def in_batches(entries: Iterable[FileInfo]) -> Iterator[FileBatch]:
    batch: list[FileInfo] = []
    characters = 0
    for entry in entries:
        batch.append(entry)
        characters += len(entry[0]) + _ENTRY_OVERHEAD_CHARACTERS
        if characters > _BATCH_CHARACTERS:
            yield FileBatch(files=batch)
            batch = []
            characters = 0
    if batch:
        yield FileBatch(files=batch)
