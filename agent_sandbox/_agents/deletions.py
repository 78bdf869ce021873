"""Ends a live sandbox whose conversation is deleted, by this process or another. On the core."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from agent_sandbox._bridge import in_background, in_thread
from agent_sandbox._errors import SandboxError
from agent_sandbox._sandbox.session import Session
from agent_sandbox._store.journal import Journal
from agent_sandbox._store.store import on_deletion


def watch_for_deletion(
    session: Session,
    journal: Journal,
    lineage: Callable[[], str | None],
    end: Callable[[], Awaitable[object]],
) -> None:
    """`lineage` gives that of the sandbox's head, which a deletion removes."""
    conversation = journal.conversation
    key = (conversation.objects.location, conversation.id)
    on_deletion[key].add(end)

    async def poll() -> None:
        while True:
            await asyncio.sleep(conversation.objects.poll_seconds)
            watched = lineage()
            # A store that cannot be reached is for the next call to report.
            with suppress(SandboxError):
                is_gone = watched and not await in_thread(journal.has_lineage, watched)
                # A call may have begun the conversation again meanwhile.
                if is_gone and lineage() == watched:
                    await end()
                    return

    def stop() -> None:
        polling.cancel()
        on_deletion[key].discard(end)
        if not on_deletion[key]:
            del on_deletion[key]

    polling = in_background(poll())
    session.on_close(stop)
