"""The host folder that a guest sees as /inputs, for backends that bind one at start."""

import os
import shutil
from pathlib import Path


def make(machine_folder: Path) -> Path:
    folder = machine_folder / "inputs"
    folder.mkdir()
    folder.chmod(0o755)
    return folder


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
