"""Stacks an image's layers into the tree that a backend starts."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from agent_sandbox._cache.cache import cached, digest
from agent_sandbox._cache.pruning import building
from agent_sandbox._errors import ImageError, host_files
from agent_sandbox._images import versions
from agent_sandbox._images.base import base_layer
from agent_sandbox._images.executables import list_programs
from agent_sandbox._images.image import Image
from agent_sandbox._images.manifest import label
from agent_sandbox._images.packages import packages_layer
from agent_sandbox._images.pip import pip_layer
from agent_sandbox._images.programs import program_layers
from agent_sandbox._images.python import Python
from agent_sandbox._images.runtime import (
    MOUNT_POINTS,
    add_runtime,
    fingerprint,
    recipes_digest,
    runtime_files,
)
from agent_sandbox._images.tree import SITE_PACKAGES, Tree
from agent_sandbox._provision.tools import ToolFailed

if TYPE_CHECKING:
    from agent_sandbox._images.foreign import ForeignSystem

PRELOADED_BY_DEFAULT = ("numpy.random", "pandas", "matplotlib.pyplot")


@dataclass(frozen=True)
class RootFS:
    """A built image: its cache key, its folder on the host, and the modules to preload."""

    key: str
    tree: Path
    preload: tuple[str, ...]


class _HostSystem:
    """The host's Python and tools."""

    packages = SITE_PACKAGES

    def __init__(self, image: Image) -> None:
        # The base layer comes after the programs, so that their libraries cannot replace Python's.
        self._layers = [*program_layers(image.programs), base_layer()]
        if image.packages:
            self._layers.append(packages_layer(image.packages, Python()))
        if not Tree(self._layers[-1]).names_in(f"{SITE_PACKAGES}/pip"):
            self._layers.append(pip_layer(Python()))
        self._runtime = runtime_files()
        self.identity = ([layer.name for layer in self._layers], fingerprint(self._runtime))

    def assemble(self, root: Path) -> Tree:
        tree = Tree(root)
        for layer in self._layers:
            tree.merge(layer)
        add_runtime(tree, self._runtime)
        return tree


def build_rootfs(image: Image) -> RootFS:
    """Return the image's root file system, building whatever the cache lacks."""
    try:
        with building():
            return _stack(image)
    except ToolFailed as error:
        raise ImageError(f"Cannot build the image: {error}") from None


def _system_of(image: Image) -> "_HostSystem | ForeignSystem":
    if image._origin is None:
        return _HostSystem(image)
    # This is imported late, so that only these images pay for it.
    from agent_sandbox._images.foreign import ForeignSystem

    return ForeignSystem(image, image._origin)


def _stack(image: Image) -> RootFS:
    own_files = files_identity(image)
    system = _system_of(image)

    def build(entry: Path) -> None:
        tree = system.assemble(entry / "tree")
        for place, source in image.files:
            _add_file(tree, place, source)
        for name in MOUNT_POINTS:
            hidden = tree.names_in(f"/{name}")
            if hidden:
                raise ImageError(
                    f"A link in the image leads a file to {f'/{name}/{hidden[0]}'!r}, where the "
                    f"sandbox's own /{name} would hide it. Choose another place, such as /opt."
                )
        tree.make_world_readable()
        tree.write("/etc/sandbox-programs.json", list_programs(tree.root))

    key = digest(recipes_digest("rootfs", "runtime", "executables"), system.identity, own_files)
    tree = Tree(cached("images", key, build, label(image)) / "tree")
    installed = tree.names_in(system.packages)
    if image.packages:
        versions.record(image, installed)
    preload = image.preload
    if preload is None:
        preload = tuple(name for name in PRELOADED_BY_DEFAULT if name.split(".")[0] in installed)
    return RootFS(key, tree.root, preload)


def _add_file(tree: Tree, place: str, source: Path | bytes) -> None:
    try:
        if isinstance(source, bytes):
            tree.write(place, source, executable=source.startswith(b"#!"))
        elif source.is_dir():
            tree.copy_folder(source, place)
        else:
            tree.copy(source, place)
    except (IsADirectoryError, FileExistsError):
        raise ImageError(
            f"The image's files[{place!r}] would put a file where the image has a folder. "
            "Give the file's whole path."
        ) from None


def files_identity(image: Image) -> object:
    """Hash the content of the image's `files`, for a cache key."""
    with host_files("read the image's files"):
        return [(place, _identity(source)) for place, source in image.files]


def _identity(source: Path | bytes) -> object:
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    if not source.exists():
        raise ImageError(f"The image's files name {source}, which does not exist.")
    paths = sorted(source.rglob("*")) if source.is_dir() else [source]
    return [(str(p.relative_to(source)), _content_hash(p)) for p in paths if p.is_file()]


def _content_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
