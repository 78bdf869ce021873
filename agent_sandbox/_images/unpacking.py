"""Unpacks untrusted tar layers into a tree. Every name in a layer is resolved within that tree."""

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

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_BLOCK_BYTES = 4096
CHUNK_BYTES = 1024 * 1024
# tarfile reads a whole header into memory, however long the header claims to be.
_MAX_HEADER_BYTES = 1024 * 1024


class SizeBudget:
    """How many more bytes an image may take."""

    def __init__(self) -> None:
        self._limit = gibibytes("AGENT_SANDBOX_IMAGE_GB", 10)
        self._left = self._limit

    def check(self, count: int) -> None:
        if not 0 <= count <= self._left:
            raise ImageError(
                f"it is larger than {self._limit / GIB:g} GiB. "
                "If that is expected, raise AGENT_SANDBOX_IMAGE_GB."
            )

    def spend(self, count: int) -> None:
        self.check(count)
        self._left -= count


class MeteredStream(io.RawIOBase):
    """A stream that hashes and counts what is read, and limits the size of tar headers."""

    def __init__(self, source: IO[bytes], budget: SizeBudget) -> None:
        self._source = source
        self._budget = budget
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
        self._header_left = _MAX_HEADER_BYTES
        try:
            yield
        finally:
            self._header_left = None

    def digest(self) -> str:
        """Read the rest of the stream, and return the digest of everything that was read."""
        while self.read(CHUNK_BYTES):
            pass
        return f"sha256:{self._hash.hexdigest()}"


@contextmanager
def reporting_read_errors(what: str) -> Iterator[None]:
    """Report any error in reading `what` as an ImageError, except a full disk."""
    try:
        yield
    except (OSError, EOFError, ValueError, RecursionError, tarfile.TarError, zlib.error) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        reason = getattr(error, "strerror", None) or error
        raise ImageError(f"{what} cannot be read ({reason!s:.200}). Make it again.") from None


class Unpacker:
    """Applies layers in order.

    It keeps content, links, times and executable bits, and drops owners, set-uid bits and devices.
    """

    def __init__(self, root: Path) -> None:
        root.mkdir()
        self._tree = Tree(root, merged_usr=False)
        # Sparse and empty files take more room on disk than in the stream, so both are limited.
        self._read_budget = SizeBudget()
        self._write_budget = SizeBudget()
        self._layer_paths: set[Path] = set()
        self._skipped: set[Path] = set()

    def apply(self, layer: io.BufferedReader) -> str:
        """Unpack one layer over the earlier ones, and return the layer's digest."""
        self._layer_paths.clear()
        stream = MeteredStream(layer, self._read_budget)
        with reporting_read_errors("a layer"):
            if layer.peek(1):  # An empty layer is valid, but tarfile would reject it.
                for archive, member in _members(stream):
                    with reporting_read_errors(f"a layer's {member.name!r:.200}"):
                        self._add(archive, member)
            return stream.digest()

    def _add(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        self._write_budget.spend(member.size)
        path = self._locate(member.name)
        if path == self._tree.root:
            return
        if any(part.startswith(_WHITEOUT) for part in member.name.rstrip("/").split("/")[:-1]):
            return  # This is AUFS's own metadata.
        self._make_folders(path.parent)
        if path.name == _OPAQUE:
            self._hide_lower(path.parent)
        elif path.name.startswith(_WHITEOUT):
            name = path.name.removeprefix(_WHITEOUT)
            if name in ("", ".", ".."):
                raise ImageError(f"a layer has the whiteout {member.name!r:.200}, of no file.")
            self._hide_lower(path.with_name(name))
        else:
            self._write_budget.spend(_BLOCK_BYTES)
            self._layer_paths.add(path)
            self._create(path, archive, member)

    def _create(self, path: Path, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        if member.isdir() and _is_folder(path):
            return
        remove(path)  # It may be a symlink or a hard link, which must not be written through.
        if member.isdir():
            path.mkdir()
        elif member.issym():
            path.symlink_to(member.linkname)
        elif member.islnk():
            source = self._locate(member.linkname)
            if source not in self._skipped:
                os.link(source, path, follow_symlinks=False)
        else:
            self._create_file(path, archive, member)

    def _create_file(self, path: Path, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        content = archive.extractfile(member) if member.isreg() else None
        if content is not None:
            self._skipped.discard(path)
            with path.open("xb") as file:
                shutil.copyfileobj(content, file, CHUNK_BYTES)
            path.chmod(0o755 if member.mode & 0o111 else 0o644)
            with suppress(OverflowError, ValueError):  # Python validates bytecode by this time.
                os.utime(path, (member.mtime, member.mtime))
        else:
            self._skipped.add(path)

    def _locate(self, name: str) -> Path:
        """Return a member's host path, following symlinks in all but its last component."""
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if ".." in parts:
            raise ImageError(f"a layer names {name!r:.200}, which climbs out of its folder.")
        return self._tree.resolve("/".join(parts[:-1])).joinpath(*parts[-1:])

    def _make_folders(self, folder: Path) -> None:
        """Make a folder and its parents, and record them as part of the current layer."""
        if folder != self._tree.root and not (folder in self._layer_paths and _is_folder(folder)):
            self._make_folders(folder.parent)
            self._layer_paths.add(folder)
            if not _is_folder(folder):
                self._write_budget.spend(_BLOCK_BYTES)
                folder.mkdir()

    def _hide_lower(self, path: Path) -> None:
        """Apply a whiteout. It spares its own layer's files, whether they come before or after."""
        if path != self._tree.root and path not in self._layer_paths:
            remove(path)
        elif _is_folder(path):
            for child in list(path.iterdir()):
                self._hide_lower(child)


def _members(stream: MeteredStream) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    with stream.reading_headers():
        archive = tarfile.open(fileobj=stream, mode="r|")  # noqa: SIM115
    while True:
        with stream.reading_headers():
            member = archive.next()
        if member is None:
            return
        yield archive, member
        # tarfile keeps every header that it has read, which would take unbounded memory.
        vars(archive).update(members=[], pax_headers={})


def _is_folder(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()
