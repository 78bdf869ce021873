"""A package's file on its way to the guest, which the host reads to its end for what it requires.

uv hangs up once it has seen a wheel's metadata, and at once asks for the dependencies.
"""

import asyncio
import shutil
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from agent_sandbox._bridge import in_background, in_thread, run_to_completion
from agent_sandbox._gateway.index.pip.dependencies import requirements_in
from agent_sandbox._policy.packages import Dependency
from agent_sandbox._protocol.frames import MAX_PAYLOAD
from agent_sandbox._supervisor.client import new_private_folder


class Download:
    def __init__(
        self,
        filename: str,
        content: AsyncGenerator[bytes],
        on_dependencies: Callable[[list[Dependency]], object],
    ) -> None:
        self._folder = new_private_folder()
        self._path = self._folder / "file"
        self._path.touch()
        self._size = 0
        self._changed = asyncio.Event()
        self.task = in_background(self._fetch(filename, content, on_dependencies))
        self.task.add_done_callback(lambda _: self._changed.set())

    async def follow(self) -> AsyncGenerator[bytes]:
        """The content as it arrives. It ends only once the dependencies are known."""
        with open(self._path, "rb") as copy:
            while copy.tell() < self._size or not self.task.done():
                if data := copy.read(MAX_PAYLOAD):
                    yield data
                else:
                    self._changed.clear()
                    await self._changed.wait()
        self.task.result()

    async def aclose(self) -> None:
        """Wait for the end, or a guest that kept hanging up would pile up downloads."""
        try:
            await run_to_completion(asyncio.wait([self.task]))
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    async def _fetch(
        self,
        filename: str,
        content: AsyncGenerator[bytes],
        on_dependencies: Callable[[list[Dependency]], object],
    ) -> None:
        with open(self._path, "wb") as copy:
            async with aclosing(content):
                async for data in content:
                    copy.write(data)
                    copy.flush()
                    self._size += len(data)
                    self._changed.set()
        with open(self._path, "rb") as copy:
            on_dependencies(await run_to_completion(in_thread(requirements_in, filename, copy)))
