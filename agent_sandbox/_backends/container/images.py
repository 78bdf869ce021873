"""Gets an Image into the engine: built there on an OCI base, or built here and imported."""

import logging
import os
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from agent_sandbox import _settings
from agent_sandbox._backends.container.engine import Engine
from agent_sandbox._backends.container.on_base import build_on_base, identity_on_base
from agent_sandbox._cache.cache import digest, progress, section, writing_cache
from agent_sandbox._errors import ImageError
from agent_sandbox._images.image import Image
from agent_sandbox._images.origins import OciReference
from agent_sandbox._images.rootfs import RootFS, build_rootfs
from agent_sandbox._provision.tools import ToolFailed

logger = logging.getLogger("agent_sandbox")

BASE_VARIABLE = "AGENT_SANDBOX_CONTAINER_BASE"
DEFAULT_BASE = "python:3.13-slim"
_REPOSITORY = "localhost/agent-microvm"
_SHARED_FOLDERS = {"./workspace", "./outputs", "./tmp", "./run"}


@dataclass(frozen=True)
class EngineImage:
    id: str
    preload: tuple[str, ...]


def engine_image(engine: Engine, image: Image) -> EngineImage:
    try:
        base = _base_for(engine, image)
        if base is None:
            return _imported(engine, build_rootfs(image))
        return _built(engine, image, base)
    except ToolFailed as error:
        raise ImageError(f"Cannot build the image in {engine.title}: {error}") from None


def _base_for(engine: Engine, image: Image) -> str | None:
    """Return None for an image that this host builds, as it does for every other backend."""
    can_build = sys.platform == "linux"
    origin = image._origin
    if origin is not None:
        if can_build:
            return None
        if not isinstance(origin, OciReference):
            raise ImageError(
                f"Only a Linux host can build an image from {origin}. Make or load such an image "
                "in the engine, and pass its name to Image.from_oci."
            )
        return _pulled(engine, origin.text)
    if configured := os.environ.get(BASE_VARIABLE):
        return _pulled(engine, configured)
    if image.programs and can_build:
        return None
    try:
        return _pulled(engine, DEFAULT_BASE)
    except ImageError as error:
        if not can_build:
            raise
        logger.warning("The container's image is made of this host's Python and tools. %s", error)
        return None


def _pulled(engine: Engine, base: str) -> str:
    try:
        if base.startswith("-"):
            raise ToolFailed("that is no image's name")
        if engine.inspect(base) is None:
            if not _settings.downloads_allowed():
                raise ToolFailed("AGENT_SANDBOX_DOWNLOADS=0 forbids pulling it")
            progress(f"Pulling {base}")
            engine.call("pull", "--quiet", base)
    except ToolFailed as error:
        raise ImageError(
            f"{engine.title} does not have the base image {base}: {' '.join(str(error).split())}. "
            f"Pull it, or name another in {BASE_VARIABLE}."
        ) from None
    return base


def _built(engine: Engine, image: Image, base: str) -> EngineImage:
    described = engine.inspect(base) or {}
    config = described.get("Config") or {}
    if volumes := config.get("Volumes"):
        raise ImageError(
            f"{base} declares volumes ({', '.join(volumes)}), which the code could fill past "
            "disk_mb. Use a base image that has none."
        )
    tag = f"{_REPOSITORY}:{digest(described.get('Id'), identity_on_base(image))}"
    if engine.inspect(tag) is None:
        progress(f"Building an image on {base}")
        with _scratch() as context:
            build_on_base(engine, image, base, tag, Path(context))
    found = engine.inspect(tag)
    if found is None:
        raise ToolFailed(f"it built {tag} but does not have it")
    default_preload = tuple(found["Config"]["Labels"]["agent-microvm.preload"].split())
    return EngineImage(found["Id"], default_preload if image.preload is None else image.preload)


def _imported(engine: Engine, rootfs: RootFS) -> EngineImage:
    tag = f"{_REPOSITORY}:{rootfs.key}"
    if engine.inspect(tag) is None:
        progress(f"Importing the image into {engine.title}")
        with _scratch() as folder, writing_cache():
            archive = Path(folder, "root.tar")
            with tarfile.open(archive, "w") as tar:
                tar.add(rootfs.tree, ".", filter=_owned_by_root)
            engine.call("import", archive, tag)
    found = engine.inspect(tag)
    return EngineImage(found["Id"] if found else tag, rootfs.preload)


def _owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    if member.name in _SHARED_FOLDERS:
        member.mode = 0o1777  # runc gives a tmpfs the mode of the folder that it covers.
    return member


def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="container-", dir=section("scratch"))
