"""Runs the host's own programs."""

import errno
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from agent_sandbox import _settings
from agent_sandbox._errors import (
    BackendUnavailableError,
    SandboxError,
    file_error,
    raise_if_out_of_files,
)

SYSTEM_PATH = "/usr/bin:/bin:/usr/sbin:/sbin"
_WATCH_SECONDS = 0.1


class ToolFailed(Exception):
    """A host program failed, or is unusable. The caller turns this into an error with a remedy.

    Attributes:
        stderr: All that the program wrote to standard error, if it exited by itself.
        exit_code: Its exit code, or None if it did not start or did not finish.
    """

    def __init__(self, message: str, *, stderr: str = "", exit_code: int | None = None) -> None:
        super().__init__(message)
        self.stderr = stderr
        self.exit_code = exit_code


def system_tool(name: str) -> Path | None:
    found = shutil.which(name, path=SYSTEM_PATH)
    return Path(found) if found else None


def configured_file(variable: str) -> Path | None:
    """Return the file that an environment variable names, or None if it is not set."""
    value = os.environ.get(variable)
    if not value:
        return None
    path = Path(shutil.which(value) or value).expanduser().absolute()
    if not path.is_file():
        raise BackendUnavailableError(
            f"{variable} names {path}, which is not a file. Correct it, or unset it."
        )
    return path


def run_tool(
    *argv: str | Path,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    feed: bytes = b"",
    timeout: float = 1800,
    accept: Sequence[int] = (0,),
    watch: Callable[[], object] | None = None,
    output: IO[bytes] | None = None,
) -> bytes:
    """Run a program to its end, and return its standard output.

    `feed` is its standard input, and `accept` lists the exit codes that mean success. `watch` is
    called repeatedly while the program runs, and can kill it by raising an exception. With
    `output`, its standard output goes to that file instead.
    """
    name = Path(argv[0]).name
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(
            argv, cwd=cwd, env=env, stdin=pipe, stdout=output or pipe, stderr=pipe
        )
    except OSError as error:
        raise_if_out_of_files(error)
        raise ToolFailed(f"{argv[0]} cannot be run: {error.strerror}") from None
    deadline = time.monotonic() + timeout
    unsent = feed or None
    with process, ExitStack() as stack:
        stack.callback(process.kill)
        while True:
            try:
                stdout, stderr = process.communicate(unsent, _WATCH_SECONDS if watch else timeout)
                break
            except subprocess.TimeoutExpired:
                if watch is None or time.monotonic() > deadline:
                    raise ToolFailed(f"{name} did not finish in {timeout:g} s") from None
            unsent = None
            watch()
    stdout = stdout or b""
    if process.returncode not in accept:
        said = (stderr or stdout).decode(errors="replace").strip()
        raise disk_full_error(said) or ToolFailed(
            f"{name} failed: {said[-1500:]}",
            stderr=stderr.decode(errors="replace"),
            exit_code=process.returncode,
        )
    return stdout


def disk_full_error(output: str) -> SandboxError | None:
    """Return the error to raise if another program's output says that the disk is full."""
    if any(sign in output.lower() for sign in ("no space left", "disk quota", "enough free space")):
        return file_error(
            errno.ENOSPC,
            f"Cannot write to the cache at {_settings.home()}: no space left on the disk. "
            "Free some space, or set AGENT_SANDBOX_HOME to a folder on another disk.",
        )
    return None
