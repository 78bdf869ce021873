"""The Python that an image's packages are installed for."""

import sys
from dataclasses import dataclass

from agent_sandbox._images.tree import SITE_PACKAGES

# The glibc minor versions for which uv has a manylinux platform name.
_MANYLINUX_MINORS = (17, 28, *range(31, 41))


@dataclass(frozen=True)
class Python:
    """A Python in the guest. The defaults describe the copy of the host's Python."""

    command: str = "/usr/local/bin/python"
    minor: int = sys.version_info.minor
    platform: str | None = None
    """The platform's name in uv, or None for the host's Python."""
    free_threaded: bool = False
    """Whether the Python of that platform is a build without the GIL."""
    packages: str = SITE_PACKAGES
    scripts: str = "/usr/local/bin"

    @property
    def accepts_host_bytecode(self) -> bool:
        return self.minor == sys.version_info.minor


def wheel_platform(machine: str, glibc_minor: int | None) -> str:
    """Return uv's name for the newest wheels that a C library supports.

    A `glibc_minor` of None means musl. A glibc that is too old gets the oldest wheels there are.
    """
    if glibc_minor is None:
        return f"{machine}-unknown-linux-musl"
    supported = [minor for minor in _MANYLINUX_MINORS if minor <= glibc_minor]
    return f"{machine}-manylinux_2_{max(supported, default=_MANYLINUX_MINORS[0])}"
