"""The cache's entries: folders that are built once, keyed by their inputs, and never partial."""

import hashlib
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from agent_sandbox import _settings
from agent_sandbox._cache.integrity import Checksums
from agent_sandbox._cache.pins import BuiltEntry, Pin, lock_if_unpinned
from agent_sandbox._errors import ImageError, InvalidArgumentError, host_files
from agent_sandbox._privacy import find_exposure, make_private

logger = logging.getLogger("agent_sandbox")

# Increase this when an entry's layout changes in a way that its key does not reflect.
_FORMAT = 1
# An entry with more files than this is too slow to check at every use. It is checked only before
# something is built from it or run on it.
_MAX_FILES_TO_CHECK_ALWAYS = 64
_KINDS_BUILT_FROM_TREES = ("layers", "images", "drives")
# Other releases may share the cache, so the keys in a record's file must not change.
_CHECKSUMS_KEY = "seal"
USAGE_SUFFIX = ".usage"
"""Marks the file beside an entry in which pruning keeps its measurement of that entry."""


class DamagedEntryError(ImageError):
    """A cache entry was damaged and has been removed, so a second attempt will rebuild it."""


@dataclass
class BuildContext:
    """The state of one `pruning.building` block."""

    pin: Pin
    """Pins every entry that the block has asked for."""
    added: bool = False
    """Whether the block has added an entry to the cache."""


# A `threading.local` made before gevent patches would be shared by all of its threads.
current_build: ContextVar[BuildContext | None] = ContextVar("agent_sandbox.build", default=None)


@dataclass(frozen=True)
class Record:
    """An entry's metadata, stored beside it as JSON. An entry still works if this is missing."""

    label: str = ""
    bytes: int = 0
    sources: list[str] = field(default_factory=list)
    """The names of the entries that were pinned when this one was built."""
    checksums: Checksums | None = None

    @classmethod
    def of(cls, entry: Path) -> Self:
        """Read an entry's record, or return an empty one if it is missing or unreadable."""
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            fields = json.loads(entry.with_suffix(".json").read_text())
            if fields.pop("version") == _FORMAT:
                stored = fields.pop(_CHECKSUMS_KEY, None)
                return cls(**fields, checksums=Checksums(**stored) if stored else None)
        return cls()

    def save(self, entry: Path) -> None:
        fields = {
            "version": _FORMAT,
            "label": self.label,
            "bytes": self.bytes,
            "sources": self.sources,
            _CHECKSUMS_KEY: asdict(self.checksums) if self.checksums else None,
        }
        entry.with_suffix(".json").write_text(json.dumps(fields))


def digest(*ingredients: object) -> str:
    """Make a cache key from JSON values."""
    return hashlib.sha256(json.dumps([_FORMAT, *ingredients]).encode()).hexdigest()[:24]


def file_fingerprints(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    """List each file's path, size and mtime. Hashing the content at every start is too slow."""
    found = []
    for path in paths:
        try:
            status = path.stat()
        except OSError:
            continue
        found.append((str(path), status.st_size, int(status.st_mtime)))
    return found


def writing_cache() -> AbstractContextManager[None]:
    """Report an OSError in the block as a failure to write the cache, with a remedy."""
    doing = f"write to the cache at {_settings.home()}"
    return host_files(doing, "Set AGENT_SANDBOX_HOME to a folder that this user can write.")


def section(name: str) -> Path:
    """Return a subfolder of the cache, after making sure that only this user can enter it."""
    home = _settings.home()
    with writing_cache():
        make_private(home)
        problem = find_exposure(home)
        if problem:
            raise InvalidArgumentError(
                f"Another user can write to the cache at {home}, and could plant programs in it: "
                f"{problem}. Change that, or set AGENT_SANDBOX_HOME to a folder of this user's own."
            )
        folder = home / name
        make_private(folder)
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
    """Return an entry's folder, first calling `build` to fill it if it does not exist.

    This blocks while another thread or process builds the same entry.
    """
    entry = section(kind) / key
    checksums = Record.of(entry).checksums
    if checksums and checksums.files <= _MAX_FILES_TO_CHECK_ALWAYS:
        _discard_if_damaged(entry)
    while True:
        if not entry.is_dir():
            _build(entry, build, label)
        with suppress(FileNotFoundError):  # Another process has just pruned it, so build it again.
            if context := current_build.get():
                context.pin.add(BuiltEntry.at(entry))
            return entry


def _build(entry: Path, build: Callable[[Path], object], label: str) -> None:
    from filelock import FileLock

    kind = entry.parent.name
    context = current_build.get()
    if context and kind in _KINDS_BUILT_FROM_TREES:
        check(pinned.path for pinned in context.pin.builds)
    with writing_cache(), FileLock(f"{entry}.lock"):
        if entry.is_dir():
            return
        for abandoned in entry.parent.glob(f"{entry.name}.partial-*"):
            remove_unless_pinned(abandoned)
        partial = Path(tempfile.mkdtemp(prefix=f"{entry.name}.partial-", dir=entry.parent))
        try:
            build(partial)
            sources = []
            if context:
                context.added = True
                sources = [name_of(pinned.path) for pinned in context.pin.builds]
            # A snapshot is as large as a guest's memory, so hashing it costs as much as rebuilding.
            checksums = Checksums.of(partial, with_content=kind != "snapshots")
            Record(label, sum(disk_use(partial).values()), sources, checksums).save(entry)
            # Without this, a power cut could leave the entry in place with empty files.
            if sys.platform == "linux":
                subprocess.run(["/bin/sync", "--file-system", partial], check=False)
            partial.rename(entry)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def check(entries: Iterable[Path], *, thoroughly: bool = False) -> None:
    """Remove the entries that are damaged, and raise DamagedEntryError if there were any."""
    damaged = [entry for entry in entries if _discard_if_damaged(entry, thoroughly)]
    if damaged:
        raise DamagedEntryError(f"{damaged[0]} was damaged, and has been removed. Try again.")


def _discard_if_damaged(entry: Path, thoroughly: bool = False) -> bool:
    with suppress(FileNotFoundError):
        build = BuiltEntry.at(entry)
        checksums = Record.of(entry).checksums
        if checksums is not None and not checksums.matches(entry, thoroughly=thoroughly):
            if build.exists:  # Another process may have replaced it already.
                logger.warning("%s is damaged, so it is made again.", entry)
                discard(entry)
            return True
    return False


def name_of(entry: Path) -> str:
    return f"{entry.parent.name}/{entry.name}"


def disk_use(entry: Path) -> dict[int, int]:
    """Map each inode under `entry` to the bytes that it takes on disk."""
    found = {}
    for folder, _, files in os.walk(entry):
        for name in (".", *files):
            with suppress(OSError):
                status = os.lstat(os.path.join(folder, name))
                found[status.st_ino] = getattr(status, "st_blocks", status.st_size // 512) * 512
    return found


def rename_for_removal(entry: Path) -> Path | None:
    """Rename an entry, so that nobody sees it half deleted, and return its new path if any."""
    renamed = entry.with_name(f"{entry.name}.partial-{os.urandom(4).hex()}")
    try:
        for suffix in (".json", USAGE_SUFFIX):
            entry.with_suffix(suffix).unlink(missing_ok=True)
        return entry.rename(renamed)
    except FileNotFoundError:
        return None


def discard(entry: Path) -> None:
    with writing_cache():
        renamed = rename_for_removal(entry)
        if renamed:
            remove_unless_pinned(renamed)


def remove_unless_pinned(renamed: Path) -> None:
    """Delete a renamed entry, unless guests still use it. A later build or prune retries."""
    if sys.platform != "win32":
        with lock_if_unpinned(renamed) as is_unpinned:
            if not is_unpinned:
                return
    shutil.rmtree(renamed, ignore_errors=True)


def progress(message: str) -> None:
    """Announce slow one-time work in the log, or else on a terminal, where it looks like a hang."""
    if logger.isEnabledFor(logging.INFO):
        logger.info("%s", message)
    elif sys.stderr is not None and sys.stderr.isatty():
        print(f"agent-sandbox: {message}", file=sys.stderr)
