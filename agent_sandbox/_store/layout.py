"""The names of a store's objects. docs/conversations.md describes the format."""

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
