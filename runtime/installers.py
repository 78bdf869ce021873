"""Points pip, uv, npm and apt at the indexes that the host serves."""

import os
import re
from contextlib import suppress
from pathlib import Path

from agent_sandbox._protocol.messages import INDEX_ADDRESSES

from .layout import PRIVATE

_PIP_INDEX = f"http://{INDEX_ADDRESSES['pip']}/simple/"
ENVIRONMENT = {
    "PIP_INDEX_URL": _PIP_INDEX,
    "PIP_DEFAULT_TIMEOUT": "120",
    "PIP_RETRIES": "1",
    "PIP_PROGRESS_BAR": "off",
    "PIP_NO_CACHE_DIR": "1",
    "PIP_NO_INPUT": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_BREAK_SYSTEM_PACKAGES": "1",  # The root is read-only, so pip installs for the user.
    "UV_DEFAULT_INDEX": _PIP_INDEX,
    "UV_HTTP_TIMEOUT": "120",
    "UV_LINK_MODE": "copy",  # Its cache is on another mount than the workspace.
    "UV_PYTHON_DOWNLOADS": "never",
    "NPM_CONFIG_REGISTRY": f"http://{INDEX_ADDRESSES['npm']}/",
    "NPM_CONFIG_AUDIT": "false",
    "NPM_CONFIG_FUND": "false",
    "NPM_CONFIG_UPDATE_NOTIFIER": "false",
    "NPM_CONFIG_FETCH_RETRIES": "0",
    "NPM_CONFIG_CACHE": "/tmp/.cache/npm",
    # A lock file may go back to the host, where this registry does not exist.
    "NPM_CONFIG_OMIT_LOCKFILE_REGISTRY_RESOLVED": "true",
}
_APT = f"{PRIVATE}/apt"
_APT_CONFIGURATION = f"""
Dir::Etc::SourceList "{_APT}/sources.list";
Dir::Etc::SourceParts "{_APT}/none";
Acquire::Languages "none";
Acquire::CompressionTypes::Order:: "gz";
Acquire::Retries "0";
Acquire::http::Timeout "600";
Dpkg::Use-Pty "false";
APT::Install-Recommends "false";
"""


def configure_apt() -> dict[str, str]:
    """Return the variables that make apt use the host's archive, in place of the image's."""
    release = ""
    with suppress(OSError):
        release = Path("/etc/os-release").read_text(errors="replace")
    named = re.search(r"(?m)^VERSION_CODENAME=\W?([a-z]+)", release)
    address = f"http://{INDEX_ADDRESSES['apt']}/{named[1] if named else 'unknown'}"
    os.makedirs(f"{_APT}/none")
    # The host has checked the archive's signature.
    Path(f"{_APT}/sources.list").write_text(f"deb [trusted=yes] {address} ./\n")
    Path(f"{_APT}/apt.conf").write_text(_APT_CONFIGURATION)
    return {"APT_CONFIG": f"{_APT}/apt.conf", "DEBIAN_FRONTEND": "noninteractive"}
