"""Finds or fetches Firecracker and its jailer."""

import platform
import re
import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path

from agent_sandbox._backends import host
from agent_sandbox._backends.programs import find_program
from agent_sandbox._cache.cache import cached, digest, file_fingerprints
from agent_sandbox._provision.downloads import Download
from agent_sandbox._provision.tools import ToolFailed, run_tool

_RELEASE = "v1.16.1"
UPSTREAM = {
    machine: Download(
        "https://github.com/firecracker-microvm/firecracker/releases/download/"
        f"{_RELEASE}/firecracker-{_RELEASE}-{machine}.tgz",
        "sha256",
        sha256,
    )
    for machine, sha256 in {
        "x86_64": "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6",
        "aarch64": "8d0e69f6d6f9a1724551f607f18504052c16c1828ee3d4d7b6e6c73380871e0e",
    }.items()
}
_MIN_VERSION = (1, 12, 0)
_VARIABLE = "AGENT_SANDBOX_FIRECRACKER"


@dataclass(frozen=True)
class Binaries:
    firecracker: Path
    jailer: Path | None
    version: str


def find_binaries() -> Binaries:
    return find_program(
        _VARIABLE,
        ["firecracker"],
        _adopt,
        [_from_upstream],
        missing="`firecracker` is missing and cannot be fetched",
        remedy=f"Put upstream's `firecracker` and `jailer` on the PATH, or set {_VARIABLE} to the "
        "first.",
    )


def _adopt(firecracker: Path) -> Binaries:
    """Copy the programs into the cache, where each VM's folder can have a hard link to them."""
    sources = {"firecracker": firecracker}
    if jailer := _find_jailer(firecracker):
        sources["jailer"] = jailer

    def copy(entry: Path) -> None:
        for name, source in sources.items():
            shutil.copyfile(source, entry / name)
        _check_and_record(entry, str(firecracker))

    key = digest("firecracker", file_fingerprints(sources.values()))
    return _read(cached("programs", key, copy))


def _find_jailer(firecracker: Path) -> Path | None:
    beside = firecracker.with_name(firecracker.name.replace("firecracker", "jailer"))
    if beside != firecracker and beside.is_file():
        return beside
    on_path = shutil.which("jailer")
    return Path(on_path) if on_path else None


def _from_upstream() -> Binaries:
    download = host.download_for_this_cpu(UPSTREAM)
    build = f"{_RELEASE}-{platform.machine()}"

    def fetch(entry: Path) -> None:
        archive = entry / "release.tgz"
        download.save(archive)
        with tarfile.open(archive) as release:
            for name in ("firecracker", "jailer"):
                member = release.extractfile(f"release-{build}/{name}-{build}")
                (entry / name).write_bytes(member.read() if member else b"")
        archive.unlink()
        _check_and_record(entry, download.url)

    return _read(cached("programs", digest("firecracker", download.digest), fetch))


def _check_and_record(entry: Path, origin: str) -> None:
    for program in entry.iterdir():
        program.chmod(0o555)
    try:
        output = run_tool(entry / "firecracker", "--version", timeout=60).decode(errors="replace")
    except ToolFailed:
        output = ""
    match = re.match(r"Firecracker v((\d+)\.(\d+)\.(\d+)\S*)", output)
    if match is None:
        raise ToolFailed(f"{origin} is not Firecracker, or cannot run here")
    numbers = tuple(map(int, match.groups()[1:]))
    if numbers < _MIN_VERSION:
        raise ToolFailed(f"{origin} is version {match[1]}, and the oldest that works is 1.12")
    if numbers == (1, 16, 0):
        raise ToolFailed(f"{origin} is version 1.16.0, whose vsock hangs after a restore")
    if b"/ld-linux" in (entry / "firecracker").read_bytes()[:4096]:
        raise ToolFailed(f"{origin} is linked dynamically, and only a static build runs in a jail")
    (entry / "version").write_text(match[1])


def _read(entry: Path) -> Binaries:
    jailer = entry / "jailer"
    version = (entry / "version").read_text()
    return Binaries(entry / "firecracker", jailer if jailer.exists() else None, version)
