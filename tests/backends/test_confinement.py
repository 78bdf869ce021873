"""What confines a guest from outside, with root and without."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from agent_sandbox import Image, Policy, Sandbox
from agent_sandbox._supervisor import procfs
from agent_sandbox._supervisor.limits import KernelLimits
from tests.images.samples import TAKEN_OVER

SPIN = "while :; do :; done"


@pytest.fixture
def without_root(monkeypatch):
    """Starts guests as for an ordinary user, whoever runs the tests."""
    monkeypatch.setattr("agent_sandbox._backends.host.is_real_root", lambda: False)
    monkeypatch.setattr("agent_sandbox._templates.selection._templates", {})


@pytest.fixture
def gvisor():
    with Sandbox(Policy(memory_mb=256), image=Image.minimal(), backend="gvisor") as sandbox:
        yield sandbox


@pytest.mark.contract
@pytest.mark.only_on("firecracker", "gvisor")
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


@pytest.mark.slow
@pytest.mark.contract
@pytest.mark.only_on("firecracker", "gvisor")
def test_a_guests_root_cannot_change_an_input_or_the_image(backend, tmp_path):
    original = tmp_path / "a"
    original.write_text("kept ")
    policy = Policy(memory_mb=256)
    with Sandbox(policy, image=TAKEN_OVER, backend=backend, inputs=[original]) as sandbox:
        assert sandbox.exec("cat /tmp/tried /inputs/a /etc/hostname").stdout == "xxkept sandbox\n"
    assert original.read_text() == "kept "


@pytest.mark.parametrize("as_user", [False, True])
@pytest.mark.guest
def test_nor_can_it_on_gvisor_with_or_without_root(request, as_user, tmp_path):
    if as_user:
        request.getfixturevalue("without_root")
    test_a_guests_root_cannot_change_an_input_or_the_image("gvisor", tmp_path)


@pytest.mark.slow
def test_an_input_may_be_four_times_the_memory(make_sandbox, tmp_path):
    block = os.urandom(2**20)
    with (tmp_path / "big").open("wb") as file:
        for number in range(0, 2048, 3):  # Even without the holes, this exceeds the memory.
            file.seek(number * 2**20)
            file.write(block)
        file.truncate(2**31)
    sandbox = make_sandbox(image=Image(), inputs=[tmp_path / "big"], timeout=800)
    result = sandbox.run_code("""
with open("/inputs/big", "rb", buffering=0) as file:
    ends = [piece[-8:] for piece in iter(lambda: file.read(2**20), b"")]
len(ends), {end.hex() for end in ends[::3]}""")
    (tmp_path / "big").unlink()
    assert result.text == repr((2048, {block[-8:].hex()}))


@pytest.mark.slow
def test_gvisor_is_pinned_to_its_cpus_while_it_tries_to_use_more(running_guests, eventually):
    before = set(running_guests())
    everywhere = len(os.sched_getaffinity(0))
    # The policy's own limit is out of reach, so that the one under test acts alone.
    policy = Policy(memory_mb=256, cpus=min(everywhere, 32))
    with Sandbox(policy, image=Image.minimal(), backend="gvisor") as sandbox:
        (vmm,) = set(running_guests()) - before
        # A clock that runs slow makes the guest greedy even on a host too busy to give it two CPUs.
        asked = SimpleNamespace(
            memory_file="runsc-memory", memory_mb=256, cpus=1, max_processes=None
        )
        limits = KernelLimits(vmm, asked, now=time.monotonic() / 10)

        def cpus_allowed():
            limits.slow_tick(time.monotonic() / 10)
            return {len(os.sched_getaffinity(pid)) for pid in procfs.family(vmm)}

        assert cpus_allowed() == {everywhere} != {1}
        spinner = sandbox.spawn(SPIN)
        eventually(lambda: cpus_allowed() == {1})
        spinner.kill()
        eventually(lambda: cpus_allowed() == {everywhere})
        limits.close()


@pytest.mark.slow
def test_gvisor_is_ended_if_it_stays_over_its_memory(gvisor):
    # As if the guest ignored each warning.
    gvisor._session.running_guest.machine.process.on_memory_pressure = lambda: None
    result = gvisor.run_code("import time; big = b'x' * 300 * 2**20; time.sleep(50)")
    assert (result.status, result.state_lost) == ("out_of_memory", True)
    assert gvisor.run_code("1").ok
