"""Finds or fetches `runsc`."""

import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from agent_sandbox._backends import host
from agent_sandbox._backends.programs import find_program
from agent_sandbox._cache.cache import cached, digest, existing
from agent_sandbox._provision import debian
from agent_sandbox._provision.downloads import Download
from agent_sandbox._provision.tools import ToolFailed, run_tool

# This is the last release that is one file.
RELEASE = "20260622.0"
UPSTREAM = {
    machine: Download(
        f"https://storage.googleapis.com/gvisor/releases/release/{RELEASE}/{machine}/runsc",
        "sha256",
        sha256,
    )
    for machine, sha256 in {
        "x86_64": "f18a948bf9c8bbb54eb998549a3a8d719a1c7de2efbe8fdd2ff0ee5fecd06f19",
        "aarch64": "62eee121f8c188e347c428acc96f111568ede3be37b906046b6f28bbe2cc40c0",
    }.items()
}
# Releases from July 2026 until this one still carry a copy of what is in their `gvisor-bin`.
_NEEDS_ITS_FOLDER = "20260914"
_MIN_VERSION = "20240729"
_VARIABLE = "AGENT_SANDBOX_RUNSC"


@dataclass(frozen=True)
class Runsc:
    path: Path
    version: str

    @property
    def date(self) -> str | None:
        """Its release's day, as YYYYMMDD. A build from source may not say."""
        match = re.search(r"20\d{6}", self.version)
        return match[0] if match else None

    def is_before(self, date: str) -> bool:
        return self.date is not None and self.date < date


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


@lru_cache(maxsize=8)
def _version_output(path: Path, _changed_at: int | None) -> str:
    """Each checkpoint and each restore needs the version, and asking takes a process."""
    return run_tool(path, "--version", timeout=60).decode(errors="replace")


def _checked(path: Path) -> Runsc:
    output = _version_output(path, path.stat().st_ctime_ns if path.exists() else None)
    match = re.match(r"runsc version (\S+)", output)
    if match is None:
        raise ToolFailed(f"{path} is not runsc")
    runsc = Runsc(path, match[1])
    if runsc.is_before(_MIN_VERSION):
        raise ToolFailed(
            f"{path} is version {runsc.version}, and the oldest that works is {_MIN_VERSION}"
        )
    if runsc.date and runsc.date >= _NEEDS_ITS_FOLDER:
        _require_its_folder(runsc)
    return runsc


def _require_its_folder(runsc: Runsc) -> None:
    """gVisor's kernel is a program of its own there, which runsc looks for beside itself."""
    folder = runsc.path.resolve().with_name("gvisor-bin")
    if not (folder / "gvisor_sentry").is_file():
        raise ToolFailed(
            f"{runsc.path} is version {runsc.version}, which needs the `gvisor-bin` folder of its "
            f"release beside it. Unpack the whole release into {folder.parent}"
        )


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
