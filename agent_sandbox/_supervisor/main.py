"""The supervisor's life: wait for the host process to end, and then clean up after it."""

import shutil
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress

from agent_sandbox._supervisor.host_pipe import HostPipe
from agent_sandbox._supervisor.messages import AddCleanupCommand

_PIPE_FD = 0
_CONTROL_FD = 1
_COMMAND_TIMEOUT_SECONDS = 60


def main() -> None:
    private_folder = sys.argv[1]
    pipe = HostPipe(_PIPE_FD)
    try:
        _serve(pipe)
    finally:
        _run_all(pipe.cleanup_commands.values())
        shutil.rmtree(private_folder, ignore_errors=True)


def _serve(pipe: HostPipe) -> None:
    """Return once the host process has ended, and no supervised process is left."""
    while pipe.is_open:
        if pipe.host_pid is not None:
            # This module can be imported only on Linux.
            from agent_sandbox._supervisor.processes import supervise

            supervise(pipe, _CONTROL_FD, pipe.host_pid)
            return
        pipe.read()


def _run_all(commands: Iterable[AddCleanupCommand]) -> None:
    quiet = subprocess.DEVNULL
    running = []
    for command in commands:
        with suppress(OSError):
            process = subprocess.Popen(
                command.argv, env=command.env, stdin=quiet, stdout=quiet, stderr=quiet
            )
            running.append(process)
    for process in running:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_COMMAND_TIMEOUT_SECONDS)
