"""The Python that an image's packages are installed for."""

import sys
from dataclasses import dataclass

from agent_sandbox._images.tree import SITE_PACKAGES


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
