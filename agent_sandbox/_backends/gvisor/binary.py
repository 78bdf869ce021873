"""Finds or fetches `runsc`."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from agent_sandbox._errors import BackendUnavailableError
from agent_sandbox._provision import debian
from agent_sandbox._provision.cache import cached, digest, existing
from agent_sandbox._provision.downloads import Download
from agent_sandbox._provision.tools import ToolFailed, configured_file, run_tool

UPSTREAM = Download(
    "https://storage.googleapis.com/gvisor/releases/release/20250820.0/x86_64/runsc",
    "sha512",
    "d6c12a4cb4f714bfcba6fd6611ad4ca73fd88dce790a083d2ceda807cd7e074c"
    "0131d5dd2a3490399e8be91feed9afe450793e9708dacddc4afc99ee6e5c3d2e",
)
_OLDEST = "20240729"
_VARIABLE = "AGENT_SANDBOX_RUNSC"


@dataclass(frozen=True)
class Runsc:
    path: Path
    version: str


def find_runsc() -> Runsc:
    if configured := configured_file(_VARIABLE):
        try:
            return _checked(configured)
        except ToolFailed as error:
            raise BackendUnavailableError(f"{error}. Correct {_VARIABLE}, or unset it.") from None
    problems = []
    sources = {digest("runsc", UPSTREAM.digest): _download, digest("runsc", "debian"): _unpack}
    if on_path := shutil.which("runsc"):
        try:
            return _checked(Path(on_path).absolute())
        except ToolFailed as error:
            problems.append(str(error))
    # What is already here comes first, or a host with no internet would try to download each time.
    for key in sorted(sources, key=lambda key: not existing("programs", key)):
        try:
            return _checked(cached("programs", key, sources[key]) / "runsc")
        except ToolFailed as error:
            problems.append(str(error))
    raise BackendUnavailableError(
        f"`runsc` is missing and cannot be fetched: {'; '.join(problems)}. Install gVisor "
        f"{_OLDEST} or later on the PATH, or set {_VARIABLE} to its `runsc`."
    )


def _checked(path: Path) -> Runsc:
    said = run_tool(path, "--version", timeout=60).decode(errors="replace")
    if not (match := re.match(r"runsc version (\S+)", said)):
        raise ToolFailed(f"{path} is not runsc")
    if (date := re.search(r"20\d{6}", match[1])) and date[0] < _OLDEST:
        raise ToolFailed(f"{path} is version {match[1]}, and the oldest that works is {_OLDEST}")
    return Runsc(path, match[1])


def _download(entry: Path) -> None:
    UPSTREAM.save(entry / "runsc")
    (entry / "runsc").chmod(0o755)


def _unpack(entry: Path) -> None:
    needs_backport = debian.codename() == "bookworm"
    with debian.archive(backports=needs_backport) as archive:
        archive.unpack("runsc/bookworm-backports" if needs_backport else "runsc", entry / "package")
    (entry / "package/usr/bin/runsc").rename(entry / "runsc")
    shutil.rmtree(entry / "package")
    _checked(entry / "runsc")
