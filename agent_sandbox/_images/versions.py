"""The major version of each of an image's packages, which is known once this host has built it."""

import json
import re
import sys
from contextlib import suppress
from pathlib import Path

from agent_sandbox import _settings
from agent_sandbox._atomic import atomic_write
from agent_sandbox._cache.cache import digest, section
from agent_sandbox._images.image import Image


def record(image: Image, folder_names: list[str]) -> None:
    """`folder_names` are those in the image's site-packages."""
    matches = (re.fullmatch(r"(\w+)-(0\.\d+|\d+).*\.dist-info", name) for name in folder_names)
    versions = {match[1].lower(): match[2] for match in matches if match}
    if versions and versions != _recorded(image):
        section("versions")
        with suppress(OSError), atomic_write(_path(image)) as file:
            file.write(json.dumps(versions).encode())


def packages_with_versions(image: Image) -> list[str]:
    """A package that was given with a version or extras is named as it was given."""
    versions = _recorded(image)
    return [
        f"{name} {versions.get(name.lower().replace('-', '_'), '')}".strip()
        for name in image.packages
    ]


def _recorded(image: Image) -> dict[str, str]:
    with suppress(OSError, ValueError):
        return dict(json.loads(_path(image).read_bytes()))
    return {}


def _path(image: Image) -> Path:
    key = digest(sorted(image.packages), str(image._origin), image._apt, sys.version)
    return _settings.home() / "versions" / key
