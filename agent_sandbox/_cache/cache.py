"""Folders that are built once, named by what went into them, and either whole or absent."""

import hashlib
import json
import logging
import os
import shutil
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
from agent_sandbox._cache.integrity import Seal
from agent_sandbox._cache.pins import Build, Pin, unless_held
from agent_sandbox._errors import ImageError, InvalidArgumentError, host_files
from agent_sandbox._privacy import exposure, make_private

logger = logging.getLogger("agent_sandbox")

# Raise it when an entry's layout changes in a way that its key does not show.
_FORMAT = 1
# An entry with more files is checked only before something is made from it, or run on it.
_QUICK_TO_CHECK = 64
_MADE_FROM_TREES = ("layers", "images", "drives")


class DamageFound(ImageError):
    """An entry that the work relied on is damaged. It is gone now, so a second try builds it."""


@dataclass
class Work:
    """What a `pruning.building` block has asked for so far."""

    hold: Pin
    added: bool = False


class _Thread(threading.local):
    work: Work | None = None


this_thread = _Thread()


@dataclass(frozen=True)
class Record:
    """Lies beside an entry, for listing, pruning and checking. An entry works without it."""

    label: str = ""
    bytes: int = 0
    sources: list[str] = field(default_factory=list)
    """The entries that were held when it was built."""
    seal: Seal | None = None

    @classmethod
    def of(cls, entry: Path) -> Self:
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            fields = json.loads(entry.with_suffix(".json").read_text())
            if fields.pop("version") == _FORMAT:
                seal = fields.pop("seal", None)
                return cls(**fields, seal=seal and Seal(**seal))
        return cls()

    def save(self, entry: Path) -> None:
        entry.with_suffix(".json").write_text(json.dumps({"version": _FORMAT, **asdict(self)}))


def digest(*ingredients: object) -> str:
    return hashlib.sha256(json.dumps([_FORMAT, *ingredients]).encode()).hexdigest()[:24]


def file_fingerprints(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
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
        make_private(home)
        if how := exposure(home):
            raise InvalidArgumentError(
                f"Another user can write to the cache at {home}, and could plant programs in it: "
                f"{how}. Change that, or set AGENT_SANDBOX_HOME to a folder of this user's own."
            )
        make_private(folder := home / name)
        status = folder.lstat()
        if sys.platform != "win32" and (status.st_mode & 0o077 or status.st_uid != os.geteuid()):
            raise InvalidArgumentError(
                f"{folder} is open to other users. Remove it, or make it yours with the mode 700."
            )
    return folder


def existing(kind: str, key: str) -> Path | None:
    entry = section(kind) / key
    return entry if entry.is_dir() else None


def cached(kind: str, key: str, build: Callable[[Path], object], label: str = "") -> Path:
    """The entry's folder, which `build` fills if nobody has yet. Blocks while another does."""
    entry = section(kind) / key
    if (seal := Record.of(entry).seal) and seal.files <= _QUICK_TO_CHECK:
        _discard_if_damaged(entry)
    while True:
        if not entry.is_dir():
            _build(entry, build, label)
        with suppress(FileNotFoundError):  # it was pruned just now
            if current := this_thread.work:
                current.hold.add(Build.at(entry))
            return entry


def _build(entry: Path, build: Callable[[Path], object], label: str) -> None:
    from filelock import FileLock

    kind, current = entry.parent.name, this_thread.work
    if current and kind in _MADE_FROM_TREES:
        check(held.path for held in current.hold.builds)
    with writing_cache(), FileLock(f"{entry}.lock"):
        if entry.is_dir():
            return
        for abandoned in entry.parent.glob(f"{entry.name}.partial-*"):
            remove_unless_held(abandoned)
        partial = Path(tempfile.mkdtemp(prefix=f"{entry.name}.partial-", dir=entry.parent))
        try:
            build(partial)
            sources = []
            if current:
                current.added = True
                sources = [name_of(held.path) for held in current.hold.builds]
            # A snapshot is as large as a guest's memory, and as quick to make again as to read.
            seal = Seal.of(partial, with_content=kind != "snapshots")
            Record(label, sum(disk_use(partial).values()), sources, seal).save(entry)
            # Or a power cut could leave the name in place and the files empty.
            if sys.platform == "linux":
                subprocess.run(["/bin/sync", "--file-system", partial], check=False)
            partial.rename(entry)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def check(entries: Iterable[Path], *, thoroughly: bool = False) -> None:
    if damaged := [entry for entry in entries if _discard_if_damaged(entry, thoroughly)]:
        raise DamageFound(f"{damaged[0]} was damaged, and has been removed. Try again.")


def _discard_if_damaged(entry: Path, thoroughly: bool = False) -> bool:
    with suppress(FileNotFoundError):
        build, seal = Build.at(entry), Record.of(entry).seal
        if seal is not None and not seal.fits(entry, thoroughly=thoroughly):
            if build.exists:  # or another process has seen to it
                logger.warning("%s is damaged, so it is made again.", entry)
                discard(entry)
            return True
    return False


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
    with writing_cache():
        if aside := set_aside(entry):
            remove_unless_held(aside)


def remove_unless_held(aside: Path) -> None:
    """Guests may still be running on what was set aside. A later build or pruning removes that."""
    if sys.platform != "win32":
        with unless_held(aside) as free:
            if not free:
                return
    shutil.rmtree(aside, ignore_errors=True)


def progress(message: str) -> None:
    """Announce one-off work: to the log, or else to a person who would think that we hang."""
    if logger.isEnabledFor(logging.INFO):
        logger.info("%s", message)
    elif sys.stderr is not None and sys.stderr.isatty():
        print(f"agent-sandbox: {message}", file=sys.stderr)
