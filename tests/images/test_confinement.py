"""What a package's script can do while a Debian image is built."""

import os
import socket
import sys

import pytest

from agent_sandbox import ImageError
from agent_sandbox._backends import namespaces
from agent_sandbox._images import confinement
from agent_sandbox._images.confinement import run_confined
from agent_sandbox._images.scripts import program_behind
from agent_sandbox._images.tree import Tree, system_libraries
from agent_sandbox._provision.tools import ToolFailed, system_tool
from tests.backends import docker_seccomp

pytestmark = pytest.mark.guest


@pytest.fixture
def root(tmp_path):
    tree = Tree(tmp_path / "root", merged_usr=False)
    for name in ("bash", "chown", "id", "ls", "sleep"):
        program = program_behind(system_tool(name))
        tree.copy(program, f"/bin/{name}")
        tree.copy_libraries(system_libraries([program]))
    return tree.root


def run(root, script, **options):
    return run_confined(root, "/bin/bash", "-c", script, **options).decode()


def test_a_script_sees_no_file_process_or_variable_of_the_host(root, tmp_path, monkeypatch):
    monkeypatch.setenv("A_SECRET", "secret")
    (tmp_path / "outside").touch()
    assert run(root, "ls /..; ls /proc/1/root/").split() == sorted(os.listdir(root)) * 2
    assert run(root, f"test -e {tmp_path}/outside || echo absent") == "absent\n"
    assert run(root, "echo /proc/[0-9]* $HOSTNAME $A_SECRET") == "/proc/1 sandbox\n"


def test_a_script_is_root_inside_and_never_on_the_host(root):
    assert run(root, "id -u; : >/made; chown 42:42 /made && echo done") == "0\ndone\n"
    assert (root / "made").stat().st_uid == (os.geteuid() or 65534)
    status = run(root, 'echo "$(</proc/self/status)"')
    assert "CapBnd:\t000000008000001a\n" in status  # only capabilities over its own files
    assert "NoNewPrivs:\t1\n" in status
    assert " /proc proc ro," in run(root, 'echo "$(</proc/mounts)"')


def test_a_script_has_no_network_unless_it_is_given_one(root):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"exec 3<>/dev/tcp/127.0.0.1/{server.getsockname()[1]} && echo connected"
        assert run(root, connect, online=True) == "connected\n"
        with pytest.raises(ToolFailed, match="Network is unreachable"):
            run(root, connect)


def test_no_process_outlives_a_script(root):
    # The process holds the output open, so this would not return while it lived.
    assert run(root, "sleep 3600 & echo started") == "started\n"


def test_mount_points_that_a_script_replaced_with_links_lead_nowhere(root, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    for name in ("dev", "proc"):
        (root / name).symlink_to(outside)
    assert run(root, "test -c /dev/null && echo device") == "device\n"
    assert not list(outside.iterdir())


def test_where_namespaces_are_refused_nothing_runs(root, tmp_path, monkeypatch):
    # A process whose user has no id in its namespace may not make another namespace.
    monkeypatch.setattr(confinement, "_launcher", lambda: ["unshare", "--user"])
    with pytest.raises(
        ImageError, match=r"namespace, which this host refuses \(\w+: EPERM\).*doctor"
    ):
        run(root, ": >/ran")
    assert not (root / "ran").exists()


def test_a_script_runs_under_the_seccomp_profile_for_containers(root, monkeypatch):
    monkeypatch.setattr(confinement, "_launcher", lambda: [sys.executable, docker_seccomp.__file__])
    assert run(root, "echo $HOSTNAME") == "sandbox\n"


def test_the_copy_of_unshare_that_apparmor_allows_starts_it(root, tmp_path, monkeypatch):
    assert confinement._OWN_PROGRAMS == namespaces._OWN_PROGRAMS
    monkeypatch.setattr(confinement, "_OWN_PROGRAMS", tmp_path)
    own = tmp_path / namespaces._own_unshare_path().name
    own.write_text(f'#!/bin/sh\n: >{tmp_path}/used\nexec unshare "$@"\n')
    own.chmod(0o500)
    assert run(root, "id -u") == "0\n"
    assert (tmp_path / "used").exists()
