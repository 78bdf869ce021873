"""Adds inputs to a guest that is already running, whose read-only volume cannot be swapped."""

import os
from contextlib import nullcontext

from agent_sandbox._protocol.frames import Note
from agent_sandbox._protocol.stream import Stream

from . import system
from .files import receive_file
from .layout import INPUTS, PRIVATE

_INCOMING = f"{PRIVATE}/incoming"


async def receive(stream: Stream, request: Note) -> None:
    path = os.path.join(_INCOMING, request["path"])
    if request.get("folder"):
        os.makedirs(path, exist_ok=True)
    else:
        await receive_file(stream, path, request["executable"], nullcontext)
    stream.write_note({})


async def publish(stream: Stream, request: Note) -> None:
    """Cover /inputs with a folder of what was received, and of the earlier inputs beside it."""
    merged = f"{PRIVATE}/inputs-{os.urandom(8).hex()}"
    os.rename(_INCOMING, merged)
    for name in set(os.listdir(INPUTS)) - set(os.listdir(merged)):
        earlier, place = f"{INPUTS}/{name}", f"{merged}/{name}"
        if os.path.isdir(earlier):
            os.mkdir(place)
        else:
            open(place, "x").close()
        system.mount(earlier, place, flags=system.BIND)
    system.mount(merged, INPUTS, flags=system.BIND | system.RECURSIVE)
    stream.write_note({})
