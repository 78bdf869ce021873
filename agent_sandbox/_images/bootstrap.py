"""Makes a Debian system: an apt downloads and verifies it, and its own dpkg installs it."""

import os
import platform
import shutil
import urllib.request
from pathlib import Path

from agent_sandbox._cache.cache import cached, digest, file_fingerprints, progress
from agent_sandbox._errors import ImageError, InvalidArgumentError
from agent_sandbox._images.confinement import run_confined
from agent_sandbox._images.oci import file_base
from agent_sandbox._images.origins import Debian, OciFile, OciReference, oci_origin
from agent_sandbox._images.registry.pull import registry_base
from agent_sandbox._images.runtime import recipes_digest, runtime_folder
from agent_sandbox._images.tree import Tree
from agent_sandbox._images.unpacking import Unpacker
from agent_sandbox._provision import debian
from agent_sandbox._provision.tools import ToolFailed, run_tool

_APT_IMAGE_VARIABLE = "AGENT_SANDBOX_DEBIAN_IMAGE"
_DEFAULT_APT_IMAGE = OciReference("debian:13-slim")
_FOLDER_IN_APT_IMAGE = "/download"
_MAX_ERROR_CHARACTERS = 1500


def debian_base(origin: Debian) -> Path:
    """Return the cache entry of a Debian system, building it if necessary."""
    apt_image = _apt_image()

    def build(entry: Path) -> None:
        work = entry / "work"
        work.mkdir()
        try:
            root = _download(origin.apt, apt_image, work)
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


def _apt_image() -> OciFile | OciReference | None:
    """Return the image whose apt knows the release, mirror and keys, or None for the host's apt."""
    configured = os.environ.get(_APT_IMAGE_VARIABLE)
    if not configured:
        return None if debian.codename() else _DEFAULT_APT_IMAGE
    try:
        return oci_origin(configured)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{_APT_IMAGE_VARIABLE}: {error}") from None


def _download(
    packages: tuple[str, ...], apt_image: OciFile | OciReference | None, work: Path
) -> Path:
    """Return the root of a system that holds its packages, none of which is installed yet."""
    try:
        if apt_image is None:
            return _download_on_host(packages, work)
        return _download_in_image(packages, apt_image, work)
    except ToolFailed as error:
        raise ImageError(
            "Check that Debian's main component has these packages, and that the mirror can be "
            f"reached. {_last_output(error)}"
        ) from None


def _download_on_host(packages: tuple[str, ...], work: Path) -> Path:
    progress("Downloading Debian's packages")
    debian.configure(work, work, debian.host_sources())
    run_tool("/bin/sh", "-c", _script("download"), "sh", work, *packages, env=debian.environment())
    return work / "root"


def _download_in_image(
    packages: tuple[str, ...], apt_image: OciFile | OciReference, work: Path
) -> Path:
    tree = Tree(work / "apt", merged_usr=False)
    shutil.copytree(_tree_with_apt(apt_image), tree.root, symlinks=True)
    for settings in map(Path, ("/etc/hosts", "/etc/resolv.conf")):
        if settings.exists():
            tree.copy(settings)
    tree.remove(_FOLDER_IN_APT_IMAGE)
    debian.configure(tree.resolve(_FOLDER_IN_APT_IMAGE), Path(_FOLDER_IN_APT_IMAGE), sources=None)
    proxies = {f"{kind}_proxy": url for kind, url in urllib.request.getproxies().items()}
    progress("Downloading Debian's packages")
    command = ("/bin/sh", "-c", _script("download"), "sh", _FOLDER_IN_APT_IMAGE, *packages)
    run_confined(tree.root, *command, online=True, env=proxies)
    return tree.resolve(f"{_FOLDER_IN_APT_IMAGE}/root")


def _tree_with_apt(image: OciFile | OciReference) -> Path:
    try:
        base = file_base(image) if isinstance(image, OciFile) else registry_base(image)
        if not Tree(base / "tree").is_executable("/usr/bin/apt-get"):
            raise ImageError("it has no apt-get.")
    except ImageError as error:
        raise ImageError(
            f"its packages are downloaded by the apt in {image}, but {error} "
            f"{_APT_IMAGE_VARIABLE} can name another image of Debian, or an archive of one."
        ) from None
    return base / "tree"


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
