"""Finds or fetches `runsc`."""

import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from agent_sandbox._backends import host
from agent_sandbox._backends.programs import find_program
from agent_sandbox._cache.cache import cached, digest, existing
from agent_sandbox._provision import debian
from agent_sandbox._provision.downloads import Download
from agent_sandbox._provision.tools import ToolFailed, run_tool

# No hash of the aarch64 build is on record, so there it comes from the PATH or from Debian.
UPSTREAM = {
    "x86_64": Download(
        "https://storage.googleapis.com/gvisor/releases/release/20250820.0/x86_64/runsc",
        "sha512",
        "d6c12a4cb4f714bfcba6fd6611ad4ca73fd88dce790a083d2ceda807cd7e074c"
        "0131d5dd2a3490399e8be91feed9afe450793e9708dacddc4afc99ee6e5c3d2e",
    )
}
_MIN_VERSION = "20240729"
_VARIABLE = "AGENT_SANDBOX_RUNSC"


@dataclass(frozen=True)
class Runsc:
    path: Path
    version: str


def find_runsc() -> Runsc:
    return find_program(
        _VARIABLE,
        ["runsc"],
        _checked,
        [partial(_fetched, key, fetch) for key, fetch in _sources()],
        missing="`runsc` is missing and cannot be fetched",
        remedy=f"Install gVisor {_MIN_VERSION} or later on the PATH, or set {_VARIABLE} to its "
        "`runsc`.",
    )


def _sources() -> list[tuple[str, Callable[[Path], None]]]:
    pinned = [download.digest for download in UPSTREAM.values()]
    sources = {digest("runsc", *pinned): _download, digest("runsc", "debian"): _unpack}
    # A cached source comes first, or a host with no internet would try to download each time.
    return sorted(sources.items(), key=lambda source: not existing("programs", source[0]))


def _fetched(key: str, fetch: Callable[[Path], None]) -> Runsc:
    return _checked(cached("programs", key, fetch) / "runsc")


def _checked(path: Path) -> Runsc:
    output = run_tool(path, "--version", timeout=60).decode(errors="replace")
    match = re.match(r"runsc version (\S+)", output)
    if match is None:
        raise ToolFailed(f"{path} is not runsc")
    version = match[1]
    date = re.search(r"20\d{6}", version)
    if date and date[0] < _MIN_VERSION:
        raise ToolFailed(
            f"{path} is version {version}, and the oldest that works is {_MIN_VERSION}"
        )
    return Runsc(path, version)


def _download(entry: Path) -> None:
    host.download_for_this_cpu(UPSTREAM).save(entry / "runsc")
    (entry / "runsc").chmod(0o755)


def _unpack(entry: Path) -> None:
    needs_backport = debian.codename() == "bookworm"
    with debian.archive(backports=needs_backport) as archive:
        archive.unpack("runsc/bookworm-backports" if needs_backport else "runsc", entry / "package")
    (entry / "package/usr/bin/runsc").rename(entry / "runsc")
    shutil.rmtree(entry / "package")
    _checked(entry / "runsc")
