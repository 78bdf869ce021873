"""The commands behind a model's tools for files and jobs. Each runs in a fork of this program.

So they need no program of the image's, and no argument passes through a shell.
"""

import gc
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable
from functools import partial

from ..files.children import become_user, close_all_but
from ..layout import WORKSPACE
from ..processes import Child, Processes, set_mark


def start(processes: Processes, name: str, mark: int, stdio: tuple[int, int, int]) -> Child:
    pid = os.fork()
    if pid:
        return processes.adopt(pid)
    exit_code = 1
    try:
        # The collector might close the parent's files, whose numbers are about to be reused.
        gc.disable()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setsid()
        set_mark(0, mark)
        for number, fd in enumerate(stdio):
            os.dup2(fd, number)
        close_all_but()
        become_user()
        os.chdir(WORKSPACE)
        exit_code = _run(_command(processes, name))
    finally:
        os._exit(exit_code)


def _command(processes: Processes, name: str) -> Callable[..., None]:
    from . import files, jobs, search

    bash = processes.hidden_interpreters.get("/bin/bash", "/bin/bash")
    commands: dict[str, Callable[..., None]] = {
        "read_file": files.read,
        "write_file": files.write,
        "edit_file": files.edit,
        "search": search.search,
        "start_job": partial(jobs.start, bash, processes.environment),
        "job_output": jobs.report,
    }
    return commands[name]


def _run(command: Callable[..., None]) -> int:
    """A command fails by `sys.exit(message)`, or by an error of the system's."""
    with open(0, "rb") as stdin, open(1, "w", encoding="utf-8", errors="replace") as sys.stdout:
        try:
            command(**json.load(stdin))
        except SystemExit as failure:
            print(failure)
        except OSError as error:
            print(f"{error.filename}: {error.strerror}" if error.filename else error.strerror)
        except Exception:
            print(traceback.format_exc(limit=-1))
        else:
            return 0
    return 1
