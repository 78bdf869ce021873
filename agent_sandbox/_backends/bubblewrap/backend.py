"""Starts guests under `bwrap`, with a socket pair as their standard input."""

import os
import platform
import re
import socket
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from agent_sandbox._backends import host, inputs_folder, namespaces
from agent_sandbox._backends.base import (
    Backend,
    Launcher,
    Machine,
    MachineFailed,
    Resources,
    SupervisedLimits,
)
from agent_sandbox._backends.bubblewrap import seccomp
from agent_sandbox._backends.capabilities import (
    LIMITS,
    UNPRIVILEGED_REASONS,
    Capabilities,
    Capability,
)
from agent_sandbox._backends.programs import find_program
from agent_sandbox._bridge import in_thread, run_to_completion
from agent_sandbox._errors import BackendUnavailableError
from agent_sandbox._images.image import Image
from agent_sandbox._images.rootfs import RootFS, build_rootfs
from agent_sandbox._images.runtime import INIT
from agent_sandbox._policy import Isolation
from agent_sandbox._protocol.byte_stream import ByteStream, SocketStream
from agent_sandbox._provision.tools import ToolFailed, run_tool
from agent_sandbox._supervisor.client import SupervisedProcess, supervisor
from agent_sandbox._supervisor.messages import EnforceProcessLimits
from agent_sandbox._warnings import warn_once

_VARIABLE = "AGENT_SANDBOX_BWRAP"


class BubblewrapMachine(Machine, SupervisedLimits):
    process: SupervisedProcess

    def __init__(self, launcher: "BubblewrapLauncher", resources: Resources) -> None:
        super().__init__(resources)
        self._launcher = launcher

    async def start(self, snapshot: Path | None) -> ByteStream:
        inputs_folder.make(self.folder)
        (self.folder / "seccomp").write_bytes(seccomp.program(platform.machine()))
        ours, theirs = socket.socketpair()
        self._cleanup.enter_context(ours)
        with theirs:
            self.process = supervisor().spawn(
                self._launcher.command(self.resources),
                self.folder,
                stdin=theirs,
                visible_cpus=self.resources.cpus,
            )
        return SocketStream(ours)

    async def enforce_limits(self) -> None:
        limits = EnforceProcessLimits(
            folders=["/workspace", "/run"], memory_mb=self.resources.memory_mb
        )
        if not await self.process.enforce(limits):
            raise MachineFailed("it exited")

    async def attach_inputs(self, folder: Path) -> None:
        await run_to_completion(in_thread(inputs_folder.mirror, folder, self.folder / "inputs"))


@dataclass
class BubblewrapLauncher(Launcher):
    bwrap: Path
    rootfs: RootFS
    as_root: bool
    landlock: bool

    def __post_init__(self) -> None:
        self.root = self.rootfs.tree
        self.preload = self.rootfs.preload

    def machine(self, resources: Resources) -> Machine:
        return BubblewrapMachine(self, resources)

    def command(self, resources: Resources) -> list[str | Path]:
        # This module can be imported only on Linux.
        from agent_sandbox._backends.bubblewrap import enter

        host_uid = host.unused_uid() if self.as_root else 0
        user = str(enter.USER_ID)
        argv: list[str | Path] = [sys.executable, "-I", "-S", enter.__file__, self.rootfs.tree]
        argv += [str(resources.disk_mb), str(resources.run_mb), str(host_uid)]
        argv += [self.bwrap, "--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts"]
        argv += ["--unshare-cgroup", "--uid", user, "--gid", user, "--hostname", "sandbox"]
        argv += ["--ro-bind", f"{enter.STAGE}/root", "/"]
        argv += ["--ro-bind", f"{enter.STAGE}/inputs", "/inputs"]
        argv += ["--proc", "/proc", "--dev", "/dev"]
        argv += ["--bind", f"{enter.STAGE}/run", "/run"]
        for folder in enter.WRITABLE:
            argv += ["--bind", f"{enter.STAGE}/disk/{os.path.basename(folder)}", folder]
        argv += ["--remount-ro", "/dev", "--chdir", "/", "--seccomp", str(enter.FILTER_FD)]
        argv += ["--as-pid-1", "--new-session", "--die-with-parent"]
        argv += [INIT, "stdio"]
        if self.landlock:
            argv.append("landlock")
        if unshare := namespaces.own_unshare():
            argv.insert(0, unshare)  # With no options, it only passes its AppArmor profile on.
        return argv


class Bubblewrap(Backend):
    name = "bubblewrap"
    title = "Bubblewrap"
    isolation = "shared-kernel"
    capabilities = Capabilities.of(*LIMITS, Capability.SHARED_DISK, reasons=UNPRIVILEGED_REASONS)
    variables = (_VARIABLE,)

    def check_host(self) -> None:
        host.require_linux()
        if problem := namespaces.user_namespace_problem() or namespaces.masked_proc_problem():
            raise BackendUnavailableError(problem)

    def capabilities_here(self) -> Capabilities:
        if host.kernel_version() >= (5, 14):
            return self.capabilities
        why = "before Linux 5.14, it counts all of a user's processes. Use a newer kernel."
        return self.capabilities.without({Capability.PROCESS_LIMIT: why})

    def provision(self) -> str:
        path, version = _find_bwrap()
        return f"bubblewrap {version} at {path}"

    def prepare(self, image: Image, min_isolation: Isolation | None = None) -> Launcher:
        bwrap, _ = _find_bwrap()
        return BubblewrapLauncher(bwrap, build_rootfs(image), host.is_real_root(), _has_landlock())


def _find_bwrap() -> tuple[Path, str]:
    def checked(path: Path) -> tuple[Path, str]:
        output = run_tool(path, "--version", timeout=60).decode(errors="replace")
        match = re.match(r"bubblewrap (\S+)", output)
        if match is None:
            raise ToolFailed(f"{path} is not bubblewrap")
        return path, match[1]

    remedy = f"Install the `bubblewrap` package, or set {_VARIABLE} to its `bwrap`."
    return find_program(_VARIABLE, ["bwrap"], checked, missing="`bwrap` is missing", remedy=remedy)


@cache
def _has_landlock() -> bool:
    """Version 1 does not count, as it would forbid moving a file from one folder to another."""
    if host.landlock_version() >= 2:
        return True
    warn_once(
        "Bubblewrap's guests have namespaces and seccomp, but no Landlock. That needs Linux 5.19 "
        "or later, with `landlock` among the security modules that it starts."
    )
    return False


BACKEND = Bubblewrap()
