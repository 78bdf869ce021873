"""Unpacks Debian packages into the cache. It uses the host's mirror and keys, not apt's state."""

import os
import platform
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agent_sandbox._cache.cache import progress, section
from agent_sandbox._provision.tools import SYSTEM_PATH, ToolFailed, run_tool, system_tool

# The host's hooks are cleared, because they would clean or refresh the host's own apt state.
_CONFIGURATION = """
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
Dir::State::Lists "{folder}/lists";
Dir::Cache "{folder}/cache";
Acquire::Languages "none";
Acquire::Retries "2";
"""
_OWN_SOURCES = """
Dir::Etc::SourceList "{folder}/sources.list";
Dir::Etc::SourceParts "/dev/null";
"""


def codename() -> str | None:
    """The host's Debian release, or None on any other system."""
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return None
    is_debian = release.get("ID") == "debian" and system_tool("apt-get")
    return release.get("VERSION_CODENAME") if is_debian else None


class Archive:
    """Debian's package archive, read through a private apt state in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def dependencies(self, package: str) -> list[str]:
        return re.findall(r"Depends: ([^<\s]+)", self.apt("apt-cache", "depends", package))

    def unpack(self, package: str, into: Path) -> None:
        progress(f"Fetching Debian's {package}")
        self.apt("apt-get", "download", package)
        (deb,) = self._folder.glob("*.deb")
        run_tool("dpkg-deb", "--extract", deb, into, env=environment())
        deb.unlink()

    def apt(self, program: str, *arguments: str) -> str:
        argv = (program, "-c", str(self._folder / "apt.conf"), *arguments)
        return run_tool(*argv, cwd=self._folder, env=environment()).decode()


@contextmanager
def archive(*, backports: bool = False) -> Iterator[Archive]:
    sources = host_sources(backports=backports)
    with tempfile.TemporaryDirectory(prefix="apt-", dir=section("scratch")) as name:
        folder = Path(name)
        configure(folder, folder, sources)
        packages = Archive(folder)
        packages.apt("apt-get", "update")
        yield packages


def configure(folder: Path, seen_as: Path, sources: str | None) -> None:
    """Fill `folder` with an apt.conf and an empty state, for an apt that finds it at `seen_as`.

    Without `sources`, that apt keeps its own.
    """
    for needed in ("lists/partial", "cache/archives/partial"):
        (folder / needed).mkdir(parents=True)
    configuration = _CONFIGURATION
    if sources is not None:
        (folder / "sources.list").write_text(sources)
        configuration += _OWN_SOURCES
    (folder / "apt.conf").write_text(configuration.format(folder=seen_as))


def host_sources(*, backports: bool = False) -> str:
    """Return a sources.list with the host's mirrors of its release's main component."""
    release = codename()
    if release is None:
        raise ToolFailed("this host is not Debian, whose packages are the other source")
    query = ("indextargets", "--no-release-info", "--format", "$(REPO_URI) $(RELEASE) $(COMPONENT)")
    targets = run_tool("apt-get", *query, env=environment()).decode().splitlines()
    # Only Debian's own suites are used, so that a third party's outage cannot stop a build.
    suites = re.compile(rf"(\S+) ((?:{release}|(?:old)?stable)(?:-security|-updates)?) main")
    found = sorted({(match[1], match[2]) for match in map(suites.fullmatch, targets) if match})
    found = [(mirror, suite) for mirror, suite in found if release in suite] or found
    if not found:
        raise ToolFailed(f"apt has no source for Debian {release}")
    if backports:
        found += [(mirror, f"{release}-backports") for mirror, suite in found if "-" not in suite]
    lines = "".join(f"deb {mirror} {suite} main\n" for mirror, suite in found)
    # From a `file:` mirror, apt would leave the packages where they are.
    return lines.replace("deb file:", "deb copy:")


def environment() -> dict[str, str]:
    return os.environ | {"LC_ALL": "C", "PATH": SYSTEM_PATH}
