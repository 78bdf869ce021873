"""Starts guests under `runsc`, with a socket pair as their standard input."""

import errno
import json
import socket
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from agent_sandbox._backends import host, inputs_folder, namespaces
from agent_sandbox._backends.base import (
    MAX_PROCESSES_WITH_ROOT,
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
from agent_sandbox._supervisor.messages import EnforceDiskLimit, EnforceKernelLimits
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
# Installing a system's packages takes these too.
_FULL_ROOT_CAPABILITIES = [
    "CAP_AUDIT_WRITE",
    "CAP_FSETID",
    "CAP_MKNOD",
    "CAP_SETFCAP",
    "CAP_SETPCAP",
]
# With direct file access, runsc lets the guest's root truncate a file on a read-only bind mount.
# As root we turn that access off, which also runs gVisor's kernel as `nobody`. An ordinary user has
# only one user id to map, which rules that out, so the folder is made read-only on the host's side.
_MOUNT_INPUTS_READ_ONLY = "mount --bind -o ro inputs inputs"
# Without cgroups, runsc tells the guest that it has as much memory as this file says.
_MOUNT_MEMORY_SIZE = "mount --bind meminfo /proc/meminfo"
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
        self._disk_folder = self.folder / "disk"

    async def start(self, snapshot: Path | None) -> ByteStream:
        inputs = inputs_folder.make(self.folder)
        if snapshot and (snapshot / "inputs").exists():
            await run_to_completion(in_thread(inputs_folder.mirror, snapshot / "inputs", inputs))
        self._disk_folder.mkdir()
        (self.folder / "meminfo").write_text(f"MemTotal: {self.resources.memory_mb * 1024} kB\n")
        (self.folder / "config.json").write_text(json.dumps(self._oci_config()))
        action = ("restore", f"--image-path={snapshot}") if snapshot else ("run",)
        ours, theirs = socket.socketpair()
        # The default buffer holds less than a frame, and each wake-up of the guest is costly.
        for end in (ours, theirs):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BYTES)
        self._stream = SocketStream(self._cleanup.enter_context(ours))
        with theirs:
            self.process = supervisor().spawn(
                self._launcher.command(*action, _CONTAINER, starts_guest=True),
                self.folder,
                stdin=theirs,
                # A frozen guest would never see that its channel has closed.
                dies_with_supervisor=True,
                # The number of CPUs that a guest sees is the number that it could use at boot.
                visible_cpus=None if snapshot else self.resources.cpus,
            )
        return self._stream

    async def enforce_limits(self) -> None:
        size = self.resources
        kernel = EnforceKernelLimits(
            memory_file="runsc-memory",
            memory_mb=size.memory_mb,
            cpus=size.cpus,
            max_processes=MAX_PROCESSES_WITH_ROOT if size.has_root else None,
        )
        disk = EnforceDiskLimit(path=str(self._disk_file()), disk_mb=size.disk_mb)
        for limits in (kernel, disk):
            if not await self.process.enforce(limits):
                raise MachineFailed("it exited")

    def disk_bytes(self) -> int:
        return self._disk_file().stat().st_blocks * 512

    def _disk_file(self) -> Path:
        for file in self._disk_folder.glob(".gvisor.filestore.*"):
            return file
        raise FileNotFoundError(errno.ENOENT, "gVisor has no file for the guest's disk")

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
        has_root = self.resources.has_root
        capabilities = _GUEST_ROOT_CAPABILITIES + (_FULL_ROOT_CAPABILITIES if has_root else [])
        disk_options = ["rw", f"size={self.resources.disk_mb}m"]
        # These make the bind mount a tmpfs whose pages are in a file of that folder, not in memory.
        disk = {
            "source": str(self._disk_folder),
            "type": "tmpfs",
            "share": "container",
            "options": ",".join(disk_options),
        }
        return {
            "ociVersion": "1.0.2",
            "annotations": {f"dev.gvisor.spec.mount.disk.{name}": disk[name] for name in disk},
            "hostname": "sandbox",
            # Newer builds refuse to mount on a path that has a symbolic link in it.
            "root": {"path": str(self._launcher.rootfs.tree.resolve()), "readonly": True},
            "process": {
                "args": [INIT, "stdio", *(["root"] if has_root else [])],
                "cwd": "/",
                "user": {"uid": 0, "gid": 0},
                "capabilities": dict.fromkeys(capability_sets, capabilities),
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
                {
                    "destination": "/workspace",
                    "type": "bind",
                    "source": str(self._disk_folder),
                    "options": disk_options,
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

    def command(self, *arguments: str, starts_guest: bool = False) -> list[str | Path]:
        runsc: list[str | Path] = [self.runsc.path, *_FLAGS, *file_limit.flags()]
        unshare_options = ["--mount"]
        mounts = []
        if self.as_root:
            runsc.append("--directfs=false")
        else:
            unshare_options.append("--map-root-user")
            mounts.append(_MOUNT_INPUTS_READ_ONLY)
        if starts_guest and not _needs_new_proc(self.runsc):
            mounts.append(_MOUNT_MEMORY_SIZE)
        if not mounts:
            return [*runsc, *arguments]
        script = " && ".join([*mounts, 'exec "$@"'])
        return [
            namespaces.unshare(),
            *unshare_options,
            "sh",
            "-c",
            script,
            "sh",
            *runsc,
            *arguments,
        ]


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
        Capability.REAL_DISK,
        Capability.ROOT,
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


def _needs_new_proc(runsc: Runsc) -> bool:
    first_day, last_day = _NEEDS_NEW_PROC
    return first_day < (runsc.date or "") < last_day


def _runsc_for_guests() -> Runsc:
    runsc = find_runsc()
    if _needs_new_proc(runsc) and (problem := namespaces.masked_proc_problem()):
        raise BackendUnavailableError(f"{problem} Or use gVisor {RELEASE}, which accepts that.")
    if fault := known_fault(runsc):
        warn_once(fault)
    return runsc


BACKEND = GVisor()
