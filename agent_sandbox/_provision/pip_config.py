"""Asks the host's pip for its settings, such as its indexes, proxy and certificates.

This runs `pip config debug`. `pip config list` is easier to parse, but in recent releases it
repeats an option for each file that sets it, in an order that does not show which one wins.
"""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from agent_sandbox._errors import ImageError

_TIMEOUT_SECONDS = 60
# In both, a later one overrides an earlier one.
_FILE_KINDS = ("global", "user", "site", "env")
_SECTIONS = ("global", "install")
# The host's values for these would hide pip's report, narrow it, or copy its passwords to a log.
_REPORT_ENVIRONMENT = {
    "PIP_GLOBAL": "0",
    "PIP_ISOLATED": "0",
    "PIP_LOG": os.devnull,
    "PIP_NO_COLOR": "1",
    "PIP_QUIET": "0",
    "PIP_SITE": "0",
    "PIP_USER": "0",
    "PIP_VERBOSE": "0",
    "PYTHONIOENCODING": "utf-8",
}
_FILE_LINE = re.compile(r"  (?P<path>\S.*), exists: (True|False)")
_OPTION_LINE = re.compile(r"    (?P<key>[^\s:/]+\.[\w-]+):( (?P<value>.*))?")


class PipConfigError(ImageError):
    """The host's pip cannot report its settings."""


@dataclass(frozen=True)
class _Report:
    """What pip reported, and the state of the host that it was true for."""

    options: dict[str, str]
    """The options in pip's files, by keys such as `global.index-url`."""
    environment: dict[str, str]
    files: dict[Path, bytes | None]
    """Every file that pip looked for, with its content if it had one."""

    def is_current(self) -> bool:
        if self.environment != dict(os.environ):
            return False
        return all(_content_of(path) == content for path, content in self.files.items())


_last_report: _Report | None = None


def pip_settings() -> dict[str, str]:
    """Return the options that `pip install` would use, by names such as `index-url`.

    This blocks. pip is run again only when the environment or one of pip's files has changed.

    Raises:
        PipConfigError: pip cannot run, or cannot read one of its files.
    """
    global _last_report
    report = _last_report
    if report is None or not report.is_current():
        report = _ask_pip()
        _last_report = report

    # Like pip, this treats an empty value as unset.
    settings = {}
    for section in _SECTIONS:
        for key, value in report.options.items():
            if key.startswith(f"{section}.") and value:
                settings[key.removeprefix(f"{section}.")] = value
    for variable, value in report.environment.items():
        if variable.startswith("PIP_") and value:
            settings[variable.removeprefix("PIP_").lower().replace("_", "-")] = value
    return settings


def _ask_pip() -> _Report:
    environment = dict(os.environ)
    try:
        output = subprocess.check_output(
            # With -P, a `pip.py` in the working folder is not run in place of pip.
            [sys.executable, "-P", "-m", "pip", "config", "debug"],
            env=environment | _REPORT_ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_TIMEOUT_SECONDS,
            encoding="utf-8",
            errors="replace",
        )
    except (OSError, subprocess.SubprocessError):
        # pip's own message is left out, because it may quote a line that holds a password.
        raise PipConfigError(
            "The host's pip cannot read its settings. "
            f"Run `{sys.executable} -m pip config debug` to see why."
        ) from None
    options, paths = _parse_report(output)
    return _Report(options, environment, {path: _content_of(path) for path in paths})


def _parse_report(output: str) -> tuple[dict[str, str], list[Path]]:
    """Return the options that win, and the paths of the files that pip looked for."""
    options: dict[str, str] = {}
    paths = []
    blocks = _blocks_by_heading(output)
    for kind in _FILE_KINDS:
        key = None
        for line in blocks.get(kind, []):
            if match := _FILE_LINE.fullmatch(line):
                paths.append(Path(match["path"]))
                key = None
            elif match := _OPTION_LINE.fullmatch(line):
                key = match["key"]
                options[key] = match["value"] or ""
            elif key is not None:  # The value goes on over several lines.
                options[key] = f"{options[key]}\n{line.strip()}".strip()
    return options, paths


def _blocks_by_heading(output: str) -> dict[str, list[str]]:
    """Group the indented lines under the heading, such as `user:`, that precedes them."""
    blocks: dict[str, list[str]] = {}
    block: list[str] = []
    for line in output.splitlines():
        if line.startswith(" "):
            block.append(line)
        elif line:
            block = blocks.setdefault(line.removesuffix(":"), [])
    return blocks


def _content_of(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None
