"""Puts a sandbox into the state of a checkpoint: with its memory if possible, or else its files."""

import asyncio
import errno
import logging
import shutil
import tempfile
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from agent_sandbox._backends.base import Resources
from agent_sandbox._bridge import in_thread, run_to_completion
from agent_sandbox._cache.cache import section
from agent_sandbox._cache.pins import Pin
from agent_sandbox._cache.pruning import building
from agent_sandbox._checkpoints import compatibility, shared
from agent_sandbox._checkpoints.chain import Base, Reader
from agent_sandbox._checkpoints.checkpoint import FILES, RESULT, Checkpoint
from agent_sandbox._checkpoints.compatibility import MemoryUnusable
from agent_sandbox._checkpoints.keys import key_path
from agent_sandbox._checkpoints.manifest import image_hash
from agent_sandbox._checkpoints.page_trees import Damaged
from agent_sandbox._checkpoints.private import local_base
from agent_sandbox._checkpoints.snapshots import Snapshot
from agent_sandbox._client import transfers
from agent_sandbox._client.state_loss import files_only_notice
from agent_sandbox._config import arguments
from agent_sandbox._config.inputs import matches
from agent_sandbox._errors import FileError, InvalidArgumentError, SandboxTimeoutError, file_error
from agent_sandbox._protocol.messages import UnpackFiles
from agent_sandbox._result import Result
from agent_sandbox._sandbox.checkpointing import Checkpoints, checkpoints_of
from agent_sandbox._sandbox.session import Session
from agent_sandbox._sandbox.states import State
from agent_sandbox._store.journal import claim_names
from agent_sandbox._store.layout import Conversation
from agent_sandbox._supervisor.client import new_private_folder
from agent_sandbox._templates.failures import BootFailed
from agent_sandbox._templates.template import Template
from agent_sandbox._warnings import warn_once

logger = logging.getLogger("agent_sandbox")

MAX_WRITE_SECONDS = 900
_FIRST_POLL_SECONDS = 0.01
_MAX_POLL_SECONDS = 0.2
_NOT_VOUCHED_FOR = "this host's key does not vouch for it"
_REPLACED = "a checkpoint took its place"


class FilesRefused(Exception):
    """A fresh guest could not unpack a checkpoint's files, as when its disk is smaller."""

    def __init__(self, error: FileError) -> None:
        self.error = error


@dataclass(frozen=True)
class Found:
    """A checkpoint to restore. Only one in a private store comes with its `template`."""

    conversation: Conversation
    checkpoint: Checkpoint
    is_trusted: bool
    template: Template | None = None

    def base(self, pin: Pin) -> Base:
        if self.template is not None:
            return local_base(self.template)
        base = self.checkpoint.memory.base if self.checkpoint.memory else None
        return None if base is None else lambda: shared.find(self.conversation.objects, base, pin)


async def restore(session: Session, checkpoint_id: object) -> None:
    """`Sandbox.restore`."""
    checkpoint_id = arguments.of_type("checkpoint", checkpoint_id, str)
    checkpoints = checkpoints_of(session)
    with session.activity:
        async with (
            session.audit_log.operation("restore", checkpoint=checkpoint_id[-8:]),
            session.interpreter_lock,
        ):
            try:
                found = await _find_for(checkpoints, checkpoint_id)
                _check_inputs_are_visible(session, found.checkpoint)
                await restore_found(checkpoints, found, _lifetime_start(session))
            except Damaged:
                problem = "That checkpoint is damaged, so it was not restored."
                raise file_error(errno.EIO, f"{problem} The sandbox is as it was.") from None
            except FilesRefused as refused:
                raise refused.error from None
            await session.add_inputs(session.inputs.take_pending())


async def wait_for(conversation: Conversation, checkpoint_id: str, seconds: float) -> Found | None:
    """None if the checkpoint was never finished. `seconds` is how long its call may still run."""
    loop = asyncio.get_running_loop()
    give_up_at = loop.time() + seconds + MAX_WRITE_SECONDS
    delay = _FIRST_POLL_SECONDS
    while True:
        found, is_coming = await in_thread(_look_for, conversation, checkpoint_id)
        if not is_coming:
            return found
        if loop.time() > give_up_at:
            raise SandboxTimeoutError("Another worker has not finished writing a checkpoint.")
        await asyncio.sleep(delay)
        delay = min(delay * 1.5, _MAX_POLL_SECONDS)


async def restore_found(checkpoints: Checkpoints, found: Found, started_at: float | None) -> None:
    """Raises `Damaged` if not even the files are whole. The live guest is then unharmed.

    It may also raise `FilesRefused`, which leaves no guest.

    `started_at` is when the sandbox's lifetime began, if that was not now.
    """
    await run_to_completion(_Restoring(checkpoints, found, started_at).run())


async def result_of(found: Found) -> Result | None:
    """The result of the call that led to a checkpoint, if that was kept."""
    return await in_thread(_read_result, found)


def _read_result(found: Found) -> Result | None:
    with building() as pin, tempfile.TemporaryDirectory(dir=section("scratch")) as folder:
        reader = Reader(found.conversation, found.checkpoint, found.base(pin))
        path = reader.file(RESULT, Path(folder))
        if path is None:
            return None
        try:
            result = Result.model_validate_json(path.read_bytes())
        except ValidationError:
            raise Damaged from None
    if found.is_trusted:
        return result
    # An application hands these files to its user, so a forged result must not name any.
    files = [file.model_copy(update={"host_path": None}) for file in result.files]
    return result.model_copy(update={"files": files})


def _lifetime_start(session: Session) -> float | None:
    """A restore does not lengthen the life of a sandbox."""
    return None if session.state in (State.NEW, State.LOST) else session.lifecycle.started_at


def _look_for(conversation: Conversation, checkpoint_id: str) -> tuple[Found | None, bool]:
    """The checkpoint, and whether it is still being written."""
    objects = conversation.objects
    objects.open()
    read = Checkpoint.read(conversation, checkpoint_id)
    if read is None:
        if any(map(objects.is_claimed, claim_names(conversation, checkpoint_id))):
            return None, True
        objects.check_present()
        # Its writer may have finished between the two looks.
        read = Checkpoint.read(conversation, checkpoint_id)
    return None if read is None else Found(conversation, *read), False


async def _find_for(checkpoints: Checkpoints, checkpoint_id: str) -> Found:
    if checkpoints.private is not None:
        kept = checkpoints.private.get(checkpoint_id)
        if kept is None:
            raise InvalidArgumentError(
                "This sandbox has no such checkpoint. To restore another sandbox's, give both "
                "the same `store`."
            )
        return Found(checkpoints.conversation, kept[0], True, kept[1])
    objects = checkpoints.conversation.objects
    conversation = Conversation.of_checkpoint(objects, checkpoint_id)
    found = None if conversation is None else await wait_for(conversation, checkpoint_id, 0)
    if found is None:
        raise InvalidArgumentError(
            f"The store at {objects.location} has no such checkpoint. It may have been deleted, "
            "have expired, or belong to another store."
        )
    return found


def _check_inputs_are_visible(session: Session, checkpoint: Checkpoint) -> None:
    patterns = session.config.policy.visible_inputs
    if not all(matches(name, patterns) for name in checkpoint.input_versions):
        raise InvalidArgumentError(
            "That checkpoint has seen inputs which this policy's visible_inputs hides."
        )


class _Restoring:
    """All is fetched and checked before the live guest is touched."""

    def __init__(self, checkpoints: Checkpoints, found: Found, started_at: float | None) -> None:
        self._session = checkpoints.session
        self._started_at = started_at
        self._checkpoints = checkpoints
        self._found = found
        self._checkpoint = found.checkpoint
        self._pin = Pin()
        self._reader = Reader(found.conversation, found.checkpoint, found.base(self._pin))
        self._template: Template | None = None
        self._inputs: Path | None = None

    async def run(self) -> None:
        async with AsyncExitStack() as stack:
            stack.callback(self._pin.release)
            self._folder = new_private_folder()
            stack.push_async_callback(in_thread, shutil.rmtree, self._folder, True)
            if self._checkpoint.inputs is not None:
                self._inputs = await in_thread(self._reader.inputs, self._folder)
            try:
                await self._restore_memory()
                notice = self._checkpoint.notice
            except MemoryUnusable as unusable:
                await self._restore_files()
                has_root = self._session.config.policy.allow_root
                notice = files_only_notice(str(unusable), has_root=has_root)
        self._session.state_loss.set_notice(notice)
        if self._found.is_trusted:
            self._session.outputs.adopt_owed(self._checkpoint.owed_outputs)
        await self._continue_chain()

    async def _restore_memory(self) -> None:
        memory = self._checkpoint.memory
        if memory is None:
            raise MemoryUnusable("it was made on a backend that cannot store memory")
        try:
            template = self._found.template or await in_thread(self._stored_template)
            snapshot = Snapshot(template, memory.added_input_bytes)
            try:
                await in_thread(self._reader.snapshot, snapshot.folder)
            except BaseException:
                snapshot.release()
                raise
        except Damaged:
            logger.warning("The memory in a checkpoint is damaged, so only its files are used.")
            raise MemoryUnusable("its memory is damaged") from None
        try:
            await self._replace_guest(snapshot)
        except BootFailed as error:
            logger.warning("The memory in a checkpoint could not be restored: %s", error)
            raise MemoryUnusable("its memory could not be restored") from None
        self._template = template

    async def _restore_files(self) -> None:
        """The host never opens this tar: the guest made it, and the guest's own user unpacks it."""
        archive = await in_thread(self._reader.file, FILES, self._folder)
        if archive is None:
            raise Damaged
        await self._replace_guest(None)
        guest = await self._session.guest()
        try:
            with archive.open("rb") as file:
                await transfers.push(guest, UnpackFiles(), file)
        except BaseException as error:
            await guest.close("a checkpoint's files could not be put back")
            if isinstance(error, FileError):
                raise FilesRefused(error) from None
            raise

    async def _replace_guest(self, snapshot: Snapshot | None) -> None:
        session = self._session
        provenance = {"restored_from": self._checkpoint.id[-8:], "files_only": snapshot is None}
        await session.start_over(
            _REPLACED,
            snapshot=snapshot,
            inputs=(self._inputs, self._checkpoint.input_versions),
            provenance=provenance,
            started_at=self._started_at,
        )
        # Whatever fails from here on leaves a fresh sandbox, which must not pass for the old one.
        session.state_loss.record("a checkpoint could not be restored")
        try:
            await session.guest()
        except BaseException:
            session.lifecycle.drop_snapshot()
            raise

    def _stored_template(self) -> Template:
        checkpoint = self._checkpoint
        config = self._session.config
        memory = checkpoint.memory
        assert memory is not None
        if not self._found.is_trusted:
            warn_once(
                f"The key {key_path()} does not vouch for a checkpoint, so only its files are "
                "restored. Give every host that shares the store the same key."
            )
            raise MemoryUnusable(_NOT_VOUCHED_FOR)
        # The inputs that it has seen are compared one by one.
        limits = checkpoint.limits | {"visible_inputs": config.policy.visible_inputs}
        compatibility.check_limits(compatibility.stored_policy(limits), config.policy)
        if checkpoint.image != image_hash(config.image):
            raise MemoryUnusable("it was saved with another image")
        backend = compatibility.backend_for(memory, config)
        if memory.root is None:
            raise Damaged
        objects = self._found.conversation.objects
        resources = Resources.of(config.policy)
        with building() as pin:
            launcher = backend.reopen(shared.find(objects, memory.root, pin))
            base = None if memory.base is None else shared.find(objects, memory.base, pin)
            for build in pin.builds:
                self._pin.add(build)
            return Template(backend, launcher, resources, None, tuple(pin.builds), base)

    async def _continue_chain(self) -> None:
        """Only a checkpoint that was read whole, from the same conversation, can be built on."""
        checkpoints = self._checkpoints
        template = self._template
        if template is None or self._found.conversation.id != checkpoints.conversation.id:
            await checkpoints.build_on({})
        else:
            await checkpoints.build_on(self._reader.trees, self._checkpoint.state, template.base)
