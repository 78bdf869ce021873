"""The names of a store's objects.

This release writes and reads version 1, and refuses a later one. Within a version, fields may be
added and none changes its meaning.

- `store.json`, `collected`: the format's version, and the time of the last collection.
- `shared/ID/`: an image's root, or a template's snapshot, under the hash of its content. No user's
  code has run in these, and nothing else is shared.

Each conversation is under `conversations/HASH/`:

- `key`, `uses/`: its key, and which shared objects it needs.
- `heads/`: each sandbox's latest state.
- `calls/`: each call's parent state and its first 120 characters.
- `labels/`: for OpenAI Agents, each call's state.
- `checkpoints/ID`: the HMAC under the user's key, then JSON with the limits, what the memory
  depends on, and the names of its trees.
- `trees/SHA256`: a list of files, and where each of their 4 KiB pages is. A checkpoint's tree has
  the memory, a tar of the writable folders, and the call's result. Inputs have their own.
- `packs/SHA256`: new pages in zstd blocks of 64 KiB, then each block's SHA-256, then each page's
  hash.
- `scopes/`, `outputs/`: a scope's policies, inputs and outputs folder, and the files that were
  delivered. Both are signed.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Self

from agent_sandbox._store.objects import Objects

CONVERSATIONS = "conversations"
SHARED = "shared"
KEY = "key"
HEADS = "heads"
USES = "uses"

START = ""
"""Stands for the state of a sandbox before its first call."""

_CHECKPOINT_ID = re.compile(r"([0-9a-f]{32})-[0-9a-f]{32}")


def hashed(*values: object) -> str:
    """A name for JSON values that is safe as a file's, and tells nothing of them."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Conversation:
    """The part of a store that one key has. Nothing in it refers to another conversation's."""

    objects: Objects
    id: str
    key: str | None = None

    @classmethod
    def named(cls, objects: Objects, key: str) -> Self:
        return cls(objects, hashed(key), key)

    @classmethod
    def of_checkpoint(cls, objects: Objects, checkpoint: str) -> Self | None:
        match = _CHECKPOINT_ID.fullmatch(checkpoint)
        return cls(objects, match[1]) if match else None

    @property
    def folder(self) -> str:
        return f"{CONVERSATIONS}/{self.id}"

    def name(self, *parts: str) -> str:
        return "/".join((self.folder, *parts))

    def checkpoint_id(self, *secret: object) -> str:
        return f"{self.id}-{hashed(*secret)}"

    def has_id(self, checkpoint: str) -> bool:
        """Whether this is the id of one of its own checkpoints, and so safe as part of a name."""
        match = _CHECKPOINT_ID.fullmatch(checkpoint)
        return match is not None and match[1] == self.id

    def register(self) -> None:
        """List the conversation under its key, before anything else of it is written. Blocks."""
        if not self.objects.exists(self.name(KEY)):
            self.objects.write(self.name(KEY), json.dumps(self.key).encode(), durably=False)
