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
    if not member.issym():
        return None if member.isdev() else member
    link = top / Path(member.name).relative_to(name)
    if not (target := link.resolve()).is_relative_to(top):
        return None
    member.linkname = Path(os.path.relpath(target, link.parent)).as_posix()
    return member


def unpack(archive: Path, into: Path) -> None:
    with tarfile.open(archive) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        tar.extractall(into)
    archive.unlink()


def image_parcel(image: Image) -> Path | None:
    """An entry of the cache that holds `parcel.tar`, if the image names any file of this host's."""
    sources = {str(n): s for n, (_, s) in enumerate(image.files) if isinstance(s, Path)}
    identity: list[object] = [files_identity(image)]
    if isinstance(origin := image._origin, OciFile):
        if not origin.path.exists():
            raise ImageError(f"The image is to come from {origin.path}, which does not exist.")
        sources["origin"] = origin.path
        identity.append(file_fingerprints([origin.path, origin.path / "index.json"]))
    if not sources:
        return None
    key = digest("parcel", identity)
    return cached("layers", key, lambda entry: pack(sources, entry / "parcel.tar"))


def with_files_from(folder: PurePath, image: Image) -> Image:
    """The same image, where its parcel has been unpacked."""
    files = tuple(
        (place, source if isinstance(source, bytes) else folder / str(n))
        for n, (place, source) in enumerate(image.files)
    )
    if isinstance(origin := image._origin, OciFile):
        origin = replace(origin, path=cast(Path, folder / "origin"))
    vars(moved := copy.copy(image)).update(files=files, _origin=origin)
    return moved
