"""An image's root and a template's snapshot. A store has each once, for all its conversations.

No user's code has run in either. All of this blocks, and belongs within `building()`.
"""

import hashlib
import json
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, StringConstraints

from agent_sandbox import _settings
from agent_sandbox._cache.cache import cached, digest, existing, progress, section
from agent_sandbox._cache.pins import BuiltEntry, Pin
from agent_sandbox._checkpoints.encoder import Job
from agent_sandbox._checkpoints.packing import Packer, run_encoder
from agent_sandbox._checkpoints.page_trees import Damaged, Entry, Sha256, Tree, contents_of, scan
from agent_sandbox._checkpoints.unpacking import unpack
from agent_sandbox._store.layout import SHARED, USES, Conversation
from agent_sandbox._store.objects import Objects

_RECORD = "tree"
_ROOT = "root"


class Shared(BaseModel):
    """A folder of the cache.

    Attributes:
        id: The hash of its content.
        path: Where its writer's cache has it. Other workers on that host find it there too.
    """

    id: Sha256
    path: Annotated[str, StringConstraints(pattern=r"^[a-z]+/[0-9a-f]+(/[a-z]+)?$")]


def index_of(folder: Path) -> Path:
    """The cache's entry with a folder's `id`, its `files`, and an `index` of their pages."""
    return cached("snapshots", _index_key(folder), lambda entry: _index(folder, entry), "an index")


def publish(conversation: Conversation, folder: Path) -> Shared:
    """Make sure that the store has the folder, and keeps it for as long as the conversation."""
    objects = conversation.objects
    path = folder.relative_to(_settings.home()).as_posix()
    shared = Shared(id=(index_of(folder) / "id").read_text(), path=path)
    record = f"{SHARED}/{shared.id}/{_RECORD}"
    tree = objects.read(record)
    if tree and objects.exists(conversation.name(USES, shared.id)):
        return shared
    objects.write(conversation.name(USES, shared.id), b"")
    # Writing the record again holds off a collection that has not seen this use.
    objects.write(record, tree or _upload(objects, shared, folder))
    return shared


def find(objects: Objects, shared: Shared, pin: Pin) -> Path:
    """The folder in this host's cache, fetched from the store if need be."""
    local = _settings.home() / shared.path
    with suppress(FileNotFoundError):
        index = existing("snapshots", _index_key(local))
        if index is not None and (index / "id").read_text() == shared.id:
            pin.add(_build_of(local))
            return local
    is_snapshot = shared.path.startswith("snapshots/")

    def download(entry: Path) -> None:
        progress("Fetching a checkpoint's image from the store")
        folder = entry if is_snapshot else entry / _ROOT
        folder.mkdir(exist_ok=True)
        folder.chmod(0o700 if is_snapshot else 0o755)
        _download(objects, shared, folder)

    kind = "snapshots" if is_snapshot else "images"
    entry = cached(kind, digest("stored", shared.id), download, "from a store")
    return entry if is_snapshot else entry / _ROOT


def _upload(objects: Objects, shared: Shared, folder: Path) -> bytes:
    stored_in = f"{SHARED}/{shared.id}"
    with tempfile.TemporaryDirectory(dir=section("scratch")) as scratch:
        tree = Packer(objects, stored_in, Path(scratch)).pack(scan(contents_of(folder)))
    return tree.write(objects, stored_in).encode()


def _download(objects: Objects, shared: Shared, folder: Path) -> None:
    stored_in = f"{SHARED}/{shared.id}"
    record = f"{stored_in}/{_RECORD}"
    name = (objects.read(record) or b"").decode(errors="replace")
    try:
        if not name.isalnum():
            raise Damaged
        unpack(objects, stored_in, Tree.read(objects, stored_in, name), folder, links=True)
        with tempfile.TemporaryDirectory(dir=section("scratch")) as scratch:
            if _index(folder, Path(scratch)) != shared.id:
                raise Damaged
    except Damaged:
        # A worker that still has the folder then stores it again.
        objects.delete([record])
        raise


def _index(folder: Path, into: Path) -> str:
    """Returns the folder's id."""
    entries = scan(contents_of(folder))
    files = _files(entries)
    job = Job(
        index=str(into / "index"),
        forget=[],
        learn=[],
        files=[str(path) for path in files.values()],
        ranges={},
        number=1,
        pack=None,
        extents=str(into / "extents"),
    )
    described = json.dumps([list(entries), run_encoder(job)["digest"]])
    content_id = hashlib.sha256(described.encode()).hexdigest()
    (into / "extents").unlink()
    (into / "files").write_text(json.dumps(list(files)))
    (into / "id").write_text(content_id)
    return content_id


def _files(entries: Mapping[Entry, Path]) -> dict[str, Path]:
    return {entry.path: path for entry, path in entries.items() if entry.kind == "file"}


def _index_key(folder: Path) -> str:
    """An entry that is built again under the same key has other content."""
    path = folder.relative_to(_settings.home()).as_posix()
    return digest("index", path, _build_of(folder).mtime_ns)


def _build_of(folder: Path) -> BuiltEntry:
    kind, key, *_ = folder.relative_to(_settings.home()).parts
    return BuiltEntry.at(_settings.home() / kind / key)
