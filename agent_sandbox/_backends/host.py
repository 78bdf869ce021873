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
# These ids lie above the ranges that systemd and /etc/subuid hand out.
_FIRST_UNUSED_UID = 0x7000_0000
_UNUSED_UID_COUNT = 0x0800_0000
_X86_CPU_FIELDS = ("vendor_id", "cpu family", "model", "stepping", "flags")
_ARM_CPU_FIELDS = ("CPU implementer", "CPU part", "CPU variant", "CPU revision", "Features")
# For each sysctl: the value that blocks user namespaces, one that allows them, and what to say.
_USER_NAMESPACE_SYSCTLS = {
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


def download_for_this_cpu(downloads: Mapping[str, Download]) -> Download:
    download = downloads.get(platform.machine())
    if download is None:
        raise ToolFailed(f"no build of upstream's is pinned for {platform.machine()}")
    return download


@cache
def cpu() -> dict[str, str]:
    """The first processor's model and features, on which every snapshot depends."""
    with open("/proc/cpuinfo") as info:
        first = info.read(16384).partition("\n\n")[0]
    pairs = (line.partition(":") for line in first.splitlines())
    wanted = _X86_CPU_FIELDS + _ARM_CPU_FIELDS
    return {name.strip(): value.strip() for name, _, value in pairs if name.strip() in wanted}


def is_real_root() -> bool:
    """False for the root of a user namespace or an unprivileged container."""
    if os.geteuid() != 0:
        return False
    status = Path("/proc/self/status").read_text()
    capabilities = status.partition("CapEff:")[2].split()[0]
    has_all_ids = Path("/proc/self/uid_map").read_text().split() == ["0", "0", "4294967295"]
    return has_all_ids and bool(int(capabilities, 16) & _CAP_SYS_ADMIN)


def unused_uid() -> int:
    return _FIRST_UNUSED_UID + secrets.randbelow(_UNUSED_UID_COUNT)


def user_namespace_problem() -> str | None:
    """Return why this user cannot have a user namespace, and the remedy, or None if it can."""
    unshare = system_tool("unshare")
    if unshare is None:
        return "`unshare` is missing. Install util-linux."
    # The kernel reports too many namespaces as "no space left on device", which `run_tool` would
    # take for a full disk.
    probe = subprocess.run(
        [unshare, "--map-root-user", "--mount", "/bin/true"], capture_output=True
    )
    if probe.returncode == 0:
        return None
    for name, (blocking, allowing, why) in _USER_NAMESPACE_SYSCTLS.items():
        sysctl = Path("/proc/sys", *name.split("."))
        if sysctl.exists() and sysctl.read_text().strip() == blocking:
            return f"it needs user namespaces, and {why}. Run `sudo sysctl -w {name}={allowing}`."
    error = probe.stderr.decode(errors="replace").strip()
    return (
        f"it needs user namespaces, and they are blocked ({error}). Docker's default profile "
        "does that: start the container with `--privileged`, or run outside it."
    )
