"""Applies changes in a process of its own, which goes on if the application is killed. Blocks."""

import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from agent_sandbox._errors import ConflictError, conflict_error
from agent_sandbox._protocol.trees import Blob
from agent_sandbox._workspace import journal
from agent_sandbox._workspace.reading import Change

_START = f"import sys; sys.path = sys.argv[1:]; from {__name__} import main; main()"


def apply(top: Path, changes: list[Change], file: Path) -> None:
    """Raises ConflictError or OSError, and then the folder is as it was."""
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _START, *_module_folders(top)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    output, errors = process.communicate(json.dumps([str(top), str(file), changes]).encode())
    if process.returncode:
        with journal.settled(top):
            problem = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError(errno.EIO, f"its process failed ({problem or process.returncode})")
    report = json.loads(output)
    if "conflicts" in report:
        raise conflict_error(report["conflicts"])
    if "error" in report:
        raise OSError(*report["error"])


def _module_folders(top: Path) -> list[Path]:
    """Not those in the workspace, as of an editable install: a guest may have written there."""
    environments = [Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix)]
    folders = [
        folder
        for folder in (Path(entry).resolve() for entry in sys.path if os.path.isabs(entry))
        if not folder.is_relative_to(top) or any(map(folder.is_relative_to, environments))
    ]
    return [*folders, Path(__file__).parents[2]]


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    top, file, listed = json.load(sys.stdin)
    changes = [
        Change(path, old and Blob(*old), new and Blob(*new), offset, size)
        for path, old, new, offset, size in listed
    ]
    report: dict[str, object] = {}
    try:
        with open(file, "rb") as source:
            journal.apply(Path(top), changes, source)
    except ConflictError as error:
        report["conflicts"] = error.paths
    except OSError as error:
        report["error"] = [error.errno, error.strerror or str(error), error.filename]
    json.dump(report, sys.stdout)
