"""Starts guests as containers, with no network, no capabilities and a read-only root."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path

from agent_sandbox._backends import inputs_folder
from agent_sandbox._backends.base import Backend, Launcher, Machine, MachineFailed, Resources
from agent_sandbox._backends.capabilities import (
    LIMITS,
    UNPRIVILEGED_REASONS,
    Capabilities,
    Capability,
    require_isolation,
)
from agent_sandbox._backends.container.attached import AttachedContainer
from agent_sandbox._backends.container.default_mounts import refuse_default_mounts
from agent_sandbox._backends.container.engine import (
    CONFINEMENT_OPTIONS,
    ENGINE_VARIABLE,
    RUNTIME_VARIABLE,
    Engine,
    find_engine,
)
from agent_sandbox._backends.container.images import BASE_VARIABLE, EngineImage, engine_image
from agent_sandbox._bridge import in_thread, run_to_completion
from agent_sandbox._errors import BackendUnavailableError
from agent_sandbox._images.image import Image
from agent_sandbox._images.runtime import INIT, etc_files
from agent_sandbox._policy import MIB, Isolation
from agent_sandbox._protocol.byte_stream import ByteStream, SocketStream
from agent_sandbox._provision.tools import ToolFailed

# An engine cannot put several folders on one tmpfs, so each gets some sixteenths of disk_mb.
DISK_SHARES = {"/workspace": 8, "/outputs": 4, "/tmp": 3, "/dev/shm": 1}
_ISOLATION_BY_RUNTIME: dict[str, Isolation] = {"kata": "microvm", "runsc": "userspace-kernel"}
_PROBE_MB = 192
# This prints the kernel's release, and every memory limit that it can find.
_PROBE_SCRIPT = """
read -r release </proc/sys/kernel/osrelease || release=$(uname -r); echo "$release"
read -r _ total _ </proc/meminfo; echo $((total * 1024))
for limit in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
  [ ! -r $limit ] || echo $(<$limit)
done
"""


class ContainerMachine(Machine):
    def __init__(self, launcher: "ContainerLauncher", resources: Resources) -> None:
        super().__init__(resources)
        self._launcher = launcher
        self.isolation = launcher.isolation
        # Under another kernel a cgroup would count that kernel's threads, so the guest counts.
        self._engine_counts_processes = launcher.isolation == "shared-kernel"

    async def start(self, snapshot: Path | None) -> ByteStream:
        engine = self._launcher.engine
        name = f"agent-sandbox-{os.urandom(8).hex()}"
        argv = [*engine.command, "run", *CONFINEMENT_OPTIONS, *engine.run_options, f"--name={name}"]
        argv += ["--interactive", "--sig-proxy=false", "--hostname=sandbox", "--workdir=/"]
        argv += ["--sysctl=net.ipv4.ip_unprivileged_port_start=0"]
        argv += self._limit_options()
        argv += self._mount_options()
        argv += [f"--entrypoint={INIT}", self._launcher.image.id]
        argv += ["pipes", f"cpus={self.resources.cpus}"]
        ours, theirs = socket.socketpair()
        self._cleanup.enter_context(ours)
        try:
            self.process = AttachedContainer(
                name, argv, engine.remove_command(name), theirs, self.folder
            )
        except OSError as error:
            theirs.close()
            raise MachineFailed(str(error)) from None
        return SocketStream(ours)

    async def attach_inputs(self, folder: Path) -> None:
        await run_to_completion(in_thread(inputs_folder.mirror, folder, self.folder / "inputs"))

    def guest_process_limit(self, max_processes: int) -> int | None:
        return None if self._engine_counts_processes else max_processes

    def _limit_options(self) -> list[str]:
        options = _memory_options(self.resources.memory_mb)
        options.append(f"--cpus={min(self.resources.cpus, self._launcher.engine.cpus)}")
        if self._engine_counts_processes:
            # The guest program is one more process.
            options.append(f"--pids-limit={self.resources.max_processes + 1}")
        else:
            options.append("--pids-limit=-1")
        return options

    def _mount_options(self) -> list[str]:
        sixteenth = self.resources.disk_mb * 1024 // 16
        kibibytes = {path: shares * sixteenth for path, shares in DISK_SHARES.items()}
        kibibytes["/run"] = self.resources.run_mb * 1024
        # Podman mounts a tmpfs of no set size on this link to /tmp unless we mount one. Turning
        # that off makes /dev read-only, and then gVisor lets nothing write to /dev/null.
        kibibytes["/var/tmp"] = kibibytes["/tmp"]
        options = [
            f"--tmpfs={path}:rw,exec,nosuid,nodev,mode=1777,size={size}k"
            for path, size in kibibytes.items()
        ]
        # Engines put the host's own settings in these two, unless something is mounted there.
        bound = {"/inputs": inputs_folder.make(self.folder)}
        for path, content in self._launcher.etc.items():
            bound[path] = self.folder / path.removeprefix("/etc/")
            bound[path].write_bytes(content)
            bound[path].chmod(0o644)
        return options + [f"--volume={source}:{path}:ro,z" for path, source in bound.items()]


@dataclass
class ContainerLauncher(Launcher):
    engine: Engine
    image: EngineImage
    isolation: Isolation

    def __post_init__(self) -> None:
        self.preload = self.image.preload
        self.etc = {path: etc_files()[path] for path in ("/etc/hosts", "/etc/resolv.conf")}

    def machine(self, resources: Resources) -> Machine:
        return ContainerMachine(self, resources)


class Container(Backend):
    name = "container"
    title = "A container"
    isolation = None
    capabilities = Capabilities.of(
        *LIMITS,
        reasons={
            **UNPRIVILEGED_REASONS,
            Capability.SHARED_DISK: "an engine gives each folder a tmpfs of its own.",
        },
    )
    variables = (ENGINE_VARIABLE, RUNTIME_VARIABLE, BASE_VARIABLE)

    def check_host(self) -> None:
        find_engine()

    def provision(self) -> str:
        engine = find_engine()
        return f"{engine.title} with {engine.runtime}"

    def prepare(self, image: Image, min_isolation: Isolation | None = None) -> Launcher:
        engine = find_engine()
        # This check comes before the build, which can be long.
        require_isolation(_promised_by(engine.runtime), min_isolation)
        built = engine_image(engine, image)
        refuse_default_mounts(engine, built.id)
        return ContainerLauncher(engine, built, _probe_isolation(engine, built))


def _memory_options(memory_mb: int) -> list[str]:
    return [f"--memory={memory_mb}m", f"--memory-swap={memory_mb}m"]


def _promised_by(runtime: str) -> Isolation:
    name = os.path.basename(runtime)
    for known_name, isolation in _ISOLATION_BY_RUNTIME.items():
        if known_name in name:
            return isolation
    return "shared-kernel"


def _probe_isolation(engine: Engine, image: EngineImage) -> Isolation:
    """See what a container really gets: a runtime may have any name, and may ignore cgroups."""
    options = (*CONFINEMENT_OPTIONS, *engine.run_options, *_memory_options(_PROBE_MB))
    try:
        output = engine.call(
            "run", *options, "--entrypoint=/bin/bash", image.id, "-c", _PROBE_SCRIPT
        )
    except ToolFailed as error:
        raise BackendUnavailableError(
            f"{engine.title} cannot run a container with {engine.runtime}: {error}. Mend the "
            f"engine, or name another OCI runtime in {RUNTIME_VARIABLE}."
        ) from None
    kernel, *figures = output.split() or [""]
    limits = [int(figure) for figure in figures if figure.isdecimal()]
    if not any(limit <= _PROBE_MB * MIB for limit in limits):
        why = f"{engine.runtime} ignored it in a trial. Let that runtime use cgroups."
        Container.capabilities.without({Capability.MEMORY_LIMIT: why}).require(LIMITS)
    return "shared-kernel" if kernel == engine.kernel else _promised_by(engine.runtime)


BACKEND = Container()
