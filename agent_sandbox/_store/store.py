"""`Store`: the public class."""

import asyncio
import logging
import os
import re
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Self
from weakref import WeakValueDictionary

from agent_sandbox._bridge import after_fork, arun, in_thread, run
from agent_sandbox._errors import InvalidArgumentError, SandboxError
from agent_sandbox._store import retention
from agent_sandbox._store.layout import Conversation
from agent_sandbox._store.objects import Objects
from agent_sandbox._store.retention import StoredConversation

logger = logging.getLogger("agent_sandbox")

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(.*)", re.DOTALL)
_SCHEMES = ("s3", "gs", "az")
_SECONDS_IN_A_DAY = 86_400

# Tools that name one location share its client, and what is known of it.
_by_location: WeakValueDictionary[str, Objects] = WeakValueDictionary()

on_deletion: defaultdict[tuple[str, str], set[Callable[[], Awaitable[object]]]] = defaultdict(set)
"""By a store's location and a conversation's id, what ends this process's live copies."""
after_fork(on_deletion.clear)


class Store:
    """Keeps sandboxes' checkpoints, so that any worker can continue any conversation.

    Making a store touches nothing. Besides the errors that it lists, each method raises `FileError`
    if the store cannot be reached.

    Args:
        location: A folder, or a URL that starts with `s3://`, `gs://` or `az://`. A URL needs the
            `cloud` extra.
        retention_days: How long a conversation is kept after its last call. `math.inf` keeps it
            until it is deleted.

    Attributes:
        location: The folder's absolute path, or the URL.
        retention_days: As given.

    Raises:
        InvalidArgumentError: An argument cannot work.

    A conversation keeps every checkpoint until it expires, so give all workers the same
    `retention_days`. There is no quota, and one call can add as much as its sandbox holds. A folder
    is made private to its user, and serves several hosts if its file locks work. A bucket must
    support conditional writes, and the hosts' clocks must be within a few seconds of its own.

    **What is stored.** A call outside any conversation is not, nor is a keyed scope inside one that
    has no key. A sub-agent's sandbox is stored only if it can pause for approval: in LangGraph, any
    sub-agent under a checkpointer. A turn that calls no tool is stored if the process has only one
    store, or if its scope has `store=`. A checkpoint is written after the reply, and a call that
    comes sooner waits for it.

    **Across workers.** With a history, two workers on one conversation branch, as the framework
    does. Without one, each call starts from the latest checkpoint, and workers take turns.
    `max_outputs_mb` and `max_lifetime` count across workers. A conversation replaces its own files
    in the outputs folder, and any worker delivers a file that an earlier call could not.

    **Going back.** Inputs stay, and a removed one stays removed, though its bytes are in the store
    until the conversation is deleted. If a policy hides an input that a checkpoint has seen, the
    sandbox starts afresh. With `per="scope"`, the sandbox follows the history of the agent that
    called last.

    **Faults.** If the store is full or cannot be reached, a tool raises `FileError` before the code
    runs, and the live sandbox is unharmed. A write that fails after a reply is logged, and the next
    call tries it again. These give a result with `state_lost`:

    - A worker was killed before it wrote a checkpoint, or the guest died in a call. The nearest
      earlier checkpoint is restored, and the lost calls are named. With a bucket, finding that out
      takes 12 seconds.
    - The memory does not suit this host, or the backend has no snapshots. The files come back if
      they fit in `disk_mb`.
    - A checkpoint is damaged. Its files come back if they are whole, and otherwise an earlier
      checkpoint.
    - The conversation was deleted or has expired, or its history names another conversation's
      checkpoint. The sandbox starts afresh.
    """

    def __init__(self, location: str | os.PathLike[str], *, retention_days: float = 30) -> None:
        is_number = isinstance(retention_days, int | float) and not isinstance(retention_days, bool)
        if not is_number or not retention_days > 0:
            raise InvalidArgumentError(
                f"retention_days must be a number above 0, not {retention_days!r}."
            )
        objects = _objects_at(location)
        self._objects = _by_location.setdefault(objects.location, objects)
        self.location = objects.location
        self.retention_days = retention_days
        self._next_collection = 0.0

    def conversations(self) -> list[StoredConversation]:
        """List the conversations.

        Returns:
            Each one's `key`, `updated` and `size_bytes`, the most recently updated first.
        """
        return run(self._conversations())

    def delete(self, key: str) -> None:
        """Remove all of a conversation, and end its live sandboxes in every worker.

        No worker runs another call there. Each ends its sandbox within 2 seconds, or 30 for a
        bucket.

        Args:
            key: The conversation's key. One that the store does not have is ignored.

        Raises:
            InvalidArgumentError: The key is not a string.
        """
        run(self._delete(key))

    def collect(self) -> None:
        """Remove the conversations that have expired. Workers also do this, once an hour."""
        run(self._collect())

    async def aconversations(self) -> list[StoredConversation]:
        """The async form of `conversations`."""
        return await arun(self._conversations())

    async def adelete(self, key: str) -> None:
        """The async form of `delete`."""
        await arun(self._delete(key))

    async def acollect(self) -> None:
        """The async form of `collect`."""
        await arun(self._collect())

    def __repr__(self) -> str:
        return f"Store({self.location!r}, retention_days={self.retention_days!r})"

    def __deepcopy__(self, _: object) -> Self:
        return self

    async def _conversations(self) -> list[StoredConversation]:
        await in_thread(self._check_reachable)
        return await in_thread(retention.list_conversations, self._objects)

    async def _delete(self, key: str) -> None:
        if not isinstance(key, str):
            raise InvalidArgumentError(f"A conversation's key is a string, not {key!r:.100}.")
        conversation = Conversation.named(self._objects, key)
        await in_thread(self._check_reachable)
        live_copies = on_deletion.pop((self.location, conversation.id), ())
        await asyncio.gather(*(end() for end in live_copies))
        await in_thread(retention.delete_conversation, conversation)

    async def _collect(self) -> None:
        await in_thread(self._check_reachable)
        await in_thread(retention.collect, self._objects, self.retention_days * _SECONDS_IN_A_DAY)

    async def _collect_if_due(self) -> None:
        if time.monotonic() < self._next_collection:
            return
        self._next_collection = time.monotonic() + retention.COLLECT_EVERY_SECONDS
        try:
            if await in_thread(retention.is_collection_due, self._objects):
                await self._collect()
        except SandboxError as error:
            logger.warning("Expired conversations were not removed: %s", error)

    def _check_reachable(self) -> None:
        self._objects.open()
        self._objects.check_present()


def _objects_at(location: object) -> Objects:
    text = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise InvalidArgumentError(
            f"A store's location must be a folder or a URL, not {location!r:.100}."
        )
    if url := _URL.fullmatch(text.strip()):
        return _bucket(url[1].lower(), url[2].rstrip("/"))
    if re.match(rf"({'|'.join(_SCHEMES)}):/", text):
        raise InvalidArgumentError(f"Give the store's URL as a string, with '://': {text!r}.")
    from agent_sandbox._store.folder import FolderObjects

    folder = Path(os.path.abspath(os.path.expanduser(text)))
    if os.path.isfile(folder):
        raise InvalidArgumentError(f"A store must be a folder, and {folder} is a file.")
    return FolderObjects(folder)


def _bucket(scheme: str, path: str) -> Objects:
    if scheme not in _SCHEMES or not path or "@" in path or "?" in path:
        # The rest is not quoted, since it may hold a password.
        raise InvalidArgumentError(
            f"This {scheme}:// URL cannot name a store. Give a folder, or s3://, gs:// or az:// "
            "and a bucket. Credentials go in the environment."
        )
    try:
        from agent_sandbox._store.cloud import CloudObjects
    except ModuleNotFoundError as error:
        if error.name != "obstore":
            raise
        raise InvalidArgumentError(
            f"A store at {scheme}:// needs obstore. Install agent-microvm with its `cloud` extra."
        ) from None
    return CloudObjects(f"{scheme}://{path}")
