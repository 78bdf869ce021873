import pytest

from agent_sandbox import BackendUnavailableError, Policy, Sandbox
from agent_sandbox._warnings import past_warnings

COPY = "import shutil; shutil.copy('/usr/bin/ls', {0!r}); import os; os.chmod({0!r}, 0o755)"


@pytest.fixture(scope="module")
def restricted(small):
    policy = Policy(memory_mb=256, allow_programs=["ls", "git", "/usr/bin/cat"])
    with Sandbox(**small | {"policy": policy}, inputs={"program": "/bin/ls"}) as sandbox:
        yield sandbox


@pytest.mark.contract
def test_the_list_is_enforced_or_refused_at_the_start(make_sandbox, lacks):
    sandbox = make_sandbox(allow_programs=[])
    if "mounts" in lacks:
        with pytest.raises(
            BackendUnavailableError, match="cannot enforce the policy's allow_programs"
        ):
            sandbox.exec(["ls"])
    else:
        assert sandbox.exec(["ls"]).exit_code == 127


@pytest.mark.contract
@pytest.mark.needs("mounts")
def test_other_programs_are_not_there(restricted):
    assert restricted.exec("ls /usr/bin/ /usr/local/bin | cat").stdout.split() == [
        *("/usr/bin/:", "cat", "git", "git-receive-pack", "git-upload-archive", "git-upload-pack"),
        *("ls", "/usr/local/bin:"),
    ]
    for command in ("curl -V", ["/bin/bash", "-c", ":"], ["python", "-V"], ["/bin/sh"]):
        assert restricted.exec(command).exit_code == 127
    code = "import subprocess; subprocess.run(['/usr/bin/curl'])"
    assert restricted.run_code(code).error.name == "FileNotFoundError"


@pytest.mark.needs("mounts")
def test_an_allowed_program_keeps_its_own_helpers(restricted):
    assert "usage" in restricted.exec("git remote-http").stderr


@pytest.mark.needs("mounts")
def test_the_interpreters_still_run_and_restart(restricted):
    assert restricted.run_code("n=1; ls -d /tmp", language="bash").stdout == "/tmp\n"
    assert restricted.run_code("exit 3", language="bash").exit_code == 3
    assert restricted.run_code("echo $n", language="bash").stdout == "1\n"
    assert restricted.run_code("import os; os._exit(1)").state_lost
    assert restricted.run_code("import json, ssl; 6 * 7").value == "42"


@pytest.mark.needs("mounts")
@pytest.mark.contract
def test_nothing_that_is_written_or_given_can_be_run(restricted):
    warned = any("holds only in part" in message for message in past_warnings())
    old_gvisor = warned and restricted.isolation == "userspace-kernel"
    places = ["/workspace/x", "/outputs/x", "/tmp/x", "/dev/shm/x", "/run/sandbox/python.state"]
    for place in places:
        assert restricted.run_code(COPY.format(place)).ok
    for place in (*places, "/inputs/program"):
        assert restricted.exec([place]).exit_code == 126
        by_the_loader = restricted.exec(f"/lib*/ld-linux*.so.[0-9] {place} -d /")
        assert ("failed to map" in by_the_loader.stderr) != old_gvisor


@pytest.mark.needs("mounts")
@pytest.mark.contract
def test_the_code_cannot_mount_its_way_out(restricted):
    # In a child, since a process with threads is refused for that reason alone.
    code = """
import ctypes, os
if not (child := os.fork()): os._exit(ctypes.CDLL(None).unshare(0x10020000) == 0)
os.waitpid(child, 0)[1]"""
    assert restricted.run_code(code).value == "0"
