"""Finds the engine, asks what it can do, and hides how Docker and Podman differ."""

import json
import os
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent_sandbox._backends.capabilities import Capability
from agent_sandbox._backends.programs import find_program
from agent_sandbox._errors import BackendUnavailableError
from agent_sandbox._provision.tools import ToolFailed, run_tool

ENGINE_VARIABLE = "AGENT_SANDBOX_CONTAINER_ENGINE"
RUNTIME_VARIABLE = "AGENT_SANDBOX_CONTAINER_RUNTIME"
CONFINEMENT_OPTIONS = (
    "--rm",
    "--pull=never",
    "--network=none",
    "--read-only",
    "--user=1000:1000",
    "--cap-drop=ALL",
    "--security-opt=no-new-privileges",
    "--no-healthcheck",
    "--init=false",
    "--log-driver=none",  # Or the engine would write all of the channel to the host's disk.
)
_MAX_OPEN_FILES = 16384
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy")
_SNAP_REFUSALS = ("operation not permitted", "permission denied")


@dataclass(frozen=True)
class Engine:
    title: str
    command: tuple[str, ...]
    """How each of its command lines begins."""
    run_options: tuple[str, ...]
    build_options: tuple[str, ...]
    remove_options: tuple[str, ...]
    runtime: str
    kernel: str
    cpus: int
    enforces: Mapping[Capability, bool]
    """Whether it enforces each limit. It accepts one that it cannot, with only a warning."""
    is_snap: bool = False
    has_default_mounts: bool = False
    """Whether its own configuration can add the host's folders and devices to every container."""

    def call(self, *arguments: str | Path, timeout: float = 1800) -> str:
        try:
            return run_tool(*self.command, *arguments, timeout=timeout).decode(errors="replace")
        except ToolFailed as error:
            if self.is_snap and any(sign in str(error).lower() for sign in _SNAP_REFUSALS):
                raise BackendUnavailableError(
                    f"{self.title} is a snap, whose AppArmor profile lets no container start with "
                    f"no-new-privileges and hides the cache ({error}). Install Docker from your "
                    "distribution in its place, as by `sudo apt install docker.io`."
                ) from None
            raise

    def inspect(self, image: str) -> dict[str, Any] | None:
        try:
            described: dict[str, Any] = json.loads(self.call("image", "inspect", image))[0]
        except ToolFailed:
            return None
        return described

    def remove_command(self, container: str) -> list[str]:
        return [*self.command, "rm", "--force", "--volumes", *self.remove_options, container]


def find_engine() -> Engine:
    return find_program(
        ENGINE_VARIABLE,
        ["podman", "docker"],
        _checked,
        missing="it needs Docker or Podman, and neither is installed, running and usable",
        remedy=f"Start one, or set {ENGINE_VARIABLE} to its command.",
    )


def _checked(program: Path) -> Engine:
    """Refuse an engine here, while the next one can still be tried. Every policy has each limit."""
    engine = _describe(program)
    for limit, is_enforced in engine.enforces.items():
        if not is_enforced:
            raise ToolFailed(
                f"it cannot enforce the policy's {limit}: {engine.title} has no cgroup controller "
                "for it, and would ignore it. Run the engine as root, or use cgroups v2 and "
                "delegate `cpu memory pids` to this user, as docs/hosts.md#podman-and-docker shows"
            )
    return engine


def _describe(program: Path) -> Engine:
    output = run_tool(program, "info", "--format", "{{json .}}", timeout=60)
    runtime = os.environ.get(RUNTIME_VARIABLE)
    try:
        info = json.loads(output)
        # The program's name does not tell, since `docker` is often a link to Podman.
        if "host" in info:
            return _podman(str(program), info, runtime)
        return _docker(str(program), info, runtime)
    except (ValueError, KeyError, TypeError):
        raise ToolFailed(f"{program} does not describe itself as Docker or Podman does") from None


def _docker(program: str, info: dict[str, Any], runtime: str | None) -> Engine:
    if errors := info.get("ServerErrors"):
        raise ToolFailed(f"docker failed: {errors[0]}")
    if info["OSType"] != "linux":
        raise ToolFailed("Docker is set to run Windows containers; switch it to Linux ones")
    run_options = [f"--ulimit=nofile={_MAX_OPEN_FILES}:{_MAX_OPEN_FILES}"]
    # Docker fills those that are not set from its config.json, where they may hold a password.
    for name in _PROXY_VARIABLES:
        run_options += [f"--env={name}=", f"--env={name.upper()}="]
    if runtime:
        run_options.append(f"--runtime={runtime}")
    return Engine(
        title=f"Docker {info['ServerVersion']}",
        command=(program,),
        run_options=tuple(run_options),
        build_options=("--force-rm",),
        remove_options=(),
        runtime=runtime or info["DefaultRuntime"],
        kernel=info["KernelVersion"],
        cpus=info["NCPU"],
        enforces={
            Capability.MEMORY_LIMIT: info["MemoryLimit"],
            Capability.CPU_LIMIT: info["CpuCfsQuota"],
            Capability.PROCESS_LIMIT: info["PidsLimit"],
        },
        is_snap=info.get("DockerRootDir", "").startswith("/var/snap/"),
    )


def _podman(program: str, info: dict[str, Any], runtime: str | None) -> Engine:
    host = info["host"]
    has_cgroups_v1 = host["cgroupVersion"] == "v1"
    is_remote = host["serviceIsRemote"]
    if runtime and is_remote:
        raise ToolFailed(
            f"a remote Podman cannot be told which runtime to use. Unset {RUNTIME_VARIABLE}, and "
            "name the runtime in that machine's containers.conf"
        )
    default = host["ociRuntime"]["name"]
    # crun refuses a host that mounts both versions of cgroups.
    default_may_fail = has_cgroups_v1 and default == "crun"
    if not runtime and not is_remote and default_may_fail and shutil.which("runc"):
        runtime = "runc"
    controllers = host["cgroupControllers"] or ()
    if has_cgroups_v1 and host["security"]["rootless"]:
        controllers = ()
    ulimits = () if is_remote else _ulimits_within_ours()
    command = [program]
    # By default Podman passes the host's proxy settings on to the container.
    run_options = [*ulimits, "--http-proxy=false", "--systemd=false"]
    if not is_remote:
        run_options.append("--env-host=false")
        # A mounts.conf puts the host's folders in every container: on Red Hat's systems, its keys.
        command.append(f"--default-mounts-file={os.devnull}")
    if runtime:
        command.append(f"--runtime={runtime}")
    version = info["version"]["Version"]
    remove_options = ["--ignore"]
    # A removal must not wait for the guest to stop. Ubuntu 22.04's Podman 3 has no `rm --time`.
    if version.startswith("3."):
        run_options.append("--stop-timeout=0")
    else:
        remove_options.append("--time=0")
    return Engine(
        title=f"Podman {version}",
        command=tuple(command),
        run_options=tuple(run_options),
        build_options=(*ulimits, "--layers=false", "--pull-never"),
        remove_options=tuple(remove_options),
        runtime=runtime or default,
        kernel=host["kernel"],
        cpus=host["cpus"],
        enforces={
            Capability.MEMORY_LIMIT: "memory" in controllers,
            Capability.CPU_LIMIT: "cpu" in controllers,
            Capability.PROCESS_LIMIT: "pids" in controllers,
        },
        has_default_mounts=True,
    )


def _ulimits_within_ours() -> tuple[str, ...]:
    """Podman's defaults may be above our own hard limits, and then no container starts."""
    if sys.platform != "linux":
        return ()
    import resource

    _, hard_file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    _, hard_process_limit = resource.getrlimit(resource.RLIMIT_NPROC)
    files = min(_MAX_OPEN_FILES, hard_file_limit)
    # Podman lowers its own limit to this.
    processes = int(Path("/proc/sys/kernel/pid_max").read_text())
    if hard_process_limit != resource.RLIM_INFINITY:
        processes = min(processes, hard_process_limit)
    return f"--ulimit=nofile={files}:{files}", f"--ulimit=nproc={processes}:{processes}"
