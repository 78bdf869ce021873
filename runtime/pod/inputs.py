"""Writes the inputs that the host sends to a volume, which the code's container can only read."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from agent_sandbox._protocol.pod_link import MAX_PROBLEM_LENGTH, InputChange, InputsChanged

from ..layout import INPUTS


class InputWriter:
    def __init__(self) -> None:
        self._partial = f"{INPUTS}/.partial-{os.urandom(8).hex()}"
        self._problem: str | None = None

    def add_content(self, data: bytes) -> None:
        with self._noting_failure(), open(self._partial, "ab") as file:
            file.write(data)

    def change(self, change: InputChange) -> InputsChanged | None:
        """Returns the reply, if the change asks for one."""
        if change.action == "end":
            reply = InputsChanged(problem=self._problem)
            self._problem = None
            return reply
        with self._noting_failure():
            self._apply(change, f"{INPUTS}/{change.path}")
        return None

    def _apply(self, change: InputChange, path: str) -> None:
        if change.action == "folder":
            os.makedirs(path, exist_ok=True)
        elif change.action == "file":
            self._publish(change, path)
        elif os.path.isdir(path):
            shutil.rmtree(path)
        elif os.path.exists(path):
            os.unlink(path)

    def _publish(self, change: InputChange, path: str) -> None:
        self.add_content(b"")  # An empty file comes with no content.
        if self._problem is not None:
            os.unlink(self._partial)
            return
        os.chmod(self._partial, 0o755 if change.is_executable else 0o644)
        os.utime(self._partial, ns=(change.mtime_ns, change.mtime_ns))
        os.replace(self._partial, path)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._problem = self._problem or str(error)[:MAX_PROBLEM_LENGTH]
