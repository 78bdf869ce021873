"""Runs the host's own programs."""

import errno
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from agent_sandbox import _settings
from agent_sandbox._errors import BackendUnavailableError, SandboxError, file_error

SYSTEM_PATH = "/usr/bin:/bin:/usr/sbin:/sbin"
_WATCH_SECONDS = 0.1


class ToolFailed(Exception):
    """A program failed. The caller knows what that means for the user, and says so."""


def system_tool(name: str) -> Path | None:
    found = shutil.which(name, path=SYSTEM_PATH)
    return Path(found) if found else None


def configured_file(variable: str) -> Path | None:
    """The file that an environment variable names, if it is set."""
    if not (value := os.environ.get(variable)):
        return None
    if not (path := Path(shutil.which(value) or value).expanduser().absolute()).is_file():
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
) -> bytes:
    """`watch` is called again and again while the program runs, and ends it by raising."""
    name, pipe = Path(argv[0]).name, subprocess.PIPE
    try:
        process = subprocess.Popen(argv, cwd=cwd, env=env, stdin=pipe, stdout=pipe, stderr=pipe)
    except OSError as error:
        raise ToolFailed(f"{argv[0]} cannot be run: {error.strerror}") from None
    deadline, unsent = time.monotonic() + timeout, feed or None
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
    if process.returncode not in accept:
        said = (stderr or stdout).decode(errors="replace").strip()
        raise disk_full_error(said) or ToolFailed(f"{name} failed: {said[-1500:]}")
    return stdout


def disk_full_error(output: str) -> SandboxError | None:
    """Other programs report a full disk in their own words, among much else."""
    if any(sign in output.lower() for sign in ("no space left", "disk quota", "enough free space")):
        return file_error(
            errno.ENOSPC,
            f"Cannot write to the cache at {_settings.home()}: no space left on the disk. "
            "Free some space, or set AGENT_SANDBOX_HOME to a folder on another disk.",
        )
    return None
