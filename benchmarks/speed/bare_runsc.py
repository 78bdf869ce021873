"""The floor for gVisor: `runsc` driven by hand, with our image and flags and none of our code."""

import json
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from agent_sandbox import Image
from agent_sandbox._backends import backend_named
from agent_sandbox._warden import procfs

_LOOP = "import os\nwhile line := os.read(0, 4096): os.write(0, b'%r\\n' % (eval(line),))"


class BareGuest:
    def __init__(self, process: subprocess.Popen, folder: Path, link: socket.socket) -> None:
        self.pid, self.folder, self.link = process.pid, folder, link

    def evaluate(self, expression: str) -> str:
        self.link.sendall(expression.encode())
        return self.link.recv(4096).decode().strip()


class BareRunsc:
    def __init__(self, image: Image, scratch: Path) -> None:
        self._launcher, self._scratch = backend_named("gvisor").prepare(image), scratch
        imports = "".join(f"import {name}\n" for name in self._launcher.preload)
        self._python = ["/usr/local/bin/python", "-c", imports + _LOOP]
        self._snapshot = f"--image-path={tempfile.mkdtemp(dir=scratch)}"
        with self._guest(self._python, "run") as guest:
            guest.evaluate("1")
            command = self._launcher.command(
                "checkpoint", self._snapshot, "--compression=none", "c"
            )
            subprocess.run(command, cwd=guest.folder, check=True)

    def restore(self):
        return self._guest(self._python, "restore", self._snapshot)

    def run(self, *argv: str):
        return self._guest(list(argv), "run")

    @contextmanager
    def _guest(self, argv: list[str], *action: str) -> Iterator[BareGuest]:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        (folder / "inputs").mkdir()
        variables = ["HOME=/tmp", "OPENBLAS_NUM_THREADS=1"]
        specification = {
            "ociVersion": "1.0.2",
            "root": {"path": str(self._launcher.root), "readonly": True},
            "process": {"args": argv, "cwd": "/", "env": variables, "user": {"uid": 0, "gid": 0}},
            "mounts": [{"destination": "/tmp", "type": "tmpfs", "source": "tmpfs"}],
            "linux": {"namespaces": [{"type": kind} for kind in ("pid", "network", "mount")]},
        }
        (folder / "config.json").write_text(json.dumps(specification))
        ours, theirs = socket.socketpair()
        with theirs:
            command = self._launcher.command(*action, "c")
            process = subprocess.Popen(
                command, cwd=folder, stdin=theirs, stdout=theirs, stderr=subprocess.DEVNULL
            )
        with ours, process:
            try:
                yield BareGuest(process, folder, ours)
            finally:
                for pid in procfs.family(process.pid):
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
