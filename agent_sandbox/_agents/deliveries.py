"""Which files on the host are a conversation's own, so that any worker may replace them."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from pydantic import BaseModel

from agent_sandbox._bridge import in_thread
from agent_sandbox._checkpoints.checkpoint import opened, signed
from agent_sandbox._checkpoints.page_trees import Damaged
from agent_sandbox._files.exports import Copies
from agent_sandbox._files.outputs import Charges
from agent_sandbox._sandbox.session import Session
from agent_sandbox._store.layout import Conversation, hashed


class _Record(BaseModel):
    """It does not go back with the conversation, since the host's files do not."""

    copies: Copies = {}
    charges: Charges = {}


class Deliveries:
    def __init__(self, conversation: Conversation, holder: object, session: Session) -> None:
        self._objects = conversation.objects
        self._name = conversation.name("outputs", hashed(holder))
        self._session = session
        self._stored_count = 0

    async def load(self) -> None:
        data = await in_thread(self._objects.read, self._name)
        record = await in_thread(self._trusted, data)
        self._session.exporter.adopt(record.copies)
        self._session.outputs.adopt(record.charges)

    def pending_write(self) -> Callable[[], None] | None:
        """A blocking function that stores what has been delivered since the last one ran."""
        count = self._session.exporter.count
        if count == self._stored_count:
            return None
        copies = self._session.exporter.copies()
        return partial(self._write, copies, self._session.outputs.charges(), count)

    def _write(self, copies: Copies, charges: Charges, count: int) -> None:
        def merged(data: bytes | None) -> bytes:
            earlier = self._trusted(data)
            record = _Record(copies=earlier.copies | copies, charges=charges)
            return signed(self._name, record)

        self._objects.update(self._name, merged)
        self._stored_count = count

    def _trusted(self, data: bytes | None) -> _Record:
        """The record lets a guest replace files on the host, so it needs the key's signature."""
        if data is not None:
            with suppress(Damaged):
                record, is_trusted = opened(_Record, self._name, data)
                if is_trusted:
                    return record
        return _Record()
