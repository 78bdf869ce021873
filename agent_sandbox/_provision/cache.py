"""Folders that are built once, named by what went into them, and either whole or absent."""

import hashlib
import json
import logging
import os
import shutil
import stat
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from agent_sandbox import _settings
from agent_sandbox._errors import InvalidArgumentError, host_files
from agent_sandbox._provision.holds import Build, Hold

logger = logging.getLogger("agent_sandbox")

# Raise it when an entry's layout changes in a way that its key does not show.
_FORMAT = 1


@dataclass
class Work:
    """What a `pruning.building` block has asked for so far."""

    hold: Hold
    added: bool = False


class _Thread(threading.local):
    work: Work | None = None


this_thread = _Thread()


@dataclass(frozen=True)
class Record:
    """Lies beside an entry, for listing and pruning. An entry works without it."""

    label: str = ""
    bytes: int = 0
    sources: list[str] = field(default_factory=list)
    """The entries that were held when it was built."""

    @classmethod
    def of(cls, entry: Path) -> Self:
        with suppress(OSError, ValueError, KeyError, TypeError):
            fields = json.loads(entry.with_suffix(".json").read_text())
            if fields.pop("version") == _FORMAT:
                return cls(**fields)
        return cls()

    def save(self, entry: Path) -> None:
        entry.with_suffix(".json").write_text(json.dumps({"version": _FORMAT, **asdict(self)}))


def digest(*ingredients: object) -> str:
    return hashlib.sha256(json.dumps([_FORMAT, *ingredients]).encode()).hexdigest()[:24]


def stamps(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    """Stands in for the content of the host's files, which is too slow to hash at each start."""
    found = []
    for path in paths:
        try:
            status = path.stat()
        except OSError:
            continue
        found.append((str(path), status.st_size, int(status.st_mtime)))
    return found


def writing_cache() -> AbstractContextManager[None]:
    doing = f"write to the cache at {_settings.home()}"
    return host_files(doing, "Set AGENT_SANDBOX_HOME to a folder that this user can write.")


def section(name: str) -> Path:
    """A part of the cache that only this user can enter."""
    home = _settings.home()
    with writing_cache():
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if sys.platform == "win32":  # it has neither owners nor modes of this kind
            (home / name).mkdir(exist_ok=True)
            return home / name
        status = home.stat()
        if status.st_uid != os.geteuid() or status.st_mode & stat.S_IWOTH:
            raise InvalidArgumentError(
                f"Another user can write to the cache at {home}, and could plant programs in it. "
                "Set AGENT_SANDBOX_HOME to a folder of this user's own."
            )
        (home / name).mkdir(mode=0o700, exist_ok=True)
        if (home / name).lstat().st_mode & 0o077:
            raise InvalidArgumentError(
                f"{home / name} is open to other users. Run `chmod 700` on it, or remove it."
            )
    return home / name


def existing(kind: str, key: str) -> Path | None:
    entry = section(kind) / key
    return entry if entry.is_dir() else None


def cached(kind: str, key: str, build: Callable[[Path], object], label: str = "") -> Path:
    """The entry's folder, which `build` fills if nobody has yet. Blocks while another does."""
    entry = section(kind) / key
    while True:
        if not entry.is_dir():
            _build(entry, build, label)
        with suppress(FileNotFoundError):  # it was pruned just now
            if current := this_thread.work:
                current.hold.add(Build.at(entry))
            return entry


def _build(entry: Path, build: Callable[[Path], object], label: str) -> None:
    from filelock import FileLock

    with writing_cache(), FileLock(f"{entry}.lock"):
        if entry.is_dir():
            return
        for abandoned in entry.parent.glob(f"{entry.name}.partial-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        partial = Path(tempfile.mkdtemp(prefix=f"{entry.name}.partial-", dir=entry.parent))
        try:
            build(partial)
            sources = []
            if current := this_thread.work:
                current.added = True
                sources = [name_of(held.path) for held in current.hold.builds]
            Record(label, sum(disk_use(partial).values()), sources).save(entry)
            # Or a power cut could leave the name in place and the files empty.
            if sys.platform == "linux":
                subprocess.run(["/bin/sync", "--file-system", partial], check=False)
            partial.rename(entry)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def name_of(entry: Path) -> str:
    return f"{entry.parent.name}/{entry.name}"


def disk_use(entry: Path) -> dict[int, int]:
    """The bytes that each inode takes."""
    found = {}
    for folder, _, files in os.walk(entry):
        for name in (".", *files):
            with suppress(OSError):
                status = os.lstat(os.path.join(folder, name))
                found[status.st_ino] = getattr(status, "st_blocks", status.st_size // 512) * 512
    return found


def set_aside(entry: Path) -> Path | None:
    """Take an entry away in one step, so that nobody sees a part of it, and say where it is."""
    aside = entry.with_name(f"{entry.name}.partial-{os.urandom(4).hex()}")
    try:
        entry.with_suffix(".json").unlink(missing_ok=True)
        return entry.rename(aside)
    except FileNotFoundError:
        return None


def discard(entry: Path) -> None:
    if aside := set_aside(entry):
        shutil.rmtree(aside, ignore_errors=True)


def progress(message: str) -> None:
    """Announce one-off work: to the log, or else to a person who would think that we hang."""
    if logger.isEnabledFor(logging.INFO):
        logger.info("%s", message)
    elif sys.stderr is not None and sys.stderr.isatty():
        print(f"agent-sandbox: {message}", file=sys.stderr)
