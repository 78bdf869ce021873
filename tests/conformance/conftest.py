import time

import pytest

from agent_sandbox import Image, Policy, Sandbox


@pytest.fixture(scope="module")
def shared(small):
    """One sandbox for a module's tests that do it no harm, since emulated starts are slow."""
    with Sandbox(**small) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def notebook(backend):
    """A sandbox of the default image, shared by a module."""
    with Sandbox(Policy(memory_mb=512, timeout=300), image=Image(), backend=backend) as sandbox:
        yield sandbox


@pytest.fixture
def sleepers():
    """Lists the `sleep` commands that run in a sandbox. Not every host has `ps` to give it."""

    def find(sandbox):
        script = r"for p in /proc/[0-9]*; do mapfile -d '' argv <$p/cmdline; echo ${argv[*]}; done"
        commands = sandbox.exec(script).stdout.splitlines()
        assert any("sandbox-init" in command for command in commands)
        return [command for command in commands if command.startswith(("sleep", "cat"))]

    return find


@pytest.fixture
def spawner_of():
    """Runs commands until gVisor's spawner starts them, and returns its process id."""

    def find(sandbox):
        deadline = time.monotonic() + 60
        while (pid := int(sandbox.exec("echo $PPID").stdout)) == 1:
            assert time.monotonic() < deadline, "the spawner did not start"
        return pid

    return find
