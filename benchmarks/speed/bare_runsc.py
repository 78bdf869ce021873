"""The floor for gVisor: `runsc` driven by hand, with our image and flags and none of our code."""

import json
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from measure import expect

from agent_sandbox import Image
from agent_sandbox._backends.registry import backend_named
from agent_sandbox._supervisor import procfs

_LOOP = "import os\nwhile line := os.read(0, 4096): os.write(1, b'%r\\n' % (eval(line),))"


@dataclass
class Piped:
    """A process with a socket for each of its input and its output."""

    pid: int
    folder: Path
    input: socket.socket
    output: socket.socket

    def evaluate(self, expression: str) -> str:
        self.input.sendall(expression.encode())
        return self.output.recv(4096).decode().strip()

    def stop(self) -> None:
        for pid in procfs.children(self.pid):
            os.kill(pid, signal.SIGSTOP)


@contextmanager
def piped(command: list[str | Path], folder: Path) -> Iterator[Piped]:
    feed, stdin = socket.socketpair()
    output, stdout = socket.socketpair()
    with stdin, stdout:
        process = subprocess.Popen(command, cwd=folder, stdin=stdin, stdout=stdout)
    with feed, output, process:
        try:
            yield Piped(process.pid, folder, feed, output)
        finally:
            for pid in procfs.family(process.pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


class BareRunsc:
    def __init__(self, image: Image, scratch: Path, setup: str = "") -> None:
        """`setup` is code that runs before the loop, and so before the snapshot."""
        self._launcher = backend_named("gvisor").prepare(image)
        self._scratch = scratch
        imports = "".join(f"import {name}\n" for name in self._launcher.preload)
        self._python = ["/usr/local/bin/python", "-c", imports + setup + _LOOP]
        self._snapshot = f"--image-path={tempfile.mkdtemp(dir=scratch)}"
        with self._guest(self._python, "run") as guest:
            guest.evaluate("1")
            command = self._launcher.command(
                "checkpoint", self._snapshot, "--compression=none", "c"
            )
            subprocess.run(command, cwd=guest.folder, check=True)

    def restore(self):
        return self._guest(self._python, "restore", self._snapshot)

    @contextmanager
    def crowd(self, count: int) -> Iterator[list[Piped]]:
        """Guests that have each answered once. All but the last are stopped, to spare the host."""
        guests: list[Piped] = []
        with ExitStack() as stack:
            for _ in range(count):
                if guests:
                    guests[-1].stop()
                guests.append(stack.enter_context(self.restore()))
                expect(guests[-1].evaluate("1 + 1"), "2")
            yield guests

    def run(self, *argv: str):
        return self._guest(list(argv), "run")

    def _guest(self, argv: list[str], *action: str):
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        (folder / "inputs").mkdir()
        variables = ["HOME=/tmp", "OPENBLAS_NUM_THREADS=1"]
        oci_config = {
            "ociVersion": "1.0.2",
            "root": {"path": str(self._launcher.root), "readonly": True},
            "process": {"args": argv, "cwd": "/", "env": variables, "user": {"uid": 0, "gid": 0}},
            "mounts": [{"destination": "/tmp", "type": "tmpfs", "source": "tmpfs"}],
            "linux": {"namespaces": [{"type": kind} for kind in ("pid", "network", "mount")]},
        }
        (folder / "config.json").write_text(json.dumps(oci_config))
        return piped(self._launcher.command(*action, "c"), folder)
