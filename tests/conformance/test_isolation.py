import ast
import os
import platform
import socket
import subprocess
import time
from pathlib import Path

import pytest

from agent_sandbox import BackendUnavailableError
from agent_sandbox._supervisor import procfs

pytestmark = pytest.mark.contract


@pytest.fixture
def isolation(backend):
    pods_use_gvisor = os.environ.get("AGENT_SANDBOX_KUBERNETES_RUNTIME_CLASS") == "gvisor"
    return {
        "firecracker": "microvm",
        "gvisor": "userspace-kernel",
        "bubblewrap": "shared-kernel",
        "container": "shared-kernel",
        "ray": "userspace-kernel",  # the test cluster's nodes use gVisor
        "kubernetes": "userspace-kernel" if pods_use_gvisor else "shared-kernel",
    }[backend]


def test_a_sandbox_says_which_isolation_it_has(shared, backend, isolation):
    assert (shared.backend, shared.isolation) == (backend, isolation)


def test_the_guest_has_another_kernel_than_the_host_unless_it_says_that_it_shares_it(
    shared, request
):
    hosts = (platform.release(), platform.version())
    if shared.backend == "kubernetes":
        node = request.getfixturevalue("kubernetes")
        hosts = (node.on_node("uname -r"), node.on_node("uname -v"))
    guest = shared.run_code("import os; os.uname().release, os.uname().version").value
    is_the_hosts = ast.literal_eval(guest) == hosts
    assert is_the_hosts == (shared.isolation == "shared-kernel")


def test_the_guest_sees_none_of_the_hosts_files(shared, tmp_path):
    (secret := tmp_path / "secret").write_text("x")
    paths = [str(secret), __file__, str(Path.home()), "/etc/shadow", "/etc/apt", "/home"]
    assert shared.run_code(f"import os; [p for p in {paths} if os.path.exists(p)]").value == "[]"
    assert shared.exec("cut -d: -f1 /etc/passwd").stdout == "root\nagent\n"


def test_the_guest_gets_only_the_environment_that_is_passed(make_sandbox, monkeypatch):
    monkeypatch.setenv("HOST_ONLY", "from-the-host")
    sandbox = make_sandbox(env={"GIVEN": "é 1"})
    everything = sandbox.exec("env; cat /proc/*/environ /proc/cmdline 2>/dev/null").stdout
    assert "from-the-host" not in everything
    assert "GIVEN=é 1" in everything
    assert sandbox.run_code("import os; os.environ['GIVEN']").value == "'é 1'"


def test_the_guest_sees_none_of_the_hosts_processes(shared):
    with subprocess.Popen(["sleep", "86399"]) as marker:
        try:
            commands = shared.exec("cat /proc/[0-9]*/cmdline").stdout
        finally:
            marker.kill()
    assert "sandbox-init" in commands
    assert "86399" not in commands


@pytest.mark.only_on("firecracker", "gvisor", "bubblewrap", "container", "ray")
def test_the_guest_has_no_network_card_and_no_route_out(shared):
    names = "[line.split(':')[0].strip() for line in open('/proc/net/dev') if ':' in line]"
    assert shared.run_code(names).value == "['lo']"
    routes = "[r for r in open('/proc/net/route').read().splitlines()[1:] if r[:2] != 'lo']"
    assert shared.run_code(routes).value == "[]"


def test_the_guests_loopback_is_not_the_hosts(shared):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        result = shared.run_code(f"import socket; socket.create_connection(('127.0.0.1', {port}))")
    assert result.error.name == "ConnectionRefusedError"


def test_code_is_unprivileged_on_a_read_only_root(shared, backend, spawner_of):
    if backend == "gvisor":
        spawner_of(shared)
    user_id, name = shared.exec("id -u; id -un").stdout.split()
    assert name == "agent"
    assert int(user_id) > 1000 if backend == "kubernetes" else user_id == "1000"
    assert shared.run_code("import os; os.getresuid()").value == repr((int(user_id),) * 3)
    assert shared.run_code("open('/usr/local/bin/x', 'w')").error.name in (
        "OSError",
        "PermissionError",
    )
    assert shared.exec("awk '$2 == \"/\" {print $4}' /proc/mounts").stdout.startswith("ro")


def test_code_can_neither_end_nor_look_into_the_guest_program(shared):
    shared.run_code("still = 'here'")
    shared.exec("for name in INT TERM STOP KILL; do kill -$name 1; done")
    assert shared.run_code("still").value == "'here'"
    for path in ("/proc/1/mem", "/proc/1/fd/0"):
        assert not shared.run_code(f"open({path!r}, 'rb').close()").ok


def test_two_sandboxes_share_neither_state_nor_randomness(make_sandbox):
    first, second = make_sandbox(), make_sandbox()
    draw = "import os, random, uuid; random.random(), os.urandom(8), uuid.uuid4().hex"
    draws = [ast.literal_eval(sandbox.run_code(draw).value) for sandbox in (first, second)]
    assert all(ours != theirs for ours, theirs in zip(*draws, strict=True))
    first.run_code("x = 1; open('mine', 'w')")
    assert second.run_code("x").error.name == "NameError"
    assert second.files.list() == []


def test_a_restored_guest_has_the_hosts_time(sandbox):
    sandbox.run_code("import time")
    before = time.time()
    guest = float(sandbox.run_code("time.time()").value)
    assert before - 2 <= guest <= time.time() + 2


def test_a_policy_can_refuse_weaker_isolation(make_sandbox, isolation):
    sandbox = make_sandbox(min_isolation="microvm")
    if isolation == "microvm":
        assert sandbox.isolation == "microvm"
    else:
        with pytest.raises(BackendUnavailableError, match="min_isolation"):
            sandbox.run_code("1")


def test_what_runs_on_the_hosts_kernel_is_confined(make_sandbox, running_guests, isolation):
    before = set(running_guests())
    make_sandbox().run_code("1")
    family = [pid for vmm in set(running_guests()) - before for pid in procfs.family(vmm)]
    names = {pid: Path(f"/proc/{pid}/cmdline").read_bytes() for pid in family}
    if isolation == "shared-kernel":  # the guest program and its interpreter
        programs, count, hosts_file = (b"/usr/local/bin/python",), 2, __file__
    else:
        programs, count, hosts_file = (b"/firecracker", b"runsc-sandbox"), 1, "/usr"
    confined = [pid for pid, name in names.items() if name.startswith(programs)]
    assert len(confined) == count
    for pid in confined:
        assert "Seccomp:\t2" in Path(f"/proc/{pid}/status").read_text()
        assert not Path(f"/proc/{pid}/root{hosts_file}").exists()
        assert os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net")
        assert "\nUid:\t0\t" not in Path(f"/proc/{pid}/status").read_text()
