"""The disk: files are not memory, they follow every copy, and they cost what was written."""

import pytest

from agent_sandbox import BackendUnavailableError, Sandbox, Store
from agent_sandbox._backends.capabilities import Capability
from agent_sandbox._backends.registry import backend_named
from agent_sandbox._cache.cache import disk_use

MIB = 1024 * 1024
FILL = """
import os
block = os.urandom(1 << 20)
for name in "abcd":
    with open(name, "wb") as file:
        for number in range({0} // 4):
            file.write(b"%8d" % number + block[8:])
"""
CHECK = """
def is_whole(name):
    with open(name, "rb") as file:
        return all(file.read(1 << 20) == b"%8d" % n + block[8:] for n in range({0} // 4))
all(map(is_whole, "abcd"))
"""


def taken_mb(sandbox):
    return sandbox._session.running_guest.machine.disk_bytes() // MIB


@pytest.mark.contract
def test_a_disk_larger_than_the_memory_works_or_is_refused(make_sandbox, backend):
    sandbox = make_sandbox(disk_mb=4096, timeout=600)
    if Capability.REAL_DISK not in backend_named(backend).capabilities:
        with pytest.raises(BackendUnavailableError, match="holds the writable folders in memory"):
            sandbox.exec("true")
        return
    written = sandbox.exec("dd if=/dev/zero of=big bs=1M count=280 status=none; stat -c %s big")
    assert written.stdout == f"{280 * MIB}\n"


@pytest.mark.slow
@pytest.mark.needs(Capability.SNAPSHOTS)
def test_2_gb_of_files_in_a_guest_of_512_mib(make_sandbox):
    sandbox = make_sandbox(memory_mb=512, timeout=800)
    assert sandbox.run_code("1").ok and taken_mb(sandbox) < 16
    assert sandbox.run_code(FILL.format(2048)).ok
    assert sandbox.run_code(CHECK.format(2048)).value == "True"
    assert 1500 < taken_mb(sandbox) < 2200


@pytest.mark.slow
@pytest.mark.contract
@pytest.mark.needs(Capability.SNAPSHOTS)
def test_a_copy_has_the_files_as_they_were_and_costs_what_was_written(make_sandbox):
    sandbox = make_sandbox(timeout=600)
    assert sandbox.run_code(FILL.format(8) + "os.sync()").ok
    with sandbox.fork() as fork:
        assert sandbox.exec("truncate -s 0 a; echo other > b; sync").ok
        assert fork.run_code(CHECK.format(8)).value == "True"
        assert 8 <= taken_mb(fork) < 32
    snapshot = sandbox._session.lifecycle._latest_snapshot.snapshot
    sizes = {path.name: path.stat().st_size for path in snapshot.folder.iterdir()}
    assert sum(sizes.values()) < (256 + 64) * MIB, sizes


@pytest.mark.slow
@pytest.mark.needs(Capability.SNAPSHOTS)
def test_checkpoints_and_saves_hold_the_disk_and_not_its_size(make_sandbox, backend, tmp_path):
    store = Store(tmp_path / "store")
    sandbox = make_sandbox(disk_mb=100_000, timeout=600, store=store)
    assert sandbox.run_code(FILL.format(8) + "os.sync()").ok
    checkpoint = sandbox.checkpoint()
    sandbox.save(tmp_path / "saved")
    assert sandbox.exec("rm a; echo other > b; sync").ok
    sandbox.restore(checkpoint)
    assert sandbox.run_code(CHECK.format(8)).value == "True"
    with Sandbox.load(tmp_path / "saved", backend=backend) as loaded:
        assert loaded.run_code(CHECK.format(8)).value == "True"
    assert store.conversations()[0].size_bytes < 64 * MIB
    assert sum(disk_use(tmp_path).values()) < 1024 * MIB


@pytest.mark.needs(Capability.SNAPSHOTS)
def test_the_guest_is_told_its_own_memory(shared):
    code = "import os; os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') >> 20"
    total_kb = shared.exec("awk '/MemTotal/ {print $2}' /proc/meminfo").stdout
    assert 180 < int(total_kb) // 1024 <= 256
    assert 180 < int(shared.run_code(code).value) <= 256
