"""Stacks an image's layers into the tree that a backend starts."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from agent_sandbox._errors import ImageError, host_files
from agent_sandbox._images.base import base_layer
from agent_sandbox._images.image import Image
from agent_sandbox._images.manifest import label
from agent_sandbox._images.packages import packages_layer
from agent_sandbox._images.pip import pip_layer
from agent_sandbox._images.programs import program_layers
from agent_sandbox._images.runtime import add_runtime, fingerprint, recipes_digest, runtime_files
from agent_sandbox._images.tree import SITE_PACKAGES, Tree
from agent_sandbox._provision.cache import cached, digest
from agent_sandbox._provision.pruning import building
from agent_sandbox._provision.tools import ToolFailed

_PRELOADED_BY_DEFAULT = ("numpy.random", "pandas", "matplotlib.pyplot")


@dataclass(frozen=True)
class RootFS:
    key: str
    tree: Path
    preload: tuple[str, ...]


def build_rootfs(image: Image) -> RootFS:
    try:
        with building():
            entry = _stack(image)
    except ToolFailed as error:
        raise ImageError(f"Cannot build the image: {error}") from None
    site = entry / "tree" / SITE_PACKAGES.lstrip("/")
    usual = tuple(name for name in _PRELOADED_BY_DEFAULT if (site / name.split(".")[0]).is_dir())
    return RootFS(entry.name, entry / "tree", usual if image.preload is None else image.preload)


def _stack(image: Image) -> Path:
    with host_files("read the image's files"):
        own_files = [(place, _identity(source)) for place, source in image.files]
    # The base goes over the programs, so that none of their libraries displaces Python's.
    layers = [*program_layers(image.programs), base_layer()]
    if image.packages:
        layers.append(packages_layer(image.packages))
    if not (layers[-1] / SITE_PACKAGES.lstrip("/") / "pip").is_dir():
        layers.append(pip_layer())
    runtime = runtime_files()

    def build(entry: Path) -> None:
        tree = Tree(entry / "tree")
        for layer in layers:
            tree.merge(layer)
        add_runtime(tree, runtime)
        for place, source in image.files:
            if isinstance(source, bytes):
                tree.write(place, source, executable=source.startswith(b"#!"))
            elif source.is_dir():
                tree.copy_folder(source, place)
            else:
                tree.copy(source, place)
        tree.open_to_all()

    key = digest(
        recipes_digest("rootfs", "runtime"),
        [layer.name for layer in layers],
        fingerprint(runtime),
        own_files,
    )
    return cached("images", key, build, label(image))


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
