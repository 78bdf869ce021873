"""Files on their way to a node: a sandbox's inputs, and the host files that an image names."""

import copy
import os
import tarfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from typing import cast

from agent_sandbox._cache.cache import cached, digest, file_fingerprints
from agent_sandbox._errors import ImageError
from agent_sandbox._images.image import Image
from agent_sandbox._images.origins import OciFile
from agent_sandbox._images.rootfs import files_identity


def pack(sources: Mapping[str, Path], archive: Path) -> None:
    with tarfile.open(archive, "w") as tar:
        for name, source in sources.items():
            top = source.resolve()
            tar.add(top, name, filter=partial(_portable, top, name))


def _portable(top: Path, name: str, member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """Leave out devices and links that lead outside `top`, and make the other links relative."""
    if not member.issym():
        return None if member.isdev() else member
    link = top / Path(member.name).relative_to(name)
    target = link.resolve()
    if not target.is_relative_to(top):
        return None
    member.linkname = Path(os.path.relpath(target, link.parent)).as_posix()
    return member


def unpack(archive: Path, into: Path) -> None:
    with tarfile.open(archive) as tar:
        # Python has this filter from 3.11.4 on.
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(into)
    archive.unlink()


def image_upload(image: Image) -> Path | None:
    """Return a cache entry that holds `upload.tar`, if the image names any file of this host's."""
    sources = {
        str(index): source
        for index, (_, source) in enumerate(image.files)
        if isinstance(source, Path)
    }
    identity: list[object] = [files_identity(image)]
    origin = image._origin
    if isinstance(origin, OciFile):
        if not origin.path.exists():
            raise ImageError(f"The image is to come from {origin.path}, which does not exist.")
        sources["origin"] = origin.path
        identity.append(file_fingerprints([origin.path, origin.path / "index.json"]))
    if not sources:
        return None
    key = digest("upload", identity)
    return cached("layers", key, lambda entry: pack(sources, entry / "upload.tar"))


def with_files_from(folder: PurePath, image: Image) -> Image:
    """Return the image with its files taken from `folder`, where its upload was unpacked."""
    files = tuple(
        (place, source if isinstance(source, bytes) else folder / str(index))
        for index, (place, source) in enumerate(image.files)
    )
    origin = image._origin
    if isinstance(origin, OciFile):
        origin = replace(origin, path=cast(Path, folder / "origin"))
    moved = copy.copy(image)
    vars(moved).update(files=files, _origin=origin)
    return moved
