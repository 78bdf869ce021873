"""Sandboxes on a real cluster: a head and two nodes, with more where a test adds them."""

import subprocess
import sys
from pathlib import Path

import pytest

from agent_sandbox import BackendUnavailableError, Image
from agent_sandbox._backends.gvisor.binary import find_runsc
from agent_sandbox._supervisor import procfs

pytestmark = pytest.mark.only_on("ray")

CALLER = """
import os, sys, time
from agent_sandbox import Image, Policy, Sandbox
from agent_sandbox._ray import actor
forks = sys.argv[1] == "True"
if forks:
    actor._LEASE_SECONDS = 8
sandbox = Sandbox(Policy(memory_mb=256), image=Image.minimal(), backend="ray", inputs={"a": b"a"})
sandbox.spawn("sleep 600")
if forks and os.fork() == 0:  # The child keeps Ray's connections open.
    sys.stdin.read()
    os._exit(0)
print(sandbox._session.inputs.folder, flush=True)
time.sleep(600)
"""


def free(kind):
    import ray

    return ray.available_resources().get(kind, 0)


def total(kind):
    import ray

    return ray.cluster_resources()[kind]


@pytest.fixture
def add_node(cluster, eventually):
    """Adds nodes that go with the test. With more than 16 CPUs, only they fit such a sandbox."""
    added = []
    before = total("CPU")

    def add(**settings):
        added.append(cluster.add_node(**settings))
        return added[-1]

    yield add
    for node in added:
        cluster.kill_node(node)
    eventually(lambda: total("CPU") == before)


def test_a_sandbox_takes_its_cpus_and_memory_from_a_node_until_it_is_closed(sandbox, eventually):
    def taken():
        return total("CPU") - free("CPU"), (total("memory") - free("memory")) / 2**20

    sandbox.run_code("1")
    eventually(lambda: taken() == (1, 256))
    sandbox.close()
    eventually(lambda: taken() == (0, 0))


def test_a_sandbox_that_no_node_could_hold_is_refused_at_once(make_sandbox):
    with pytest.raises(BackendUnavailableError, match="no node has 17 CPU and 256 MiB"):
        make_sandbox(cpus=17).run_code("1")


def test_a_wait_for_capacity_ends(make_sandbox, monkeypatch):
    monkeypatch.setenv("AGENT_SANDBOX_RAY_WAIT", "1")
    with pytest.raises(
        BackendUnavailableError, match="no node had 17 CPU and 256 MiB free within 1 s"
    ):
        make_sandbox(cpus=17).run_code("1")


def test_a_node_builds_the_image_from_what_is_sent_and_one_that_cannot_is_passed_over(
    make_sandbox, add_node, cluster, running_guests, tmp_path
):
    (tmp_path / "kit").mkdir()
    (tmp_path / "kit/data").write_text("travelled ")
    (tmp_path / "kit/link").symlink_to(tmp_path / "kit/data")
    image = Image([], files={"/opt/kit": tmp_path / "kit"})
    sandbox = make_sandbox(cpus=17, memory_mb=256, image=image, inputs={"a/b": b"too"})
    add_node(cpus=32, RUNSC=tmp_path / "gone")
    with pytest.raises(BackendUnavailableError, match=r"(?s)every node.*gone, which is not a file"):
        sandbox.run_code("1")
    (tmp_path / "kit").rename(tmp_path / "out-of-the-nodes-sight")
    able = add_node(cpus=17, RUNSC=find_runsc().path, HOME=tmp_path / "cache")
    before = set(running_guests())
    assert sandbox.exec("cat /opt/kit/link /inputs/a/b").stdout == "travelled too"
    assert [cluster.node_of(vmm) for vmm in set(running_guests()) - before] == [able]


def test_the_caller_is_told_when_a_node_falls_back_to_gvisor(
    make_sandbox, add_node, tmp_path, caplog
):
    add_node(cpus=17, BACKEND="auto", FIRECRACKER=tmp_path / "gone")
    assert make_sandbox(cpus=17).isolation == "userspace-kernel"
    assert "On a Ray node: Using gVisor (userspace-kernel). Firecracker cannot" in caplog.text


def test_a_node_that_dies_gives_lost_and_the_next_call_lands_on_another(
    make_sandbox, cluster, running_guests
):
    before = set(running_guests())
    sandbox = make_sandbox(inputs={"a": b"again"})

    def its_node():
        (vmm,) = set(running_guests()) - before
        return cluster.node_of(vmm)

    sandbox.run_code("import time")
    first = its_node()
    try:
        result = sandbox.run_code(
            "print(end='.'); time.sleep(50)", on_output=lambda _: cluster.kill_node(first)
        )
        assert (result.status, result.state_lost) == ("lost", True)
        assert sandbox.exec("cat /inputs/a").stdout == "again"
        assert its_node() != first
    finally:
        cluster.add_node()


@pytest.mark.parametrize("forks", [False, True])
def test_a_caller_that_is_killed_leaves_nothing(backend, running_guests, eventually, forks):
    before = set(running_guests())
    with subprocess.Popen(
        [sys.executable, "-c", CALLER, str(forks)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as caller:
        try:
            staged = Path(caller.stdout.readline().strip())
            (vmm,) = set(running_guests()) - before
            family = procfs.family(vmm)
            on_the_node = Path(f"/proc/{vmm}/cwd").readlink()
            assert (staged / "a").exists() and (on_the_node / "inputs/0/a").exists()
        finally:
            caller.kill()
        left = [staged, on_the_node.parent, *(Path(f"/proc/{pid}") for pid in family)]
        eventually(lambda: not any(path.exists() for path in left))
        eventually(lambda: free("CPU") == total("CPU"))


def test_a_caller_that_stops_reading_holds_the_guest_up(sandbox):
    process = sandbox.spawn("head -c 30M /dev/zero; touch done")
    assert process.stdout.read(1)
    assert sandbox.exec("sleep 2; ls").stdout == ""
    assert sum(map(len, iter(lambda: process.stdout.read(2**20), b""))) == 30 * 2**20 - 1
    assert (process.wait(), sandbox.files.list()) == (0, ["done"])
