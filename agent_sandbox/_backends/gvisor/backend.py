"""Starts guests under `runsc`, with a socket pair as their standard input."""

import json
import socket
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from agent_sandbox._backends import host, inputs_folder, namespaces
from agent_sandbox._backends.base import (
    Freezable,
    Launcher,
    Machine,
    MachineFailed,
    Pausable,
    Resources,
    SnapshotBackend,
    Snapshottable,
    SupervisedLimits,
    SwapsVolumes,
)
from agent_sandbox._backends.capabilities import LIMITS, Capabilities, Capability
from agent_sandbox._backends.gvisor import file_limit
from agent_sandbox._backends.gvisor.binary import RELEASE, Runsc, find_runsc
from agent_sandbox._backends.gvisor.faults import known_fault
from agent_sandbox._bridge import in_thread, run_to_completion
from agent_sandbox._cache.cache import digest, file_fingerprints
from agent_sandbox._errors import BackendUnavailableError
from agent_sandbox._images.image import Image
from agent_sandbox._images.rootfs import RootFS, build_rootfs
from agent_sandbox._images.runtime import INIT
from agent_sandbox._policy import Isolation
from agent_sandbox._protocol.byte_stream import SEND_BYTES, ByteStream, SocketStream
from agent_sandbox._protocol.messages import Volume
from agent_sandbox._supervisor.client import SupervisedProcess, supervisor
from agent_sandbox._supervisor.messages import EnforceKernelLimits
from agent_sandbox._warnings import warn_once

# The state folder is relative, because a socket's path may not be longer than 107 bytes.
_FLAGS = ("--root=state", "--platform=systrap", "--network=none", "--ignore-cgroups")
_CONTAINER = "sandbox"
_GUEST_ROOT_CAPABILITIES = [
    "CAP_CHOWN",
    "CAP_DAC_OVERRIDE",
    "CAP_FOWNER",
    "CAP_KILL",
    "CAP_SETGID",
    "CAP_SETUID",
    "CAP_NET_ADMIN",
    "CAP_NET_BIND_SERVICE",
    "CAP_SYS_ADMIN",
    "CAP_SYS_CHROOT",
    "CAP_SYS_PTRACE",
    "CAP_SYS_RESOURCE",
]
# With direct file access, runsc lets the guest's root truncate a file on a read-only bind mount.
# As root we turn that access off, which also runs gVisor's kernel as `nobody`. An ordinary user has
# only one user id to map, which rules that out, so the folder is made read-only on the host's side.
_MOUNT_INPUTS_READ_ONLY = 'mount --bind -o ro inputs inputs && exec "$@"'
_WITHOUT_ROOT = ("--map-root-user", "--mount", "sh", "-c", _MOUNT_INPUTS_READ_ONLY, "sh")
# Only the releases between these two days cannot make do with a masked /proc.
_NEEDS_NEW_PROC = ("20240827", "20241101")
# From this day on, it saves the guest's network as a whole.
_RESTORES_ANY_CONNECTION = "20250603"


class GVisorMachine(Machine, Snapshottable, Pausable, Freezable, SupervisedLimits, SwapsVolumes):
    process: SupervisedProcess
    volume_slots = 64
    packs_volumes = False

    def __init__(self, launcher: "GVisorLauncher", resources: Resources) -> None:
        super().__init__(resources)
        self._launcher = launcher

    async def start(self, snapshot: Path | None) -> ByteStream:
        inputs = inputs_folder.make(self.folder)
        if snapshot and (snapshot / "inputs").exists():
            await run_to_completion(in_thread(inputs_folder.mirror, snapshot / "inputs", inputs))
        (self.folder / "config.json").write_text(json.dumps(self._oci_config()))
        action = ("restore", f"--image-path={snapshot}") if snapshot else ("run",)
        ours, theirs = socket.socketpair()
        # The default buffer holds less than a frame, and each wake-up of the guest is costly.
        for end in (ours, theirs):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BYTES)
        self._stream = SocketStream(self._cleanup.enter_context(ours))
        with theirs:
            self.process = supervisor().spawn(
                self._launcher.command(*action, _CONTAINER),
                self.folder,
                stdin=theirs,
                # A frozen guest would never see that its channel has closed.
                dies_with_supervisor=True,
                # The number of CPUs that a guest sees is the number that it could use at boot.
                visible_cpus=None if snapshot else self.resources.cpus,
            )
        return self._stream

    async def enforce_limits(self) -> None:
        limits = EnforceKernelLimits(
            memory_file="runsc-memory", memory_mb=self.resources.memory_mb, cpus=self.resources.cpus
        )
        if not await self.process.enforce(limits):
            raise MachineFailed("it exited")

    async def attach_inputs(self, folder: Path) -> Volume:
        return await self.attach_volume(folder, 0)

    async def attach_volume(self, folder: Path, slot: int) -> Volume:
        """gVisor cannot save a guest whose open file was replaced, so each volume is a new tree."""
        volume = inputs_folder.make(self.folder / "inputs", str(slot))
        await run_to_completion(in_thread(inputs_folder.mirror, folder, volume))
        return Volume(slot=slot, size=None)

    async def detach_volumes(self, slots: Collection[int]) -> None:
        names = {str(slot) for slot in slots}
        await run_to_completion(in_thread(inputs_folder.remove, self.folder / "inputs", names))

    async def snapshot(self, into: Path) -> None:
        inputs = self.folder / "inputs"
        if any(inputs.iterdir()):
            await in_thread(inputs_folder.mirror, inputs, inputs_folder.make(into))
        await self._runsc(
            "checkpoint", f"--image-path={into}", "--compression=none", "--leave-running"
        )

    async def continue_after_snapshot(self) -> ByteStream:
        return self._stream

    async def pause(self) -> None:
        await self._runsc("pause")

    async def resume(self) -> None:
        await self._runsc("resume")

    def set_frozen(self, frozen: bool) -> None:
        self.process.set_frozen(frozen)

    async def close_and_read_log(self) -> str:
        log = await super().close_and_read_log()
        kernel_crashed = '"containerManager.Restore" failed: EOF' in log
        if kernel_crashed and self._launcher.runsc.is_before(_RESTORES_ANY_CONNECTION):
            log += (
                "\nThis gVisor cannot restore a guest that had a connection to a bare IP address "
                f"in the minute before. If that is so here, name the host, or use gVisor {RELEASE}."
            )
        return log

    async def _runsc(self, *arguments: str) -> None:
        command = supervisor().spawn(self._launcher.command(*arguments, _CONTAINER), self.folder)
        try:
            outcome = await self.while_alive(command.wait())
        finally:
            command.kill()
        if outcome.exit_code != 0:
            raise MachineFailed(outcome.log)

    def _oci_config(self) -> dict[str, object]:
        capability_sets = ("bounding", "effective", "permitted")
        kinds = ("pid", "network", "ipc", "uts", "mount")
        return {
            "ociVersion": "1.0.2",
            "hostname": "sandbox",
            # Newer builds refuse to mount on a path that has a symbolic link in it.
            "root": {"path": str(self._launcher.rootfs.tree.resolve()), "readonly": True},
            "process": {
                "args": [INIT, "stdio"],
                "cwd": "/",
                "user": {"uid": 0, "gid": 0},
                "capabilities": dict.fromkeys(capability_sets, _GUEST_ROOT_CAPABILITIES),
                "rlimits": [{"type": "RLIMIT_NOFILE", "soft": 16384, "hard": 16384}],
            },
            "mounts": [
                {"destination": "/proc", "type": "proc", "source": "proc"},
                {
                    "destination": "/inputs",
                    "type": "bind",
                    "source": str(self.folder / "inputs"),
                    "options": ["rbind", "ro", "nosuid"],
                },
            ],
            "linux": {"namespaces": [{"type": kind} for kind in kinds]},
        }


@dataclass
class GVisorLauncher(Launcher):
    runsc: Runsc
    rootfs: RootFS
    as_root: bool

    def __post_init__(self) -> None:
        self.root = self.rootfs.tree
        self.preload = self.rootfs.preload
        self.fingerprint = (
            self.rootfs.key,
            file_fingerprints([self.runsc.path]),
            self.as_root,
            host.cpu(),
            *file_limit.flags(),
        )

    def machine(self, resources: Resources) -> Machine:
        return GVisorMachine(self, resources)

    def command(self, *arguments: str) -> list[str | Path]:
        arguments = (*file_limit.flags(), *arguments)
        if self.as_root:
            return [self.runsc.path, *_FLAGS, "--directfs=false", *arguments]
        return [namespaces.unshare(), *_WITHOUT_ROOT, self.runsc.path, *_FLAGS, *arguments]


class GVisor(SnapshotBackend):
    name = "gvisor"
    title = "gVisor"
    isolation = "userspace-kernel"
    capabilities = Capabilities.of(
        *LIMITS,
        Capability.SNAPSHOTS,
        Capability.PAUSE,
        Capability.MOUNTS,
        Capability.ADDRESSES,
        Capability.SHARED_DISK,
    )
    variables = ("AGENT_SANDBOX_RUNSC",)

    def check_host(self) -> None:
        host.require_linux()
        if problem := namespaces.user_namespace_problem():
            raise BackendUnavailableError(problem)
        file_limit.check()

    def provision(self) -> str:
        runsc = find_runsc()
        found = f"runsc {runsc.version} at {runsc.path}"
        fault = known_fault(runsc)
        return f"{found} ({fault})" if fault else found

    def prepare(self, image: Image, min_isolation: Isolation | None = None) -> Launcher:
        return GVisorLauncher(_runsc_for_guests(), build_rootfs(image), host.is_real_root())

    def snapshot_conditions(self) -> dict[str, str]:
        runsc = find_runsc()
        return {
            "gVisor's build": f"{runsc.version}, {runsc.path.stat().st_size} bytes",
            "the kind of user": "root" if host.is_real_root() else "ordinary",
            "the processor": digest(host.cpu()),
        }

    def reopen(self, root: Path) -> Launcher:
        return GVisorLauncher(_runsc_for_guests(), RootFS("", root, ()), host.is_real_root())


def _runsc_for_guests() -> Runsc:
    runsc = find_runsc()
    first_day, last_day = _NEEDS_NEW_PROC
    needs_new_proc = first_day < (runsc.date or "") < last_day
    if needs_new_proc and (problem := namespaces.masked_proc_problem()):
        raise BackendUnavailableError(f"{problem} Or use gVisor {RELEASE}, which accepts that.")
    if fault := known_fault(runsc):
        warn_once(fault)
    return runsc


BACKEND = GVisor()
