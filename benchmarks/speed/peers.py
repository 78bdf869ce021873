"""What one might use instead: bare bubblewrap, and Google's `gvisor` package with the same runsc.

Neither keeps an interpreter, so each result is a new `python -c`, with the host's packages.
"""

import os
import subprocess
import sys

import gvisor
from measure import Figure, Trial, expect, timed

from agent_sandbox._backends.gvisor.binary import find_runsc

NAMES = ("bubblewrap", "`gvisor` package")


def named(figures: list[Figure]) -> dict[str, Figure]:
    return dict(zip(NAMES, figures, strict=False))


def bubblewrap(*argv: str) -> list[str]:
    return ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--dev", "/dev", *argv]


def gvisor_sandbox() -> gvisor.Sandbox:
    os.environ["RUNSC_PATH"] = str(find_runsc().path)
    folders = {sys.prefix, sys.base_prefix} - {"/usr"}
    mounts = [gvisor.Mount.bind(folder, folder, readonly=True) for folder in folders]
    return gvisor.Sandbox(mounts=mounts)


def call_bubblewrap(code: str, output: str) -> Trial:
    command = bubblewrap(sys.executable, "-c", code)
    return timed(lambda: expect(subprocess.check_output(command, text=True), output))


def call_gvisor(sandbox: gvisor.Sandbox, code: str, output: str) -> Trial:
    return timed(lambda: expect(sandbox.exec(sys.executable, "-c", code)[0], output))


def first_results(code: str, output: str) -> list[Trial]:
    def start_and_call() -> float:
        started = []
        starting = timed(lambda: started.append(gvisor_sandbox()))()
        with started[0] as sandbox:
            return starting + call_gvisor(sandbox, code, output)()

    return [call_bubblewrap(code, output), start_and_call]
