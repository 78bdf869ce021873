"""Changes the inputs of a running guest: by a new volume, or by files that are held in memory."""

import os
import shutil
from contextlib import nullcontext

from agent_sandbox._protocol.messages import (
    AddInputFile,
    AddInputFolder,
    Done,
    ListVolumes,
    MountVolume,
    PublishInputs,
    VolumesInUse,
)
from agent_sandbox._protocol.stream import Stream

from .. import system
from ..calls.interpreters import Interpreters
from ..layout import INPUTS, PRIVATE
from .operations import receive_file
from .volumes import Volumes

_IN_MEMORY = f"{PRIVATE}/inputs"
_INCOMING = f"{_IN_MEMORY}/incoming"


class Inputs:
    def __init__(self, volumes: Volumes, interpreters: Interpreters) -> None:
        self._volumes = volumes
        self._interpreters = interpreters

    async def list_volumes(self, stream: Stream, request: ListVolumes) -> None:
        stream.write_reply(request, VolumesInUse(slots=self._volumes.slots_in_use()))

    async def mount_volume(self, stream: Stream, request: MountVolume) -> None:
        async with self._interpreters.outside_of(INPUTS):
            await self._volumes.mount(request.volume)
        shutil.rmtree(_IN_MEMORY, ignore_errors=True)
        stream.write_reply(request, VolumesInUse(slots=self._volumes.slots_in_use()))

    async def add_file(self, stream: Stream, request: AddInputFile) -> None:
        path = os.path.join(_INCOMING, request.path)
        await receive_file(stream, path, 0o755 if request.executable else 0o644, nullcontext)
        stream.write_reply(request, Done())

    async def add_folder(self, stream: Stream, request: AddInputFolder) -> None:
        os.makedirs(os.path.join(_INCOMING, request.path), exist_ok=True)
        stream.write_reply(request, Done())

    async def publish(self, stream: Stream, request: PublishInputs) -> None:
        """Mount over /inputs a folder that holds both the new inputs and the earlier ones."""
        merged = f"{_IN_MEMORY}/{os.urandom(8).hex()}"
        os.makedirs(_INCOMING, exist_ok=True)
        os.rename(_INCOMING, merged)
        untouched = set(os.listdir(INPUTS)) - {*os.listdir(merged), *request.removed}
        parts = untouched.union(request.unchanged)
        for path in parts:
            earlier = f"{INPUTS}/{path}"
            mount_point = f"{merged}/{path}"
            if os.path.isdir(earlier):
                os.mkdir(mount_point)
            else:
                open(mount_point, "x").close()
            system.mount(earlier, mount_point, flags=system.BIND | system.RECURSIVE)
        async with self._interpreters.outside_of(INPUTS):
            self._volumes.cover_with(merged)
        # /inputs has copies of these mounts, and these would hold their volume for ever.
        for path in parts:
            system.unmount(f"{merged}/{path}", system.DETACH)
        stream.write_reply(request, Done())
