"""`allow_root`: the guest's root can change its own system, and nothing else."""

import pytest
from pydantic import ValidationError

from agent_sandbox import (
    Allow,
    BackendUnavailableError,
    DeniedError,
    InvalidArgumentError,
    Policy,
    Sandbox,
)
from agent_sandbox._backends.capabilities import Capability
from agent_sandbox._backends.registry import backend_named

needs_root = pytest.mark.needs(Capability.ROOT)


@pytest.fixture
def rooted(make_sandbox):
    return make_sandbox(allow_root=True, timeout=300)


@pytest.mark.contract
@pytest.mark.slow
def test_root_changes_a_system_that_no_other_sandbox_sees(make_sandbox, backend):
    sandbox = make_sandbox(allow_root=True, timeout=300, inputs={"a.txt": b"kept"})
    if Capability.ROOT not in backend_named(backend).capabilities:
        with pytest.raises(BackendUnavailableError, match="allow_root"):
            sandbox.exec("true")
        return
    assert sandbox.exec("id -un; touch /etc/mine").stdout == "agent\n"
    changed = sandbox.exec("echo hi | sudo tee /etc/mine; sudo rm /usr/bin/tac; sudo id -un")
    assert changed.stdout == "hi\nroot\n"
    tried = sandbox.exec("id -un; : > /inputs/a.txt; cat /inputs/a.txt /etc/mine", user="root")
    assert tried.stdout == "root\nkepthi\n"
    other = make_sandbox(allow_root=True).exec("ls /etc/mine /usr/bin/tac")
    assert other.stdout == "/usr/bin/tac\n"


@needs_root
@pytest.mark.slow
def test_sudo_behaves_as_scripts_expect(rooted, sleepers):
    script = """
    sudo sh -c 'exit 3'; echo $?
    sudo nowhere 2>&1; echo $?
    cd /tmp; sudo -E -n A=1 B='x y' sh -c 'echo $A $B $PWD $HOME'
    sudo -u agent id -un
    sudo -u nobody-here id 2>&1
    sudo -v && sudo -i echo login
    sudo sleep 500 & sleep 5; kill $!; wait $!; echo $?
    """
    assert rooted.exec(script).stdout.splitlines() == [
        "3",
        "sudo: nowhere: No such file or directory",
        "127",
        "1 x y /tmp /root",
        "agent",
        "sudo: unknown user nobody-here",
        "login",
        "143",
    ]
    assert rooted.exec("sudo sleep 500", timeout=5).status == "timeout"
    process = rooted.spawn("id -un; sleep 500", user="root")
    assert process.stdout.readline() == b"root\n"
    process.kill()
    assert sleepers(rooted) == []


@pytest.mark.needs(Capability.ROOT, Capability.SNAPSHOTS)
@pytest.mark.slow
def test_a_copy_keeps_the_system_and_a_save_grants_no_root(rooted, backend, tmp_path):
    assert rooted.exec("echo mine > /etc/mine; touch /workspace/a", user="root").ok
    with rooted.fork() as fork:
        assert fork.exec("sudo cat /etc/mine").stdout == "mine\n"
    rooted.save(tmp_path / "saved")
    with pytest.raises(InvalidArgumentError, match="allow_root=True"):
        Sandbox.load(tmp_path / "saved", backend=backend)
    with Sandbox.load(tmp_path / "saved", Policy(allow_root=True), backend=backend) as loaded:
        assert loaded.exec("sudo cat /etc/mine").stdout == "mine\n"
    with Sandbox.load(tmp_path / "saved", files_only=True, backend=backend) as loaded:
        assert loaded.exec("ls; sudo true").stdout == "a\n"
        assert loaded.exec("sudo true").exit_code == 127


@needs_root
@pytest.mark.slow
def test_disk_mb_bounds_what_root_writes_anywhere(make_sandbox):
    sandbox = make_sandbox(allow_root=True, disk_mb=8, timeout=300)
    script = "head -c 5M /dev/zero > /opt.bin && echo first; head -c 5M /dev/zero > /tmp/b"
    result = sandbox.exec(script, user="root")
    assert result.stdout == "first\n" and "No space left" in result.stderr


def test_without_allow_root_there_is_no_root(shared):
    with pytest.raises(DeniedError, match="allow_root=True"):
        shared.exec("id", user="root")
    with pytest.raises(DeniedError, match="allow_root=True"):
        shared.spawn("id", user="root")
    with pytest.raises(InvalidArgumentError, match='"agent" or "root"'):
        shared.exec("id", user="www")
    assert shared.exec("id -un", user="agent").stdout == "agent\n"
    assert shared.exec("ls /run/sandbox/sudo || sudo true").exit_code == 127


@needs_root
@pytest.mark.slow
def test_the_gate_sees_that_a_command_is_roots(make_sandbox):
    seen = []
    sandbox = make_sandbox(allow_root=True, gate=lambda asked: seen.append(asked.code) or Allow())
    sandbox.exec("id -u", user="root")
    assert seen == ["sudo bash -c 'id -u'"]


@pytest.mark.parametrize("limit", [{"max_processes": 256}, {"allow_programs": []}])
def test_a_limit_that_root_could_lift_is_refused_beside_it(limit):
    with pytest.raises(ValidationError, match=f"{next(iter(limit))} cannot hold beside allow_root"):
        Policy(allow_root=True, **limit)


@needs_root
@pytest.mark.slow
def test_changes_include_a_file_that_only_root_can_read(make_sandbox, tmp_path):
    (tmp_path / "project").mkdir()
    sandbox = make_sandbox(allow_root=True, workspace=tmp_path / "project")
    assert sandbox.exec("umask 77; mkdir d; echo a > d/a", user="root").ok
    assert sandbox.changes().files == [("d/a", "added")]
