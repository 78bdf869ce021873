"""No guest outlives its host process."""

import os
import signal
import subprocess
import sys

import pytest

from agent_sandbox._supervisor import procfs

pytestmark = [pytest.mark.slow, pytest.mark.only_on("firecracker", "gvisor")]

HOST_PROGRAM = """
import ctypes, sys, time
from agent_sandbox import Image, Policy, Sandbox
sandbox = Sandbox(Policy(memory_mb=256), image=Image.minimal(), backend=sys.argv[1])
sandbox.run_code("1")
libc = ctypes.PyDLL(None)
child = libc.fork()
if child == 0:
    libc.sleep(300)
    libc._exit(0)
print(child, flush=True)
time.sleep(300)
"""


@pytest.mark.contract
def test_no_guest_outlives_an_owner_whose_child_keeps_its_descriptors(backend, eventually):
    """A fork from C runs none of Python's hooks, so no pipe or socket closes with its parent."""
    with subprocess.Popen(
        [sys.executable, "-c", HOST_PROGRAM, backend], stdout=subprocess.PIPE
    ) as host:
        try:
            child = int(host.stdout.readline())
            family = set(procfs.family(host.pid)) - {host.pid, child}
        finally:
            host.kill()
    try:
        assert len(family) >= 2
        eventually(lambda: not any(map(is_running, family)))
    finally:
        os.kill(child, signal.SIGKILL)


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as status:
            return status.read().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
