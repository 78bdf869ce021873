"""Applies changes in a process of its own, which goes on if the application is killed. Blocks."""

import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from agent_sandbox._errors import ConflictError
from agent_sandbox._protocol.trees import Blob
from agent_sandbox._workspace import journal
from agent_sandbox._workspace.reading import Change


def apply(top: Path, changes: list[Change], file: Path) -> None:
    """Raises ConflictError or OSError, and then the folder is as it was."""
    # The working folder may be the workspace, whose files must not shadow a module.
    folders = [folder for folder in sys.path if os.path.isabs(folder) and Path(folder) != top]
    own_folder = str(Path(__file__).parents[2])
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([*folders, own_folder])},
        start_new_session=True,
    )
    output, errors = process.communicate(json.dumps([str(top), str(file), changes]).encode())
    if process.returncode:
        with journal.settled(top):
            problem = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError(errno.EIO, f"its process failed ({problem or process.returncode})")
    report = json.loads(output)
    if "conflicts" in report:
        raise ConflictError(report["conflicts"])
    if "error" in report:
        raise OSError(*report["error"])


def _main() -> None:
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


if __name__ == "__main__":
    _main()
