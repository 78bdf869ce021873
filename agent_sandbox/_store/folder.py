"""Objects as files in a folder. File locks keep processes apart, so it needs no server."""

import errno
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from agent_sandbox._atomic import atomic_write
from agent_sandbox._errors import InvalidArgumentError, SandboxError
from agent_sandbox._privacy import find_own_exposure, make_private
from agent_sandbox._store.locks import try_lock
from agent_sandbox._store.objects import Listed, Objects, Release, Versioned

T = TypeVar("T")

_CREATE_RETRIES = 4
_LOCK_SECONDS = 60
_LOCK_POLL_SECONDS = 0.002


class FolderObjects(Objects):
    poll_seconds = 2.0

    def __init__(self, folder: Path, *, is_temporary: bool = False) -> None:
        super().__init__(str(folder))
        self._folder = folder
        self._is_temporary = is_temporary

    def exists(self, name: str) -> bool:
        with self._reporting_faults(), suppress(FileNotFoundError):
            os.stat(self._folder / name)
            return True
        return False

    def read_versioned(self, name: str) -> Versioned | None:
        with self._reporting_faults(), suppress(FileNotFoundError):
            data = (self._folder / name).read_bytes()
            return Versioned(data, data)
        return None

    def read_ranges(self, name: str, ranges: Sequence[tuple[int, int]]) -> list[bytes] | None:
        with self._reporting_faults(), suppress(FileNotFoundError):
            pieces = []
            with open(self._folder / name, "rb") as file:
                for start, size in ranges:
                    file.seek(start)
                    pieces.append(file.read(size))
            return pieces
        return None

    def write(self, name: str, content: bytes | Path, *, durably: bool = True) -> None:
        durably = durably and not self._is_temporary

        def write_to(path: Path) -> None:
            with atomic_write(path, 0o600, durably=durably) as file:
                if isinstance(content, bytes):
                    file.write(content)
                else:
                    with content.open("rb") as source:
                        shutil.copyfileobj(source, file)

        with self._reporting_faults():
            self._create(name, write_to)

    def swap(self, name: str, data: bytes, expected: Versioned | None) -> bool:
        with self._reporting_faults(), self._locked(name):
            if self.read_versioned(name) != expected:
                return False
            self.write(name, data, durably=False)
            return True

    def claim(self, name: str, data: bytes) -> Release | None:
        with self._reporting_faults(), ExitStack() as undo:
            unlock = self._try_lock(name)
            if unlock is None:
                return None
            undo.callback(unlock)
            if self.exists(name):
                return None
            self.write(name, data, durably=False)
            undo.pop_all()
            return partial(_release_for_good, unlock, self._folder / f"{name}.lock")

    def is_claimed(self, name: str) -> bool:
        if not self.exists(f"{name}.lock"):
            return False
        with self._reporting_faults():
            unlock = self._try_lock(name)
            if unlock is not None:
                unlock()
            return unlock is None

    def list(self, folder: str) -> Iterator[Listed]:
        with self._reporting_faults():
            for parent, _, files in os.walk(self._folder / folder, onerror=_raise_unless_missing):
                for path in map(Path(parent).joinpath, files):
                    with suppress(FileNotFoundError):
                        status = path.stat()
                        name = path.relative_to(self._folder).as_posix()
                        yield Listed(name, status.st_size, status.st_mtime)

    def delete(self, names: Sequence[str]) -> None:
        with self._reporting_faults():
            for name in names:
                (self._folder / name).unlink(missing_ok=True)
        folders = {parent for name in names for parent in Path(name).parents[:-2]}
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):
                (self._folder / folder).rmdir()

    def _connect(self) -> None:
        with self._reporting_faults():
            make_private(self._folder)
            problem = find_own_exposure(self._folder)
        if problem:
            raise InvalidArgumentError(
                f"Another user can write to the store at {self._folder}: {problem}. "
                "Run `chmod 700` on it, or name a new folder inside it."
            )

    def _create(self, name: str, create: Callable[[Path], T]) -> T:
        """Another worker's deletion removes empty folders, even one that was just made for this."""
        for _ in range(_CREATE_RETRIES):
            with suppress(FileNotFoundError):
                return create(self._prepare(name))
        return create(self._prepare(name))

    def _prepare(self, name: str) -> Path:
        """Make an object's folders, but never the store's own, which may be a lost mount."""
        path = self._folder / name
        if not path.parent.is_dir():
            for parent in reversed(Path(name).parents[:-1]):
                (self._folder / parent).mkdir(mode=0o700, exist_ok=True)
        return path

    def _try_lock(self, name: str) -> Release | None:
        return self._create(f"{name}.lock", try_lock)

    @contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        give_up_at = time.monotonic() + _LOCK_SECONDS
        while (unlock := self._try_lock(name)) is None:
            if time.monotonic() > give_up_at:
                raise self.fault(errno.EBUSY, f"another process keeps {self._folder / name}.lock")
            time.sleep(_LOCK_POLL_SECONDS)
        try:
            yield
        finally:
            unlock()

    @contextmanager
    def _reporting_faults(self) -> Iterator[None]:
        try:
            yield
        except SandboxError:
            raise
        except OSError as error:
            problem = error.strerror or str(error)
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                problem += ". Free some space there, or delete conversations"
            raise self.fault(error.errno, problem) from error


def _release_for_good(unlock: Release, path: Path) -> None:
    """Its object exists, so nobody can claim it again, and the lock file is of no more use."""
    # A store that has gone away is for the next call to report.
    with suppress(OSError):
        unlock()
        path.unlink()


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
