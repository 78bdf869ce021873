"""The host folder that a guest sees as /inputs, for backends that bind one at start."""

import os
import shutil
from pathlib import Path


def make(parent: Path, name: str = "inputs") -> Path:
    folder = parent / name
    folder.mkdir()
    folder.chmod(0o755)
    return folder


def remove(parent: Path, names: set[str]) -> None:
    """Remove those of the named folders that exist. This blocks."""
    for name in names.intersection(os.listdir(parent)):
        shutil.rmtree(parent / name)


def mirror(staged: Path, shown: Path) -> None:
    """Fill `shown` with hard links to what is in `staged`. A guest may be reading. This blocks."""
    for entry in shown.iterdir():
        source = staged / entry.name
        if entry.is_dir():
            if not source.is_dir():
                shutil.rmtree(entry)
        elif not (source.is_file() and source.samefile(entry)):
            entry.unlink()
    for source in staged.iterdir():
        entry = shown / source.name
        if source.is_dir():
            entry.mkdir(exist_ok=True)
            entry.chmod(0o755)
            mirror(source, entry)
        elif not entry.exists():
            os.link(source, entry)
