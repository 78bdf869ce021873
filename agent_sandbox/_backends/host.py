"""Facts about this host that more than one backend needs."""

import os
import platform
import re
import secrets
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from agent_sandbox._errors import BackendUnavailableError
from agent_sandbox._provision.downloads import Download
from agent_sandbox._provision.tools import ToolFailed

_CAP_SYS_ADMIN = 1 << 21
# These ids lie above the ranges that systemd and /etc/subuid hand out.
_FIRST_UNUSED_UID = 0x7000_0000
_UNUSED_UID_COUNT = 0x0800_0000
_X86_CPU_FIELDS = ("vendor_id", "cpu family", "model", "stepping", "flags")
_ARM_CPU_FIELDS = ("CPU implementer", "CPU part", "CPU variant", "CPU revision", "Features")
_CONTAINER_MARKERS = ("/.dockerenv", "/run/.containerenv")
_CONTAINER_VARIABLES = ("container", "KUBERNETES_SERVICE_HOST")
# With these arguments, `landlock_create_ruleset` returns Landlock's version.
_LANDLOCK_VERSION_CALL = (444, 0, 0, 1)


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


def kernel_version() -> tuple[int, ...]:
    """Linux's major and minor numbers."""
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


def landlock_version() -> int:
    """The version of Landlock's interface, or 0 if this process cannot use it."""
    # Every system imports this module, and only Linux gets this far.
    import ctypes

    return max(0, int(ctypes.CDLL(None).syscall(*map(ctypes.c_long, _LANDLOCK_VERSION_CALL))))


def is_in_container() -> bool:
    """Only remedies and reports depend on this, since nothing tells it for certain."""
    has_marker = any(map(os.path.exists, _CONTAINER_MARKERS))
    return has_marker or any(map(os.environ.get, _CONTAINER_VARIABLES))
