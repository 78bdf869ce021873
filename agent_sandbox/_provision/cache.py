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
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from agent_sandbox import _settings
from agent_sandbox._errors import InvalidArgumentError, host_files

logger = logging.getLogger("agent_sandbox")

# Raise it when an entry's layout changes in a way that its key does not show.
_FORMAT = 1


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


def cached(kind: str, key: str, build: Callable[[Path], object]) -> Path:
    """The entry's folder, which `build` fills if nobody has yet. Blocks while another does."""
    entry = section(kind) / key
    if entry.is_dir():
        return entry
    from filelock import FileLock

    with writing_cache(), FileLock(f"{entry}.lock"):
        if entry.is_dir():
            return entry
        for abandoned in entry.parent.glob(f"{key}.partial-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        partial = Path(tempfile.mkdtemp(prefix=f"{key}.partial-", dir=entry.parent))
        try:
            build(partial)
            # Or a power cut could leave the name in place and the files empty.
            subprocess.run(["/bin/sync", "--file-system", partial], check=False)
            partial.rename(entry)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return entry


def discard(entry: Path) -> None:
    """Remove an entry in one step, so that nobody sees a part of it."""
    aside = entry.with_name(f"{entry.name}.partial-{os.urandom(4).hex()}")
    try:
        entry.rename(aside)
    except FileNotFoundError:
        return
    shutil.rmtree(aside, ignore_errors=True)


def progress(message: str) -> None:
    """Announce one-off work: to the log, or else to a person who would think that we hang."""
    if logger.isEnabledFor(logging.INFO):
        logger.info("%s", message)
    elif sys.stderr is not None and sys.stderr.isatty():
        print(f"agent-sandbox: {message}", file=sys.stderr)
