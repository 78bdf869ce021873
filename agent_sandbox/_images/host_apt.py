"""An apt that knows Debian's release, mirror and keys, with a state of its own. This blocks.

It is the host's on Debian. Elsewhere it is the one in an image of Debian, and runs confined.
"""

import os
import re
import shutil
import threading
import urllib.request
from pathlib import Path

from agent_sandbox._errors import ImageError, InvalidArgumentError
from agent_sandbox._images.confinement import run_confined
from agent_sandbox._images.oci import file_base
from agent_sandbox._images.origins import OciFile, OciReference, oci_origin
from agent_sandbox._images.registry.pull import registry_base
from agent_sandbox._images.tree import Tree
from agent_sandbox._provision import debian
from agent_sandbox._provision.tools import run_tool

_APT_IMAGE_VARIABLE = "AGENT_SANDBOX_DEBIAN_IMAGE"
_DEFAULT_APT_IMAGE = OciReference("debian:13-slim")
_FOLDER_IN_APT_IMAGE = "/download"
_APT_GET = """cd "$1/$2" && configuration=$1/apt.conf && shift 2 &&
exec apt-get -c "$configuration" -qq -o APT::Sandbox::User=root -o Debug::NoLocking=true \\
  -o APT::Get::AllowUnauthenticated=false -o Acquire::AllowInsecureRepositories=false \\
  -o Dir::State::status=/dev/null "$@"
"""


class HostApt:
    def __init__(self, work: Path) -> None:
        """It keeps all that it needs in the folder `work`."""
        image = apt_image()
        self._root: Path | None = None
        self._root_lock = threading.Lock()
        if image is None:
            self.folder = work
            self.codename = debian.codename()
            debian.configure(work, work, debian.host_sources())
            return
        tree = Tree(work / "apt", merged_usr=False)
        shutil.copytree(_tree_with_apt(image), tree.root, symlinks=True)
        for settings in map(Path, ("/etc/hosts", "/etc/resolv.conf")):
            if settings.exists():
                tree.copy(settings)
        tree.remove(_FOLDER_IN_APT_IMAGE)
        self._root = tree.root
        self.folder = tree.resolve(_FOLDER_IN_APT_IMAGE)
        named = re.search(rb"(?m)^VERSION_CODENAME=(\w+)", tree.read("/etc/os-release"))
        self.codename = named[1].decode() if named else None
        debian.configure(self.folder, Path(_FOLDER_IN_APT_IMAGE), sources=None)

    def get(self, *arguments: str, cwd: str = ".") -> None:
        """Run apt-get, in a subfolder of `folder`."""
        self.run_script(_APT_GET, cwd, *arguments)

    def run_script(self, script: str, *arguments: str) -> None:
        """The script's first argument is `folder`, as it sees that."""
        shell = ("/bin/sh", "-c", script, "sh")
        if self._root is None:
            run_tool(*shell, self.folder, *arguments, env=debian.environment())
            return
        proxies = {f"{kind}_proxy": url for kind, url in urllib.request.getproxies().items()}
        # Each run prepares the root anew.
        with self._root_lock:
            run_confined(
                self._root, *shell, _FOLDER_IN_APT_IMAGE, *arguments, online=True, env=proxies
            )


def identity() -> object:
    """Equal for as long as this process would get the same apt."""
    return os.environ.get(_APT_IMAGE_VARIABLE), os.environ.get("APT_CONFIG")


def apt_image() -> OciFile | OciReference | None:
    """Return the image whose apt knows the release, mirror and keys, or None for the host's apt."""
    configured = os.environ.get(_APT_IMAGE_VARIABLE)
    if not configured:
        return None if debian.codename() else _DEFAULT_APT_IMAGE
    try:
        return oci_origin(configured)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{_APT_IMAGE_VARIABLE}: {error}") from None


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
