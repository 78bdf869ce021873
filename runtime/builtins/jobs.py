"""A model's background commands. Each is a folder of files, so it follows every checkpoint."""

import fcntl
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

from ..processes import signal_session

_JOBS = Path("/tmp/.jobs")
# The outer bash outlives a `kill` of the group, and holds the lock on its input while it runs.
_SCRIPT = """trap : TERM
(trap - TERM; eval "$(<"$1/command")") </dev/null
echo $? >"$1/exit-code"
"""
_POLL_SECONDS = 0.05
_STOP_SECONDS = 2
_MAX_OUTPUT_BYTES = 4 << 20


def start(bash: str, environment: dict[str, str], command: str) -> None:
    _JOBS.mkdir(exist_ok=True)
    for number in count(1):
        with suppress(FileExistsError):
            (_JOBS / str(number)).mkdir()
            break
    job = _JOBS / str(number)
    (job / "command").write_bytes(command.encode(errors="replace"))
    with open(job / "command", "rb") as lock, open(job / "output", "ab") as output:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = subprocess.Popen(
            ["/bin/bash", "-c", _SCRIPT, "bash", job],
            executable=bash,
            env=environment,
            stdin=lock,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    (job / "pid").write_text(str(process.pid))
    print(f"Job {number} has started. Read its output with job_output.")


def report(job: int, wait: float, stop: bool) -> None:
    """Print what the job has written since the last report, and then its state."""
    folder = _JOBS / str(job)
    if not (folder / "pid").exists():
        numbers = sorted((path.parent.name for path in _JOBS.glob("*/pid")), key=int)
        sys.exit(f"There is no job {job}. The jobs are: {', '.join(numbers) or 'none'}.")
    _wait_for(folder, wait)
    for number in (signal.SIGTERM, signal.SIGKILL) if stop else ():
        # What it started may outlive it, or have a process group of its own.
        signal_session(int((folder / "pid").read_text()), number)
        _wait_for(folder, _STOP_SECONDS)
    # The state is read first, so that a job which has ended has no output left over.
    state = _state_of(folder)
    _print_new_output(folder)
    print(f"[Job {job} {state}.]")


def _state_of(folder: Path) -> str:
    if _is_running(folder):
        return "is still running"
    with suppress(OSError, ValueError):
        return f"has ended with exit code {int((folder / 'exit-code').read_text())}"
    return "was killed"


def _is_running(folder: Path) -> bool:
    with open(folder / "command", "rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _wait_for(folder: Path, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while _is_running(folder) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _print_new_output(folder: Path) -> None:
    position = 0
    with suppress(OSError, ValueError):
        position = int((folder / "position").read_text())
    with open(folder / "output", "rb") as output:
        size = output.seek(0, os.SEEK_END)
        start = output.seek(max(position, size - _MAX_OUTPUT_BYTES))
        text = output.read(max(size - start, 0)).decode(errors="replace")
    if start > position:
        print(f"[{start - position:,} earlier bytes are in {folder}/output]")
    if text:
        print(text.removesuffix("\n"))
    (folder / "position").write_text(str(size))
