"""Makes a Debian system: an apt downloads and verifies it, and its own dpkg installs it."""

import platform
import shutil
from pathlib import Path

from agent_sandbox._cache.cache import cached, digest, file_fingerprints, progress
from agent_sandbox._errors import ImageError
from agent_sandbox._images import host_apt
from agent_sandbox._images.confinement import run_confined
from agent_sandbox._images.origins import Debian, OciFile
from agent_sandbox._images.runtime import recipes_digest, runtime_folder
from agent_sandbox._images.unpacking import Unpacker
from agent_sandbox._provision import debian
from agent_sandbox._provision.tools import ToolFailed, run_tool

_MAX_ERROR_CHARACTERS = 1500


def debian_base(origin: Debian) -> Path:
    """Return the cache entry of a Debian system, building it if necessary."""
    apt_image = host_apt.apt_image()

    def build(entry: Path) -> None:
        work = entry / "work"
        work.mkdir()
        try:
            root = _download(origin.apt, work)
            progress(f"Installing {', '.join(['Debian', *origin.apt])} into an image")
            _install(root, work / "system.tar")
            with (work / "system.tar").open("rb") as layer:
                Unpacker(entry / "tree").apply(layer)
        finally:
            # A package may leave a folder that its owner cannot enter.
            run_tool("/bin/chmod", "-R", "u+rwX", work, accept=(0, 1))
            shutil.rmtree(work)
        (entry / "environment.json").write_text("{}")

    recipe = [recipes_digest("bootstrap", "unpacking"), _script("download"), _script("install")]
    source = [debian.codename(), str(apt_image)]
    archive = file_fingerprints([apt_image.path] if isinstance(apt_image, OciFile) else [])
    key = digest(recipe, source, archive, platform.machine(), sorted(origin.apt))
    return cached("bases", key, build)


def _download(packages: tuple[str, ...], work: Path) -> Path:
    """Return the root of a system that holds its packages, none of which is installed yet."""
    try:
        apt = host_apt.HostApt(work)
        progress("Downloading Debian's packages")
        apt.run_script(_script("download"), *packages)
    except ToolFailed as error:
        raise ImageError(
            "Check that Debian's main component has these packages, and that the mirror can be "
            f"reached. {_last_output(error)}"
        ) from None
    return apt.folder / "root"


def _install(root: Path, archive: Path) -> None:
    try:
        with archive.open("wb") as output:
            run_confined(root, "/bin/sh", "-c", _script("install"), output=output)
    except ToolFailed as error:
        raise ImageError(
            "a package failed to install. Its scripts have no network, and no user but root. If "
            "it needs more, build the image with Docker or Podman, and use Image.from_oci. "
            f"{_last_output(error)}"
        ) from None


def _script(name: str) -> str:
    return (runtime_folder() / f"recipes/debian/{name}.sh").read_text()


def _last_output(error: ToolFailed) -> str:
    return error.stderr.strip()[-_MAX_ERROR_CHARACTERS:] or str(error)
