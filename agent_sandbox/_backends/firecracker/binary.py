"""Finds or fetches Firecracker and its jailer."""

import re
import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path

from agent_sandbox._errors import BackendUnavailableError
from agent_sandbox._provision.cache import cached, digest, stamps
from agent_sandbox._provision.downloads import Download
from agent_sandbox._provision.tools import ToolFailed, configured_file, run_tool

_RELEASE = "v1.16.1"
UPSTREAM = Download(
    "https://github.com/firecracker-microvm/firecracker/releases/download/"
    f"{_RELEASE}/firecracker-{_RELEASE}-x86_64.tgz",
    "sha256",
    "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6",
)
_OLDEST = (1, 12, 0)
_VARIABLE = "AGENT_SANDBOX_FIRECRACKER"


@dataclass(frozen=True)
class Binaries:
    firecracker: Path
    jailer: Path | None
    version: str


def find_binaries() -> Binaries:
    if configured := configured_file(_VARIABLE):
        try:
            return _adopt(configured)
        except ToolFailed as error:
            raise BackendUnavailableError(f"{error}. Correct {_VARIABLE}, or unset it.") from None
    problems = []
    if on_path := shutil.which("firecracker"):
        try:
            return _adopt(Path(on_path).absolute())
        except ToolFailed as error:
            problems.append(str(error))
    try:
        return _read(cached("programs", digest("firecracker", UPSTREAM.digest), _download))
    except ToolFailed as error:
        problems.append(str(error))
    raise BackendUnavailableError(
        f"`firecracker` is missing and cannot be fetched: {'; '.join(problems)}. Put upstream's "
        f"`firecracker` and `jailer` on the PATH, or set {_VARIABLE} to the first."
    )


def _adopt(firecracker: Path) -> Binaries:
    """Copy the programs into the cache, where each VM's folder can have a hard link to them."""
    beside = firecracker.with_name(firecracker.name.replace("firecracker", "jailer"))
    jailer = beside if beside != firecracker and beside.is_file() else shutil.which("jailer")
    sources = {"firecracker": firecracker} | ({"jailer": Path(jailer)} if jailer else {})

    def copy(entry: Path) -> None:
        for name, source in sources.items():
            shutil.copyfile(source, entry / name)
        _finish(entry, str(firecracker))

    return _read(cached("programs", digest("firecracker", stamps(sources.values())), copy))


def _download(entry: Path) -> None:
    UPSTREAM.save(archive := entry / "release.tgz")
    with tarfile.open(archive) as release:
        for name in ("firecracker", "jailer"):
            member = release.extractfile(f"release-{_RELEASE}-x86_64/{name}-{_RELEASE}-x86_64")
            (entry / name).write_bytes(member.read() if member else b"")
    archive.unlink()
    _finish(entry, UPSTREAM.url)


def _finish(entry: Path, origin: str) -> None:
    for program in entry.iterdir():
        program.chmod(0o555)
    try:
        said = run_tool(entry / "firecracker", "--version", timeout=60).decode(errors="replace")
    except ToolFailed:
        said = ""
    if not (match := re.match(r"Firecracker v((\d+)\.(\d+)\.(\d+)\S*)", said)):
        raise ToolFailed(f"{origin} is not Firecracker, or cannot run here")
    if (numbers := tuple(map(int, match.groups()[1:]))) < _OLDEST:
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
