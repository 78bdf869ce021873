"""Takes one sandbox's checkpoints, in two steps: a quick capture, and a write that it outlasts."""

import asyncio
import logging
import os
import shutil
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from agent_sandbox._backends.base import SnapshotBackend
from agent_sandbox._backends.capabilities import Capability
from agent_sandbox._bridge import in_background, in_thread, run_to_completion
from agent_sandbox._cache.cache import writing_cache
from agent_sandbox._checkpoints.chain import Chain, Parts
from agent_sandbox._checkpoints.checkpoint import FILES, INPUTS, RESULT, Checkpoint, StoredMemory
from agent_sandbox._checkpoints.manifest import conditions_of, image_hash, limits_of
from agent_sandbox._checkpoints.page_trees import Tree
from agent_sandbox._checkpoints.private import PrivateStore
from agent_sandbox._checkpoints.snapshots import Snapshot
from agent_sandbox._client import transfers
from agent_sandbox._client.guest import Guest
from agent_sandbox._errors import FileError
from agent_sandbox._result import Result
from agent_sandbox._sandbox.session import Session
from agent_sandbox._store.layout import Conversation
from agent_sandbox._store.store import Store
from agent_sandbox._supervisor.client import new_private_folder

logger = logging.getLogger("agent_sandbox")

_by_session: dict[Session, "Checkpoints"] = {}


@dataclass
class Capture:
    """A sandbox at one moment, in a private folder."""

    checkpoint: Checkpoint
    parts: Parts
    folder: Path
    snapshot: Snapshot | None = None

    @property
    def has_memory(self) -> bool:
        return Capability.SNAPSHOTS in self.parts.template.backend.capabilities

    def release(self) -> None:
        if self.snapshot is not None:
            self.snapshot.release()
        in_background(in_thread(shutil.rmtree, self.folder, True))


class Checkpoints:
    def __init__(self, session: Session, store: Store | None, key: str) -> None:
        self.store = store
        self.private: PrivateStore | None = None
        if store is None:
            self.private = PrivateStore(key)
            session.on_close(self.private.release)
            self.conversation = self.private.conversation
        else:
            self.conversation = Conversation.named(store._objects, key)
        scratch = new_private_folder()
        session.lifecycle.resources.push_async_callback(in_thread, shutil.rmtree, scratch, True)
        self._chain = Chain(self.conversation, scratch, is_shared=store is not None)
        self._chain_lock = asyncio.Lock()
        self.session = session

    async def capture(self, guest: Guest, checkpoint_id: str, lineage: str = "") -> Capture:
        """Call this between two calls, and never cancel it. The guest then goes on."""
        session = self.session
        checkpoint = Checkpoint(
            id=checkpoint_id,
            lineage=lineage,
            started=session.lifecycle.started_at,
            limits=limits_of(session.config.policy),
            image=image_hash(session.config.image),
            input_versions=dict(session.inputs.versions),
            notice=session.state_loss.pending_notice,
            owed_outputs=session.outputs.owed(),
        )
        capture = Capture(checkpoint, Parts(session.lifecycle.template), new_private_folder())
        try:
            was_paused = guest.is_paused
            await self._capture_files(guest, capture)
            if capture.has_memory:
                capture.snapshot = await session.lifecycle.unshared_snapshot(guest)
            if was_paused:
                await guest.pause()
        except BaseException:
            capture.release()
            raise
        return capture

    async def write(
        self,
        capture: Capture,
        result: Result | None = None,
        *,
        is_wanted: Callable[[], bool] | None = None,
    ) -> None:
        """Store a capture, and release it. Never cancel this.

        `is_wanted` may block. It is asked once the earlier writes are over.
        """
        try:
            async with self._chain_lock:
                if is_wanted is not None and not await in_thread(is_wanted):
                    return
                await in_thread(self._write, capture, result)
            if self.private is not None:
                self.private.add(capture.checkpoint, capture.parts.template)
        finally:
            capture.release()
        if self.store is not None:
            in_background(self.store._collect_if_due())

    async def build_on(
        self, trees: Mapping[str, Tree], state: str | None = None, base: Path | None = None
    ) -> None:
        """Have the next checkpoint use pages of these trees, and of no others."""
        async with self._chain_lock:
            await run_to_completion(in_thread(self._chain.build_on, trees, state, base))

    async def _capture_files(self, guest: Guest, capture: Capture) -> None:
        session = self.session
        # A restored guest numbers its streams anew, and could no longer tell those reports.
        await session.outputs.recover_unread_reports(guest)
        with writing_cache(), (capture.folder / FILES).open("wb") as file:
            try:
                await transfers.pull_files(guest, file, 2 * session.max_transfer_bytes)
                capture.parts.files[FILES] = capture.folder / FILES
            except FileError as error:
                # The code can cause this, as with a huge sparse file, so it must not stop a tool.
                if not capture.has_memory and not capture.checkpoint.lineage:
                    raise
                logger.warning("A checkpoint has no separate copy of its files: %s", error)
        if session.inputs.folder is not None:
            capture.parts.inputs = capture.folder / INPUTS
            await session.inputs.link_into(capture.parts.inputs)

    def _write(self, capture: Capture, result: Result | None) -> None:
        parts = capture.parts
        if result is not None:
            parts.files[RESULT] = capture.folder / RESULT
            with writing_cache():
                parts.files[RESULT].write_text(result.model_dump_json(), "utf-8")
        backend = parts.template.backend
        if capture.snapshot is not None and isinstance(backend, SnapshotBackend):
            parts.snapshot = capture.snapshot.folder
            parts.layered = capture.snapshot.layered
            capture.checkpoint.memory = StoredMemory(
                backend=backend.name,
                conditions=conditions_of(backend),
                added_input_bytes=capture.snapshot.added_input_bytes,
                has_root=parts.template.resources.has_root,
            )
        self._chain.write(capture.checkpoint, parts)
        # A tool's conversation is listed by its first call, and not again once it is deleted.
        if self.store is not None and not capture.checkpoint.lineage:
            self.conversation.register()


def checkpoints_of(session: Session) -> Checkpoints:
    """Those of an application's own sandbox, whose key in a store is its id."""
    session.check_open()
    if session not in _by_session:
        _by_session[session] = Checkpoints(session, session.config.store, session.id)
        session.on_close(lambda: _by_session.pop(session))
    return _by_session[session]


async def checkpoint(session: Session) -> str:
    checkpoints = checkpoints_of(session)
    new_id = checkpoints.conversation.checkpoint_id(os.urandom(16).hex())
    # The id opens the checkpoint, so the audit log has only its end.
    async with session.use(), session.audit_log.operation("checkpoint", checkpoint=new_id[-8:]):
        async with session.interpreter_lock:
            guest = await session.guest()
            session.state_loss.refuse_to_save()
            capturing = session.lifecycle.before_closing(checkpoints.capture(guest, new_id))
            writing = session.lifecycle.before_closing(_write_when_captured(checkpoints, capturing))
            await run_to_completion(asyncio.wait([capturing]))
        await asyncio.shield(writing)
    return new_id


async def _write_when_captured(checkpoints: Checkpoints, capturing: Awaitable[Capture]) -> None:
    await checkpoints.write(await capturing)
