"""What stands between the host and a guest that has broken into its VMM."""

import os
import platform
import sys
from abc import ABC, abstractmethod
from pathlib import Path

from agent_sandbox._backends import host, namespaces
from agent_sandbox._backends.firecracker import seccomp
from agent_sandbox._backends.firecracker.binary import Binaries
from agent_sandbox._provision.tools import ToolFailed, run_tool
from agent_sandbox._warnings import warn_once

API_SOCKET = "api"
# Firecracker connects to this socket when the guest dials the host's port 5000.
LISTENER = "vsock_5000"
_LANDLOCK_WITH_SIGNALS = 6
_ARGUMENTS = ("--api-sock", API_SOCKET, "--level", "Warn")


class Confinement(ABC):
    """Gives one VMM a root folder. Every path that the VMM is given is relative to it.

    The rest of the machine's folder is out of its reach.
    """

    needs_empty_network = False
    root_path = "root"

    def __init__(self, binaries: Binaries, folder: Path) -> None:
        self._binaries = binaries
        self._folder = folder
        self.root = folder / self.root_path
        self.root.mkdir(parents=True)

    @abstractmethod
    def command(self) -> list[str | Path]:
        """What to run, from within `root`."""

    def grant_write_access(self, path: Path) -> None:  # noqa: B027
        """Let the VMM write to a file or socket of ours."""


class Jail(Confinement):
    """Upstream's jailer: a chroot, a mount namespace and a user id that nothing else has."""

    needs_empty_network = True
    root_path = "firecracker/vm/root"

    def __init__(self, binaries: Binaries, folder: Path) -> None:
        super().__init__(binaries, folder)
        self._uid = host.unused_uid()

    def command(self) -> list[str | Path]:
        argv: list[str | Path] = [str(self._binaries.jailer), "--id", "vm"]
        argv += ["--uid", str(self._uid), "--gid", str(self._uid)]
        argv += ["--exec-file", self._binaries.firecracker, "--chroot-base-dir", self._folder]
        return [*argv, "--", *_ARGUMENTS]

    def grant_write_access(self, path: Path) -> None:
        os.chown(path, self._uid, self._uid)


class Namespaces(Confinement):
    """A jail without root. The second, unmapped user namespace drops every capability."""

    def command(self) -> list[str | Path]:
        os.link(self._binaries.firecracker, self.root / "firecracker")
        (self.root / "dev").mkdir()
        (self.root / "dev/kvm").touch()
        unshare = namespaces.unshare()
        outer = ("--map-root-user", "--mount", "--net", "--ipc")
        mount_kvm = ("sh", "-c", 'mount --bind /dev/kvm dev/kvm && exec "$@"', "sh")
        inner = ("--user", "--root=.")
        return [unshare, *outer, *mount_kvm, unshare, *inner, "/firecracker", *_ARGUMENTS]


class Landlock(Confinement):
    """Where namespaces are blocked: no file but its own, and no socket but our listener."""

    def command(self) -> list[str | Path]:
        os.link(self._binaries.firecracker, self.root / "firecracker")
        return [*_enter_landlock(), "./firecracker", *_ARGUMENTS]


class SeccompOnly(Confinement):
    def command(self) -> list[str | Path]:
        return [self._binaries.firecracker, *_ARGUMENTS]


def best_confinement(binaries: Binaries) -> type[Confinement]:
    if host.is_real_root():
        if binaries.jailer is not None:
            return Jail
        warn_once(
            "Firecracker's `jailer` is not beside it or on the PATH, so each VMM runs in "
            "namespaces but keeps root's user id. Put the jailer there."
        )
    problem = namespaces.user_namespace_problem()
    if problem is None:
        return Namespaces
    try:
        run_tool(*_enter_landlock(), cwd=Path("/"), timeout=60)
    except ToolFailed as error:
        warn_once(
            "Each Firecracker VMM has only its seccomp filter, as Landlock cannot confine it here "
            f"({error.stderr.strip() or error}). For a jail, {problem}"
        )
        return SeccompOnly
    gaps = "see which files exist"
    if host.landlock_version() < _LANDLOCK_WITH_SIGNALS:
        gaps += ", and end this user's other processes"
    warn_once(
        f"Each Firecracker VMM is confined by Landlock, so a guest that broke into one could "
        f"{gaps}. For a jail, {problem}"
    )
    return Landlock


def _enter_landlock() -> list[str | Path]:
    seccomp_filter = seccomp.program(platform.machine())
    script = Path(__file__).with_name("enter.py")
    return [sys.executable, "-I", "-S", script, seccomp_filter.hex(), LISTENER]
