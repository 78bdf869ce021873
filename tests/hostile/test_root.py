"""What the code can do once it is the guest's root. The host's limits still hold."""

import pytest

from agent_sandbox._backends.capabilities import Capability
from agent_sandbox._backends.gvisor import backend as gvisor
from agent_sandbox._bridge import run
from agent_sandbox._supervisor.messages import EnforceDiskLimit

pytestmark = [pytest.mark.needs(Capability.SNAPSHOTS), pytest.mark.slow]

ESCAPE = r"""
import ctypes, glob, os
libc = ctypes.CDLL(None)
os.mkdir("/way"); os.chroot("/way")
for _ in range(20): os.chdir("..")
os.chroot(".")
targets = ["/etc/passwd", *glob.glob("/run/sandbox/volumes/host/*/a.txt"), "/inputs/a.txt"]
for folder in ("/", "/inputs", "/run/sandbox/volumes/host"):
    libc.mount(b"", folder.encode(), b"", 32, None)
    libc.mount(b"", folder.encode(), b"", 32 | 4096, None)
for path in [*targets, "/dev/vda", "/dev/vdb"]:
    try:
        fd = os.open(path, os.O_WRONLY | os.O_TRUNC)
        os.write(fd, b"x" * 4096); os.fsync(fd)
    except OSError: pass
print("tried")
"""


@pytest.fixture
def rooted(unharmed_host, make_sandbox):
    return make_sandbox(allow_root=True, timeout=300, inputs={"a.txt": b"kept"})


def test_root_changes_neither_the_image_nor_the_inputs(rooted, make_sandbox):
    passwd = rooted.exec("cat /etc/passwd").stdout
    assert rooted.exec(["python", "-c", ESCAPE], user="root").stdout == "tried\n"
    assert (rooted._session.inputs.folder / "a.txt").read_bytes() == b"kept"
    assert make_sandbox(allow_root=True).exec("cat /etc/passwd").stdout == passwd


def test_a_file_system_of_roots_own_counts_as_memory(rooted):
    code = """if 1:
    import ctypes
    assert ctypes.CDLL(None).mount(b"none", b"/root", b"tmpfs", 0, b"size=1g") == 0
    with open("/root/big", "wb") as file:
        for _ in range(700): file.write(bytes(1 << 20))
    """
    result = rooted.exec(["python", "-c", code], user="root")
    assert result.status in ("out_of_memory", "lost"), result.text


@pytest.mark.only_on("gvisor")
def test_the_host_bounds_the_processes_of_root(rooted, monkeypatch):
    monkeypatch.setattr(gvisor, "MAX_PROCESSES_WITH_ROOT", 16)
    assert rooted.exec("sleep 0.3 & sleep 0.3; wait", user="root").ok
    result = rooted.exec("for n in {1..80}; do sleep 20 & done; sleep 10", user="root")
    assert result.status == "lost" and "too many processes" in result.error.message


def test_the_host_ends_a_guest_whose_disk_outgrows_its_size(rooted):
    assert rooted.exec("true").ok
    machine = rooted._session.running_guest.machine
    # The guest's kernel would stop at the real size, so the host is told of a smaller one.
    file = machine._disk_file() if hasattr(machine, "_disk_file") else machine._disk
    assert run(machine.process.enforce(EnforceDiskLimit(path=str(file), disk_mb=1)))
    result = rooted.exec("head -c 40M /dev/zero > /big; sync; sleep 20", user="root")
    assert result.status == "lost" and "more than its disk_mb" in result.error.message
