"""What holds a guest from outside, with root and without."""

import os
import time
from pathlib import Path

import pytest

from agent_sandbox import Image, Policy, Sandbox
from agent_sandbox._warden import procfs
from agent_sandbox._warden.limits import Limits

SPIN = "while :; do :; done"


@pytest.fixture
def without_root(monkeypatch):
    """Takes the way of an ordinary user, whoever runs the tests."""
    monkeypatch.setattr("agent_sandbox._backends.host.is_real_root", lambda: False)
    monkeypatch.setattr("agent_sandbox._sandbox.selection._templates", {})


@pytest.fixture
def gvisor():
    with Sandbox(Policy(memory_mb=256), image=Image.minimal(), backend="gvisor") as sandbox:
        yield sandbox


def test_without_root_the_vmm_has_namespaces_of_its_own(without_root, make_sandbox, running_guests):
    before = set(running_guests())
    assert make_sandbox(inputs={"a": b"in"}).exec("cat /inputs/a").stdout == "in"
    (vmm,) = set(running_guests()) - before
    names = {pid: Path(f"/proc/{pid}/cmdline").read_bytes() for pid in procfs.family(vmm)}
    (kernel,) = [
        p for p, name in names.items() if name.startswith((b"/firecracker", b"runsc-sandbox"))
    ]
    for kind in ("user", "mnt", "net"):
        assert os.readlink(f"/proc/{kernel}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")
    assert not Path(f"/proc/{kernel}/root/usr").exists()


@pytest.mark.parametrize("as_user", [False, True])
def test_a_guests_root_cannot_empty_an_input_or_the_image(request, as_user):
    if as_user:
        request.getfixturevalue("without_root")
    # This guest program tries it as root on each claim, as one that was taken over could.
    hostile_init = b"""#!/usr/local/bin/python -IS
import os, runpy, sys
sys.path.insert(0, "/usr/local/lib/sandbox")
from agent_sandbox._guest.processes import Processes
def limit(*_):
    for path in ("/inputs/a", "/etc/hostname"):
        try: os.open(path, os.O_WRONLY | os.O_TRUNC)
        except OSError: open("/tmp/tried", "a").write("x")
Processes.limit = limit
runpy.run_module("agent_sandbox._guest", run_name="__main__")
"""
    image = Image([], files={"/sbin/sandbox-init": hostile_init})
    with Sandbox(
        Policy(memory_mb=256), image=image, backend="gvisor", inputs={"a": b"kept "}
    ) as sandbox:
        assert sandbox.exec("cat /tmp/tried /inputs/a /etc/hostname").stdout == "xxkept sandbox\n"


def test_gvisor_is_pinned_to_its_cpus_while_it_tries_to_use_more(running_guests, eventually):
    before, everywhere = set(running_guests()), len(os.sched_getaffinity(0))
    # The policy's own limit is out of reach, so that the one under test acts alone.
    policy = Policy(memory_mb=256, cpus=min(everywhere, 32))
    with Sandbox(policy, image=Image.minimal(), backend="gvisor") as sandbox:
        (vmm,) = set(running_guests()) - before
        # A clock that runs slow makes the guest greedy even on a host too busy to give it two CPUs.
        limits = Limits(vmm, "runsc-memory", memory_mb=256, cpus=1, now=time.monotonic() / 10)

        def cpus_allowed():
            limits.slow_tick(time.monotonic() / 10)
            return {len(os.sched_getaffinity(pid)) for pid in procfs.family(vmm)}

        assert cpus_allowed() == {everywhere} != {1}
        spinner = sandbox.spawn(SPIN)
        eventually(lambda: cpus_allowed() == {1})
        spinner.kill()
        eventually(lambda: cpus_allowed() == {everywhere})
        limits.close()


def test_gvisor_is_ended_if_it_stays_over_its_memory(gvisor):
    gvisor._session._guest.machine.process.on_memory_pressure = lambda: None  # a guest that refuses
    result = gvisor.run_code("import time; big = b'x' * 300 * 2**20; time.sleep(50)")
    assert (result.status, result.state_lost) == ("out_of_memory", True)
    assert gvisor.run_code("1").ok
