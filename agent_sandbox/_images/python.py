"""The Python that an image's packages are installed for."""

import sys
from dataclasses import dataclass

from agent_sandbox._images.tree import SITE_PACKAGES

_MANYLINUX_THAT_UV_KNOWS = (17, 28, *range(31, 41))


@dataclass(frozen=True)
class Python:
    """By default, the host's, where an image that is made from the host has it."""

    command: str = "/usr/local/bin/python"
    minor: int = sys.version_info.minor
    platform: str | None = None
    """As uv names it. None for the host's own Python."""
    packages: str = SITE_PACKAGES
    scripts: str = "/usr/local/bin"

    @property
    def takes_our_bytecode(self) -> bool:
        return self.minor == sys.version_info.minor


def wheel_platform(machine: str, glibc_minor: int | None) -> str:
    """None stands for musl. A glibc that is too old gets the oldest wheels that there are."""
    if glibc_minor is None:
        return f"{machine}-unknown-linux-musl"
    oldest, *newer = _MANYLINUX_THAT_UV_KNOWS
    return f"{machine}-manylinux_2_{max([oldest, *(n for n in newer if n <= glibc_minor)])}"
