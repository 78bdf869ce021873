"""`agent-sandbox doctor --full`: runs the checks, and prints a report that is safe to publish."""

import logging
import os
import platform
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from importlib.metadata import version
from logging.handlers import BufferingHandler

from agent_sandbox._backends import host
from agent_sandbox._cli.anonymous import anonymous
from agent_sandbox._cli.console import stderr, stdout
from agent_sandbox._cli.escapes import escape_for_terminal
from agent_sandbox._cli.host_checks import (
    CHECKS,
    Check,
    CheckFailed,
    NotOffered,
    Trial,
    first_start,
)
from agent_sandbox._errors import SandboxError

_PASSED = "ok"
_FAILED = "FAILED"
_NOT_OFFERED = "absent"
_MAX_WARNINGS = 100
_NOTABLE_CPU_FLAGS = ("vmx", "svm", "hypervisor", "avx2", "avx512f", "amx_tile", "sve")


def report(backend_name: str) -> bool:
    """Print the report, and return whether no check failed."""
    started = time.perf_counter()
    _show("agent-microvm", f"{version('agent-microvm')}, on Python {_python()}")
    _show("system", _system())
    _show("processor", _processor())
    with ExitStack() as cleanup:
        # A warning may name the user's folders, so it is printed only as a part of the report.
        warnings = BufferingHandler(_MAX_WARNINGS)
        warnings.setLevel(logging.WARNING)
        logger = logging.getLogger("agent_sandbox")
        logger.addHandler(warnings)
        cleanup.callback(logger.removeHandler, warnings)
        trial = Trial(backend_name, cleanup)
        outcomes = Counter([_run(first_start, trial)])
        if not outcomes[_FAILED]:
            _show("backend", _backend(trial))
            outcomes.update(_run(check, trial) for check in CHECKS)
        for record in warnings.buffer:
            _show("warning", record.getMessage())
    _show(
        "result",
        f"{outcomes[_PASSED]} passed, {outcomes[_FAILED]} failed, {outcomes[_NOT_OFFERED]} absent, "
        f"{1 + len(CHECKS) - outcomes.total()} not run, in {time.perf_counter() - started:.0f} s",
    )
    return not outcomes[_FAILED]


def _run(check: Check, trial: Trial) -> str:
    name = check.__name__.replace("_", " ")
    started = time.perf_counter()
    try:
        with stderr.status(f"Checking: {name}"):
            outcome, details = _PASSED, check(trial)
    except NotOffered as error:
        outcome, details = _NOT_OFFERED, str(error)
    except (CheckFailed, SandboxError) as error:
        outcome, details = _FAILED, str(error)
    except Exception as error:  # A traceback would lose the other checks, and name folders.
        outcome, details = _FAILED, f"{type(error).__name__}: {error}"
    _show(name, details, f"{outcome:<6} {time.perf_counter() - started:6.2f} s  ")
    return outcome


def _show(name: str, details: str, columns: str = "") -> None:
    one_line = " ".join(anonymous(details).split())
    stdout.print(f"{name:<16}{columns}{escape_for_terminal(one_line)}")


def _backend(trial: Trial) -> str:
    try:
        programs = trial.backend.provision()
    except SandboxError as error:
        programs = str(error)
    return f"{trial.backend.name} ({trial.sandbox.isolation}): {programs}"


def _python() -> str:
    is_free_threaded = "t" in getattr(sys, "abiflags", "")
    return platform.python_version() + (" (free-threaded)" if is_free_threaded else "")


def _system() -> str:
    facts = [f"{platform.system()} {platform.release()}"]
    if sys.platform == "linux":
        with suppress(OSError):
            facts.append(platform.freedesktop_os_release()["PRETTY_NAME"])
        if host.is_in_container():
            facts.append("in a container")
        facts.append("as root" if os.geteuid() == 0 else "without root")
    return ", ".join(facts)


def _processor() -> str:
    facts = [f"{os.cpu_count()} x {platform.machine()}"]
    if sys.platform == "linux":
        cpu = dict(host.cpu())
        flags = (cpu.pop("flags", "") + cpu.pop("Features", "")).split()
        facts += [f"{name} {value}" for name, value in cpu.items()]
        facts += [flag for flag in _NOTABLE_CPU_FLAGS if flag in flags]
    return ", ".join(facts)
