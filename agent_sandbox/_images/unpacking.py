"""Lays tar layers over a tree. A layer is hostile: every name in it is resolved within the tree."""

import errno
import hashlib
import io
import os
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from agent_sandbox._cache.pruning import GIB, gibibytes
from agent_sandbox._errors import ImageError
from agent_sandbox._images.tree import Tree, remove

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_BLOCK = 4096
CHUNK = 1024 * 1024
# tarfile reads a header whole into memory, however long it claims to be.
_LONGEST_HEADER = 1024 * 1024


class Budget:
    """How many more bytes an image may take."""

    def __init__(self) -> None:
        self._left = self._whole = gibibytes("AGENT_SANDBOX_IMAGE_GB", 10)

    def check(self, count: int) -> None:
        if not 0 <= count <= self._left:
            raise ImageError(
                f"it is larger than {self._whole / GIB:g} GiB. "
                "If that is expected, raise AGENT_SANDBOX_IMAGE_GB."
            )

    def spend(self, count: int) -> None:
        self.check(count)
        self._left -= count


class Metered(io.RawIOBase):
    """Hashes and counts what is read, and keeps tar's headers short."""

    def __init__(self, source: IO[bytes], budget: Budget) -> None:
        self._source, self._budget = source, budget
        self._hash = hashlib.sha256()
        self._header_left: int | None = None

    def read(self, size: int = -1, /) -> bytes:
        if self._header_left is not None:
            if not 0 <= size <= self._header_left:
                raise tarfile.ReadError("a header is too long")
            self._header_left -= size
        data = self._source.read(size)
        self._budget.spend(len(data))
        self._hash.update(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._budget.check(offset)
        return self._source.seek(offset, whence)

    def tell(self) -> int:
        return self._source.tell()

    @contextmanager
    def reading_headers(self) -> Iterator[None]:
        self._header_left = _LONGEST_HEADER
        try:
            yield
        finally:
            self._header_left = None

    def digest(self) -> str:
        """Reads to the end."""
        while self.read(CHUNK):
            pass
        return f"sha256:{self._hash.hexdigest()}"


@contextmanager
def malformed(what: str) -> Iterator[None]:
    """Blame the image for all but a full disk."""
    try:
        yield
    except (OSError, EOFError, ValueError, RecursionError, tarfile.TarError, zlib.error) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        reason = getattr(error, "strerror", None) or error
        raise ImageError(f"{what} cannot be read ({reason!s:.200}). Make it again.") from None


class Unpacker:
    """Keeps content, links, times and whether a file runs. No owner, set-uid bit or device."""

    def __init__(self, root: Path) -> None:
        root.mkdir()
        self._tree = Tree(root, merged_usr=False)
        # Sparse files and empty ones take more on disk than in the stream, so each is counted.
        self._read, self._written = Budget(), Budget()
        self._this_layers: set[Path] = set()
        self._left_out: set[Path] = set()

    def apply(self, layer: io.BufferedReader) -> str:
        """Returns the digest of what was read."""
        self._this_layers.clear()
        stream = Metered(layer, self._read)
        with malformed("a layer"):
            for archive, member in _members(stream) if layer.peek(1) else ():
                with malformed(f"a layer's {member.name!r:.200}"):
                    self._add(archive, member)
            return stream.digest()

    def _add(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        self._written.spend(member.size)
        if (path := self._locate(member.name)) == self._tree.root:
            return
        if any(part.startswith(_WHITEOUT) for part in member.name.rstrip("/").split("/")[:-1]):
            return  # the bookkeeping of AUFS
        self._claim(path.parent)
        if path.name == _OPAQUE:
            self._hide_lower(path.parent)
        elif path.name.startswith(_WHITEOUT):
            if (name := path.name.removeprefix(_WHITEOUT)) in ("", ".", ".."):
                raise ImageError(f"a layer has the whiteout {member.name!r:.200}, of no file.")
            self._hide_lower(path.with_name(name))
        else:
            self._written.spend(_BLOCK)
            self._this_layers.add(path)
            self._create(path, archive, member)

    def _create(self, path: Path, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        if member.isdir() and _is_folder(path):
            return
        remove(path)  # never written through: it may be a link of either kind
        if member.isdir():
            path.mkdir()
        elif member.issym():
            path.symlink_to(member.linkname)
        elif member.islnk():
            if (source := self._locate(member.linkname)) not in self._left_out:
                os.link(source, path, follow_symlinks=False)
        elif member.isreg() and (content := archive.extractfile(member)):
            self._left_out.discard(path)
            with path.open("xb") as file:
                shutil.copyfileobj(content, file, CHUNK)
            path.chmod(0o755 if member.mode & 0o111 else 0o644)
            with suppress(OverflowError, ValueError):  # Python's bytecode depends on this time
                os.utime(path, (member.mtime, member.mtime))
        else:
            self._left_out.add(path)

    def _locate(self, name: str) -> Path:
        """Where a name lies, following links in all but its last part."""
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if ".." in parts:
            raise ImageError(f"a layer names {name!r:.200}, which climbs out of its folder.")
        return self._tree.resolve("/".join(parts[:-1])).joinpath(*parts[-1:])

    def _claim(self, folder: Path) -> None:
        """Make a folder and those above it, and count them as this layer's."""
        if folder != self._tree.root and not (folder in self._this_layers and _is_folder(folder)):
            self._claim(folder.parent)
            self._this_layers.add(folder)
            if not _is_folder(folder):
                self._written.spend(_BLOCK)
                folder.mkdir()

    def _hide_lower(self, path: Path) -> None:
        """A whiteout spares what its own layer holds, whichever of them comes first."""
        if path != self._tree.root and path not in self._this_layers:
            remove(path)
        elif _is_folder(path):
            for child in list(path.iterdir()):
                self._hide_lower(child)


def _members(stream: Metered) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    with stream.reading_headers():
        archive = tarfile.open(fileobj=stream, mode="r|")  # noqa: SIM115
    while True:
        with stream.reading_headers():
            member = archive.next()
        if member is None:
            return
        yield archive, member
        vars(archive).update(members=[], pax_headers={})  # or they would grow without bound


def _is_folder(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()
