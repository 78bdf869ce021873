"""Lists conversations, and removes those that are deleted or have expired. All of this blocks.

Nothing here takes a lock. A worker that loses a race with a removal finds its checkpoint missing,
and tells the model.
"""

import json
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from agent_sandbox._store.layout import CONVERSATIONS, HEADS, KEY, SHARED, USES, Conversation
from agent_sandbox._store.objects import Listed, Objects

_LAST_COLLECTION = "collected"
COLLECT_EVERY_SECONDS = 3600


@dataclass(frozen=True)
class StoredConversation:
    """One conversation in a store.

    Attributes:
        key: A scope's key, a thread's id, or the id of a `Sandbox`.
        updated: When it was last written to, in UTC.
        size_bytes: What it takes in the store, without the images that conversations share.
    """

    key: str
    updated: datetime
    size_bytes: int


def list_conversations(objects: Objects) -> list[StoredConversation]:
    found = []
    for folder, members in _by_folder(objects.list(CONVERSATIONS)).items():
        # One without a key is being deleted.
        with suppress(ValueError):
            key = json.loads(objects.read(f"{folder}/{KEY}") or b"")
            updated = datetime.fromtimestamp(_last_change(members), UTC)
            found.append(StoredConversation(key, updated, sum(each.size for each in members)))
    return sorted(found, key=lambda conversation: conversation.updated, reverse=True)


def delete_conversation(conversation: Conversation) -> None:
    objects = conversation.objects
    _remove(objects, list(objects.list(conversation.folder)))
    # A checkpoint may have been finished between the listing and the removal of the heads.
    _remove(objects, list(objects.list(conversation.folder)))


def delete_leftovers(conversation: Conversation) -> None:
    """Remove what a late write added to a deleted conversation, unless that has begun again."""
    objects = conversation.objects
    # A new beginning writes the key first. So without one after the listing, all of that is old.
    names = [each.name for each in objects.list(conversation.folder)]
    if not objects.exists(conversation.name(KEY)):
        objects.delete(names)


def collect(objects: Objects, retention_seconds: float) -> None:
    objects.write(_LAST_COLLECTION, json.dumps(time.time()).encode(), durably=False)
    expired_before = time.time() - retention_seconds
    shared = _by_folder(objects.list(SHARED))
    in_use: set[str] = set()
    for folder, members in _by_folder(objects.list(CONVERSATIONS)).items():
        # A long listing is out of date by its end, so the conversation is looked at again.
        if _last_change(members) < expired_before:
            members = list(objects.list(folder))
        if _last_change(members) < expired_before:
            _remove(objects, members)
        else:
            in_use.update(_last_part(each) for each in members if f"/{USES}/" in each.name)
    unused_before = time.time() - min(retention_seconds, COLLECT_EVERY_SECONDS)
    for folder, members in shared.items():
        if folder.rpartition("/")[2] not in in_use:
            members = list(objects.list(folder))
            if _last_change(members) < unused_before:
                # Its own record goes first, so that no writer takes the rest to be whole.
                objects.delete([each.name for each in members if each.name.count("/") == 2])
                objects.delete([each.name for each in members])


def is_collection_due(objects: Objects) -> bool:
    try:
        last = float(objects.read(_LAST_COLLECTION) or 0)
    except ValueError:
        return True
    return time.time() - last > COLLECT_EVERY_SECONDS


def _remove(objects: Objects, members: list[Listed]) -> None:
    """The heads go first: from then on, every worker sees that the conversation is gone."""
    objects.delete([each.name for each in members if f"/{HEADS}/" in each.name])
    objects.delete([each.name for each in members])


def _by_folder(listing: Iterable[Listed]) -> dict[str, list[Listed]]:
    folders = defaultdict(list)
    for each in listing:
        folders["/".join(each.name.split("/")[:2])].append(each)
    return folders


def _last_change(members: list[Listed]) -> float:
    return max((each.modified for each in members), default=0.0)


def _last_part(listed: Listed) -> str:
    return listed.name.rpartition("/")[2]
