import os
import subprocess
import sys
from pathlib import Path

import pytest


class Command:
    """The installed command, with a small guest: on each backend if the test takes `backend`."""

    def __init__(self, folder, backend):
        self.folder = folder
        self.backend = backend
        self.started = []
        self.policy("")

    def policy(self, text):
        (self.folder / "policy.toml").write_text(f"memory_mb = 256\n{text}")

    def argv(self, name, *arguments):
        own = ["--backend", self.backend, "--policy", self.folder / "policy.toml"]
        own += ["--minimal"] * (name != "mcp-wrap")
        program = Path(sys.executable).with_name("agent-sandbox")
        return [*map(str, (program, name, *own, *arguments))]

    def start(self, *arguments, env=None, **streams):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
        env = os.environ | (env or {})
        process = subprocess.Popen(self.argv(*arguments), cwd=self.folder, env=env, **streams)
        self.started.append(process)
        return process

    def __call__(self, *arguments, input=b"", **options):
        process = self.start(*arguments, **options)
        output = process.communicate(input)
        return subprocess.CompletedProcess(process.args, process.returncode, *output)


@pytest.fixture
def cli(request, tmp_path):
    backend = request.getfixturevalue("backend") if "backend" in request.fixturenames else "gvisor"
    command = Command(tmp_path, backend)
    yield command
    for process in command.started:
        process.kill()
        process.wait()
