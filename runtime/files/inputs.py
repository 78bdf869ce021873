"""Adds inputs to a guest that is already running, whose read-only volume cannot be swapped."""

import os
from contextlib import nullcontext

from agent_sandbox._protocol.messages import AddInputFile, AddInputFolder, Done, PublishInputs
from agent_sandbox._protocol.stream import Stream

from .. import system
from ..layout import INPUTS, PRIVATE
from .operations import receive_file

_INCOMING = f"{PRIVATE}/incoming"


async def add_file(stream: Stream, request: AddInputFile) -> None:
    path = os.path.join(_INCOMING, request.path)
    await receive_file(stream, path, request.executable, nullcontext)
    stream.write_reply(request, Done())


async def add_folder(stream: Stream, request: AddInputFolder) -> None:
    os.makedirs(os.path.join(_INCOMING, request.path), exist_ok=True)
    stream.write_reply(request, Done())


async def publish(stream: Stream, request: PublishInputs) -> None:
    """Mount over /inputs a folder that holds both the new inputs and the earlier ones."""
    merged = f"{PRIVATE}/inputs-{os.urandom(8).hex()}"
    os.makedirs(_INCOMING, exist_ok=True)
    os.rename(_INCOMING, merged)
    untouched = set(os.listdir(INPUTS)) - set(os.listdir(merged))
    for path in untouched.union(request.unchanged):
        earlier = f"{INPUTS}/{path}"
        mount_point = f"{merged}/{path}"
        if os.path.isdir(earlier):
            os.mkdir(mount_point)
        else:
            open(mount_point, "x").close()
        system.mount(earlier, mount_point, flags=system.BIND | system.RECURSIVE)
    system.mount(merged, INPUTS, flags=system.BIND | system.RECURSIVE)
    stream.write_reply(request, Done())
