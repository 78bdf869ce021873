"""Facts about this host that more than one backend needs."""

import os
import platform
import secrets
import subprocess
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from agent_sandbox._errors import BackendUnavailableError
from agent_sandbox._provision.downloads import Download
from agent_sandbox._provision.tools import ToolFailed, system_tool

_CAP_SYS_ADMIN = 1 << 21
# Above the ranges that systemd and /etc/subuid hand out.
_FIRST_UNUSED_UID, _UNUSED_UIDS = 0x7000_0000, 0x0800_0000
_USER_NAMESPACE_SWITCHES = {
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0", "AppArmor blocks them"),
    "kernel.unprivileged_userns_clone": ("0", "1", "they are off for ordinary users"),
    "user.max_user_namespaces": ("0", "15000", "they are turned off"),
}


def require_linux() -> None:
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise BackendUnavailableError(
            f"it needs Linux on x86-64 or aarch64, and this is {platform.system()} on "
            f"{platform.machine()}. Run the application on such a host, or use Docker or Podman by "
            'backend="container".'
        )


def for_this_machine(downloads: Mapping[str, Download]) -> Download:
    if (download := downloads.get(platform.machine())) is None:
        raise ToolFailed(f"no build of upstream's is pinned for {platform.machine()}")
    return download


@cache
def cpu() -> dict[str, str]:
    """The first processor's model and features, on which every snapshot depends."""
    with open("/proc/cpuinfo") as info:
        first = info.read(16384).partition("\n\n")[0]
    pairs = (line.partition(":") for line in first.splitlines())
    wanted = (
        *("vendor_id", "cpu family", "model", "stepping", "flags"),
        *("CPU implementer", "CPU part", "CPU variant", "CPU revision", "Features"),  # on ARM
    )
    return {name.strip(): value.strip() for name, _, value in pairs if name.strip() in wanted}


def is_real_root() -> bool:
    """False for the root of a user namespace or an unprivileged container."""
    if os.geteuid() != 0:
        return False
    capabilities = Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0]
    all_ids = Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]
    return all_ids and bool(int(capabilities, 16) & _CAP_SYS_ADMIN)


def unused_uid() -> int:
    return _FIRST_UNUSED_UID + secrets.randbelow(_UNUSED_UIDS)


def user_namespace_problem() -> str | None:
    """Why this user cannot have a user namespace, and the remedy; None if it can."""
    if (unshare := system_tool("unshare")) is None:
        return "`unshare` is missing. Install util-linux."
    # Not by `run_tool`: the kernel's word for too many namespaces is "no space left on device".
    trial = subprocess.run(
        [unshare, "--map-root-user", "--mount", "/bin/true"], capture_output=True
    )
    if trial.returncode:
        error = trial.stderr.decode(errors="replace").strip()
        for name, (blocking, allowing, why) in _USER_NAMESPACE_SWITCHES.items():
            switch = Path("/proc/sys", *name.split("."))
            if switch.exists() and switch.read_text().strip() == blocking:
                return (
                    f"it needs user namespaces, and {why}. Run `sudo sysctl -w {name}={allowing}`."
                )
        return (
            f"it needs user namespaces, and they are blocked ({error}). Docker's default profile "
            "does that: start the container with `--privileged`, or run outside it."
        )
    return None
