"""Real packages, for the indexes that the tests serve on loopback.

They are fetched once, into .cache/packages. An emulated host has no network, so
tests/prepare_images.py does that ahead.
"""

import platform
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from agent_sandbox._provision import debian

_FOLDER = Path(__file__).parents[1] / ".cache/packages"
_NPM_MACHINE = {"x86_64": "x64", "aarch64": "arm64"}[platform.machine()]


def real_packages():
    """The folder, with wheels, MarkupSafe's source, npm's archives and a Debian package."""
    _FOLDER.parent.mkdir(exist_ok=True)
    with FileLock(f"{_FOLDER}.lock"):
        if not _FOLDER.exists():
            folder = Path(tempfile.mkdtemp(dir=_FOLDER.parent))
            _fetch(folder)
            folder.rename(_FOLDER)
    return _FOLDER


def _fetch(folder):
    pip = [sys.executable, "-m", "pip", "download", "-q"]
    for command in (
        [*pip, "--only-binary=:all:", "--python-version=3.11", "pytest", "setuptools", "wheel"],
        [*pip, "--no-deps", "--no-binary=markupsafe", "markupsafe==3.0.2"],
        ["npm", "pack", "--silent", "esbuild@0.25.0", f"@esbuild/linux-{_NPM_MACHINE}@0.25.0"],
    ):
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    with debian.archive() as archive:
        archive.apt("apt-get", "download", "tree")
        for path in archive._folder.glob("*.deb"):
            (folder / path.name).write_bytes(path.read_bytes())
