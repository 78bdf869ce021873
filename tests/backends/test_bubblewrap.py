"""What confines a guest that shares the host's kernel."""

import os
import shutil
import subprocess
import sys
import tempfile

import pytest

from agent_sandbox import BackendUnavailableError, Image, Policy, Pool

pytestmark = pytest.mark.only_on("bubblewrap")

AS_A_USER = """
import os
from agent_sandbox import Image, Policy, Sandbox
assert os.getuid() != 0
policy = Policy(memory_mb=256, disk_mb=8, max_processes=8)
with Sandbox(policy, image=Image.minimal(), backend="bubblewrap", inputs={"a": b"in"}) as sandbox:
    print(sandbox.exec("cat /inputs/a; nproc; head -c 9M /dev/zero >big; stat -c %s big").stdout, end="")
    print(sandbox.run_code("import socket; socket.create_server(('127.9.9.9', 443)).close()").status)
    print(sandbox.run_code("import time; big = b'x' * 300 * 2**20; time.sleep(20)").status)
    print(sandbox.run_code("import subprocess; [subprocess.Popen(['sleep', '9']) for _ in range(9)]").error.name)
"""


@pytest.mark.parametrize(
    ("attempt", "refusal"),
    [
        ("libc.unshare(0x10000000) and fail()", "Operation not permitted"),
        ("os.sched_setaffinity(0, range(os.cpu_count()))", "Operation not permitted"),
        ("os.memfd_create('uncounted')", "Function not implemented"),
        ("libc.semget(0, 1, 0o600) < 0 and fail()", "Function not implemented"),
        ("socket.socket(socket.AF_PACKET, socket.SOCK_RAW)", "Address family not supported"),
        # Only Landlock forbids this one.
        ("open('/proc/self/comm', 'w')", "Permission denied"),
    ],
)
def test_the_ways_around_its_limits_are_closed(sandbox, attempt, refusal):
    sandbox.run_code(
        "import ctypes, os, socket\nlibc = ctypes.CDLL(None, use_errno=True)\n"
        "def fail(): raise OSError(os.strerror(ctypes.get_errno()))"
    )
    assert refusal in sandbox.run_code(attempt).text


def test_files_count_towards_its_memory(sandbox):
    hold = "import time; big = b'x' * 150 * 2**20; time.sleep({}); del big"
    assert sandbox.run_code(hold.format(0.5)).ok
    assert sandbox.exec("head -c 120M /dev/zero >file").ok
    assert sandbox.run_code(hold.format(20)).status == "out_of_memory"


def test_memory_that_forked_processes_share_counts_once(sandbox):
    code = """
import multiprocessing, time
big = b'x' * 120 * 2**20
with multiprocessing.Pool(4) as workers: print(workers.map(time.sleep, [1] * 4))"""
    result = sandbox.run_code(code, timeout=20)
    assert (result.status, result.notes) == ("ok", [])


def test_a_root_whose_processes_nothing_would_count_is_refused(sandbox, monkeypatch):
    monkeypatch.setattr("agent_sandbox._backends.host.is_real_root", lambda: False)
    monkeypatch.setattr("agent_sandbox._templates.selection._templates", {})
    with open("/proc/self/uid_map") as ids:
        is_the_hosts_root = os.getuid() == 0 and ids.read().split()[:2] == ["0", "0"]
    if is_the_hosts_root:
        with pytest.raises(BackendUnavailableError, match="max_processes would not hold"):
            sandbox.run_code("1")
    else:
        assert sandbox.run_code("1").ok


def test_a_kernel_that_would_miscount_processes_is_refused(make_sandbox, monkeypatch):
    monkeypatch.setattr("platform.release", lambda: "5.10.0-30-amd64")
    with pytest.raises(BackendUnavailableError, match="cannot enforce the policy's max_processes"):
        make_sandbox(max_processes=17).run_code("1")


def test_a_warm_guest_goes_only_to_a_policy_with_its_limits(backend, running_guests):
    image = {"image": Image.minimal(), "backend": backend}
    before = set(running_guests())
    with Pool(warm=1) as pool:
        pool.prewarm(Policy(memory_mb=256, disk_mb=8), **image)
        (warm_guest,) = set(running_guests()) - before
        for disk_mb, gets_warm_guest in ((16, False), (8, True)):
            with pool.acquire(Policy(memory_mb=256, disk_mb=disk_mb), **image) as sandbox:
                assert sandbox.exec("df -m --output=size .").stdout.split()[1] == str(disk_mb)
            assert (warm_guest not in running_guests()) == gets_warm_guest


@pytest.mark.slow
def test_every_limit_holds_for_an_ordinary_user(backend):
    home = tempfile.mkdtemp()
    become = []
    if os.getuid() == 0:
        os.chown(home, 65534, 65534)
        # It may read this checkout and this Python, which are root's, until it enters a namespace.
        reading = ("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")
        become = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", *reading]
    try:
        done = subprocess.run(
            [*become, sys.executable, "-c", AS_A_USER],
            env=os.environ | {"AGENT_SANDBOX_HOME": home},
            capture_output=True,
            text=True,
        )
    finally:
        shutil.rmtree(home)
    expected = ["in1", str(8 * 2**20), "ok", "out_of_memory", "BlockingIOError"]
    assert done.stdout.split() == expected, done.stderr
