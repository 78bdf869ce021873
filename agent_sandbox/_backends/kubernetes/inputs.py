"""Sends a pod the inputs that it does not have yet. No folder of this host can be mounted there."""

import asyncio
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from agent_sandbox._backends import inputs_folder
from agent_sandbox._backends.kubernetes.link_stream import LinkStream
from agent_sandbox._bridge import in_thread
from agent_sandbox._protocol.codec import encode_message
from agent_sandbox._protocol.frames import MAX_PAYLOAD, Kind
from agent_sandbox._protocol.pod_link import InputChange


class _File(NamedTuple):
    inode: int
    mtime_ns: int
    is_executable: bool


# A folder has None.
_Listing = dict[str, _File | None]


class InputSender:
    def __init__(self, stream: LinkStream, private_folder: Path) -> None:
        self._stream = stream
        # These hard links keep a sent file's inode from being given to another file.
        self._links = inputs_folder.make(private_folder)
        self._sent: _Listing = {}

    async def send(self, staged: Path, on_progress: Callable[[], object]) -> str | None:
        """Returns what went wrong in the pod, if anything did."""
        wanted = await in_thread(self._list, staged)
        for path, entry in self._sent.items():
            if path not in wanted or (entry is None) != (wanted[path] is None):
                self._send_change(InputChange(action="remove", path=path))
        for path, entry in wanted.items():
            if path in self._sent and self._sent[path] == entry:
                continue
            if entry is None:
                self._send_change(InputChange(action="folder", path=path))
            else:
                await self._send_file(path, entry, on_progress)
        self._stream.inputs_changed = asyncio.get_running_loop().create_future()
        self._send_change(InputChange(action="end"))
        reply = await self._stream.inputs_changed
        self._sent = wanted
        return reply.problem

    async def _send_file(self, path: str, entry: _File, on_progress: Callable[[], object]) -> None:
        with (self._links / path).open("rb") as file:
            while data := file.read(MAX_PAYLOAD):
                self._stream.send(Kind.BLOB, data)
                await self._stream.is_drained.wait()
                on_progress()
        self._send_change(
            InputChange(
                action="file", path=path, is_executable=entry.is_executable, mtime_ns=entry.mtime_ns
            )
        )

    def _send_change(self, change: InputChange) -> None:
        self._stream.send(Kind.MESSAGE, encode_message(change))

    def _list(self, staged: Path) -> _Listing:
        """A folder comes before its contents. This blocks."""
        inputs_folder.mirror(staged, self._links)
        listing: _Listing = {}
        for path in sorted(self._links.rglob("*")):
            status = os.stat(path)
            file = _File(status.st_ino, status.st_mtime_ns, bool(status.st_mode & stat.S_IXUSR))
            is_folder = stat.S_ISDIR(status.st_mode)
            listing[path.relative_to(self._links).as_posix()] = None if is_folder else file
        return listing
