"""Makes a Debian system through mmdebstrap, from the host's own release and mirror."""

import getpass
import os
import platform
from pathlib import Path

from agent_sandbox._cache.cache import cached, digest, progress
from agent_sandbox._errors import ImageError
from agent_sandbox._images.origins import Debian
from agent_sandbox._images.runtime import recipes_digest
from agent_sandbox._images.tree import Tree
from agent_sandbox._images.unpacking import Unpacker
from agent_sandbox._provision import debian
from agent_sandbox._provision.tools import SYSTEM_PATH, ToolFailed, run_tool, system_tool

_EXCLUDED_PATHS = (
    "/usr/share/man/*",
    "/usr/share/info/*",
    "/usr/share/locale/*",
    "/usr/share/doc/*",
)
_OPTIONS = (
    # Maintainer scripts run in their own namespaces, and without root, under their own user ids.
    "--mode=unshare",
    "--variant=essential",
    "--format=tar",
    '--aptopt=Acquire::Retries "2"',
    *(f"--dpkgopt=path-exclude={pattern}" for pattern in _EXCLUDED_PATHS),
    "--dpkgopt=path-include=/usr/share/doc/*/copyright",
    # update-alternatives needs these folders for its links to manual pages.
    "--dpkgopt=path-include=/usr/share/man/man[0-9]",
)
# These reveal the host's name, its name servers, and its mirror's address and password.
_HOST_SPECIFIC_PATHS = (
    "/etc/hostname",
    "/etc/resolv.conf",
    "/etc/apt/sources.list",
    "/etc/apt/sources.list.d",
)


def debian_base(origin: Debian) -> Path:
    """Return the cache entry of a Debian system, building it if necessary."""
    release = debian.codename()
    if release is None:
        raise ImageError(
            "it takes its release and mirror from the host, which is not Debian. Build the image "
            "with Docker or Podman, and use Image.from_oci."
        )

    def build(entry: Path) -> None:
        archive = entry / "system.tar"
        _bootstrap(release, origin.apt, archive)
        with archive.open("rb") as layer:
            Unpacker(entry / "tree").apply(layer)
        archive.unlink()
        for path in _HOST_SPECIFIC_PATHS:
            Tree(entry / "tree", merged_usr=False).remove(path)
        (entry / "environment.json").write_text("{}")

    recipe = recipes_digest("bootstrap", "unpacking")
    return cached("bases", digest(recipe, release, platform.machine(), sorted(origin.apt)), build)


def _bootstrap(release: str, packages: tuple[str, ...], archive: Path) -> None:
    mmdebstrap = system_tool("mmdebstrap")
    if mmdebstrap is None:
        raise ImageError("it needs `mmdebstrap`. Run `sudo apt-get install mmdebstrap`.")
    if os.geteuid() != 0:
        _check_subordinate_ids()
    progress(f"Installing {', '.join([f'Debian {release}', *packages])} into an image")
    includes = [f"--include={name}" for name in packages]
    try:
        run_tool(
            mmdebstrap,
            *_OPTIONS,
            *includes,
            release,
            str(archive),
            "-",  # The list of apt sources comes from stdin.
            feed=debian.sources(release).encode(),
            cwd=Path("/"),
            env={"PATH": SYSTEM_PATH, "LC_ALL": "C.UTF-8", **debian.proxies()},
        )
    except ToolFailed as error:
        raise ImageError(
            f"Check that {release}'s main component has these packages, that the mirror can be "
            f"reached, and that this host allows new namespaces. {error}"
        ) from None


def _check_subordinate_ids() -> None:
    user = getpass.getuser()

    def has_range(file: Path) -> bool:
        lines = file.read_text().splitlines() if file.exists() else []
        return any(line.partition(":")[0] in (user, str(os.geteuid())) for line in lines)

    files = (Path("/etc/subuid"), Path("/etc/subgid"))
    if not (system_tool("newuidmap") and all(map(has_range, files))):
        raise ImageError(
            f"without root it needs `newuidmap`, and a range of ids for {user} in /etc/subuid and "
            "/etc/subgid. Install uidmap, and see --add-subuids and --add-subgids in `man usermod`."
        )
