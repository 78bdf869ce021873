"""Checkpoints that end with this process: of a sandbox without a store, or suspended."""

import errno
import shutil
from typing import Self

from agent_sandbox._bridge import in_background, in_thread, run_to_completion
from agent_sandbox._cache.cache import disk_use
from agent_sandbox._cache.pins import Pin
from agent_sandbox._checkpoints.chain import Base, Chain, Parts, Reader
from agent_sandbox._checkpoints.checkpoint import Checkpoint, StoredMemory
from agent_sandbox._checkpoints.page_trees import Damaged
from agent_sandbox._checkpoints.snapshots import Snapshot
from agent_sandbox._errors import file_error
from agent_sandbox._store.folder import FolderObjects
from agent_sandbox._store.layout import Conversation
from agent_sandbox._supervisor.client import new_private_folder
from agent_sandbox._templates.template import Template


class PrivateStore:
    """It has no copy of the image or of the template's snapshot, and pins those in the cache."""

    def __init__(self, key: str) -> None:
        self.folder = new_private_folder()
        self.conversation = Conversation.named(FolderObjects(self.folder, is_temporary=True), key)
        self._checkpoints: dict[str, tuple[Checkpoint, Template]] = {}
        self._pin = Pin()

    def add(self, checkpoint: Checkpoint, template: Template) -> None:
        for build in template.builds:
            self._pin.add(build)
        self._checkpoints[checkpoint.id] = checkpoint, template

    def get(self, checkpoint: str) -> tuple[Checkpoint, Template] | None:
        return self._checkpoints.get(checkpoint)

    def release(self) -> None:
        self._pin.release()
        in_background(in_thread(shutil.rmtree, self.folder, True))


class PackedSnapshot:
    """A suspended sandbox: a checkpoint of its memory alone, in a private store of its own."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.size = 0
        self._store = PrivateStore("suspended")
        self.folder = self._store.folder
        self._template = snapshot.template
        memory = StoredMemory(
            backend=snapshot.template.backend.name,
            conditions={},
            added_input_bytes=snapshot.added_input_bytes,
        )
        self._checkpoint = Checkpoint(id="", memory=memory)

    @classmethod
    async def of(cls, snapshot: Snapshot) -> Self:
        packed = cls(snapshot)
        try:
            packed._store.add(packed._checkpoint, snapshot.template)
            await run_to_completion(in_thread(packed._write, snapshot))
        except BaseException:
            packed.release()
            raise
        return packed

    async def open(self) -> Snapshot:
        """The caller releases it."""
        assert self._checkpoint.memory is not None
        snapshot = Snapshot(self._template, self._checkpoint.memory.added_input_bytes)
        reader = Reader(self._store.conversation, self._checkpoint, local_base(self._template))
        try:
            await run_to_completion(in_thread(reader.snapshot, snapshot.folder))
        except BaseException as error:
            snapshot.release()
            if isinstance(error, Damaged):
                raise file_error(errno.EIO, "Its snapshot is damaged.") from None
            raise
        return snapshot

    def release(self) -> None:
        self._store.release()

    def _write(self, snapshot: Snapshot) -> None:
        scratch = self.folder / "scratch"
        scratch.mkdir()
        chain = Chain(self._store.conversation, scratch, is_shared=False)
        parts = Parts(snapshot.template, snapshot=snapshot.folder, layered=snapshot.layered)
        chain.write(self._checkpoint, parts)
        shutil.rmtree(scratch)
        self.size = sum(disk_use(self.folder).values())


def local_base(template: Template) -> Base:
    base = template.base
    return None if base is None else lambda: base
