"""What a checkpoint says of itself. It is written last, so a checkpoint is whole or absent."""

import json
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict

from agent_sandbox._checkpoints import keys
from agent_sandbox._checkpoints.manifest import Memory
from agent_sandbox._checkpoints.page_trees import Damaged, Sha256
from agent_sandbox._checkpoints.shared import Shared
from agent_sandbox._store.layout import Conversation

R = TypeVar("R", bound=BaseModel)

# The members of a checkpoint's `state` tree.
FILES = "files.tar"
RESULT = "result.json"
MEMORY = "memory"
# A snapshot's members whose names start like this are never changed, so they get their own tree.
INPUTS = "inputs"


class StoredMemory(Memory):
    """Without a store, `root` and `base` stay in the cache, and are None."""

    root: Shared | None = None
    base: Shared | None = None
    volume: Sha256 | None = None
    """The tree of the inputs as the snapshot has them."""


class Checkpoint(BaseModel):
    """Within a version of the store, fields may be added; none changes its meaning.

    Attributes:
        lineage: That of the tool's sandbox which made it. It is empty for a `Sandbox`.
        started: When its guest first started, in seconds since 1970.
        image: A hash of the image's description.
        input_versions: The name of each input that the sandbox has had. One that is stored with a
            scope has the name of its tree.
        notice: A loss that the model has yet to be told of.
        owed_outputs: The size of each file under /outputs that has yet to reach the host.
    """

    model_config = ConfigDict(hide_input_in_errors=True)

    id: str
    lineage: str = ""
    started: float = 0.0
    limits: dict[str, Any] = {}
    image: str = ""
    input_versions: dict[str, str] = {}
    notice: str | None = None
    owed_outputs: dict[str, int] = {}
    state: Sha256 | None = None
    inputs: Sha256 | None = None
    memory: StoredMemory | None = None

    def write(self, conversation: Conversation) -> None:
        """Blocks."""
        name = _name(conversation, self.id)
        conversation.objects.write(name, signed(name, self))

    @classmethod
    def read(cls, conversation: Conversation, checkpoint: str) -> tuple[Self, bool] | None:
        """The checkpoint, and whether this user's key vouches for it. Blocks."""
        name = _name(conversation, checkpoint)
        data = conversation.objects.read(name)
        return None if data is None else opened(cls, name, data)


def signed(name: str, record: BaseModel) -> bytes:
    """The signature covers the name, so that a record cannot be moved to another's place."""
    # Unlike pydantic, the json module can write a file's name that is not UTF-8.
    text = json.dumps(record.model_dump()).encode()
    return keys.signature(_signed_part(name, text)) + b"\n" + text


def opened(kind: type[R], name: str, data: bytes) -> tuple[R, bool]:
    """The record, and whether this user's key vouches for it."""
    signature, _, text = data.partition(b"\n")
    try:
        record = kind.model_validate(json.loads(text))
    except ValueError:
        raise Damaged from None
    return record, keys.is_signed_by_this_user(_signed_part(name, text), signature)


def _signed_part(name: str, text: bytes) -> bytes:
    return f"store/{name}\n".encode() + text


def _name(conversation: Conversation, checkpoint: str) -> str:
    return conversation.name("checkpoints", checkpoint)
