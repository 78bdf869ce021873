"""The hosts that users have, imitated: each is told the true cause, with a remedy that works."""

import os
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from agent_sandbox import BackendUnavailableError, Image
from agent_sandbox._backends import host, namespaces
from agent_sandbox._backends.firecracker.backend import BACKEND as FIRECRACKER
from agent_sandbox._backends.gvisor import backend as gvisor
from agent_sandbox._backends.gvisor.binary import find_runsc
from tests.backends import docker_seccomp
from tests.backends.test_faults import attempt, in_namespaces

# What util-linux says at each step that can be refused.
FILTERED = "unshare: unshare failed: Operation not permitted"
NO_CAPABILITIES = "unshare: write failed /proc/self/uid_map: Operation not permitted"
NO_MOUNTS = "unshare: cannot change root filesystem propagation: Permission denied"
UBUNTU = {"sys/kernel/apparmor_restrict_unprivileged_userns": "1\n"}
SECCOMP = {"self/status": "Seccomp:\t2\n"}
DOCKER = SECCOMP | {"self/attr/current": "docker-default (enforce)\n"}
# Runs its arguments under a filter that refuses `unshare`, as Docker's default profile does.
LIKE_DOCKER = """
import ctypes, os, platform, struct, sys
number = {"x86_64": 272, "aarch64": 97}[platform.machine()]
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == 0
assert prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(code))) == 0
os.execve(sys.argv[1], sys.argv[1:], os.environ | {"container": "docker"})
"""


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def blocked_host(tmp_path, monkeypatch):
    """Gives the system's `unshare` an error, and /proc its files. Returns what a user is told."""

    def imitate(error, proc, *, in_container=False):
        unshare = script(tmp_path / "unshare", f"echo '{error}' >&2; exit 1")
        for name, text in proc.items():
            (tmp_path / "proc" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "proc" / name).write_text(text)
        monkeypatch.setattr(namespaces, "system_tool", lambda _: unshare)
        monkeypatch.setattr(namespaces, "_PROC", tmp_path / "proc")
        monkeypatch.setattr(namespaces, "_OWN_PROGRAMS", tmp_path / "libexec")
        monkeypatch.setattr(host, "is_in_container", lambda: in_container)
        return namespaces.user_namespace_problem()

    return imitate


@pytest.fixture
def paste():
    """Pastes a message's command into a shell whose `sudo` only lists what it is asked to do."""

    def run(message):
        (command,) = re.findall("`(.*?)`", message)
        sudo = 'sudo() { echo "$*"; [ "$1" != tee ] || cat; }'
        argv = ["sh", "-c", f"{sudo}; {command}"]
        return subprocess.run(argv, capture_output=True, text=True, check=True).stdout.splitlines()

    return run


def test_ubuntu_is_given_a_lasting_profile_for_a_program_of_one_user(blocked_host, paste, tmp_path):
    problem = blocked_host(NO_CAPABILITIES, UBUNTU)
    assert "AppArmor blocks them" in problem
    uid = os.geteuid()
    copy, file = tmp_path / f"libexec/unshare-{uid}", f"/etc/apparmor.d/agent-sandbox-{uid}"
    assert paste(problem) == [
        f"install -D -o {uid} -m 500 {tmp_path}/unshare {copy}",
        f"tee {file}",
        f"abi <abi/4.0>, profile agent-sandbox-{uid} {copy} flags=(unconfined) {{ userns, }}",
        f"apparmor_parser -r {file}",
    ]


@pytest.mark.contract
@pytest.mark.only_on("firecracker", "gvisor", "bubblewrap")
def test_the_program_with_that_profile_starts_the_guest(
    blocked_host, make_sandbox, backend, monkeypatch, tmp_path
):
    real = namespaces.unshare()
    assert blocked_host(NO_CAPABILITIES, UBUNTU)
    log = tmp_path / "log"
    script(tmp_path / f"libexec/unshare-{os.geteuid()}", f'echo "$*" >>{log}; exec {real} "$@"')
    # Root stays root on bubblewrap, which refuses one that cannot become another user.
    if backend != "bubblewrap":
        monkeypatch.setattr(host, "is_real_root", lambda: False)
    monkeypatch.setattr("agent_sandbox._templates.selection._templates", {})
    assert make_sandbox().run_code("6 * 7").value == "42"
    assert re.search("--api-sock|--platform=systrap|--seccomp", log.read_text())


OUR_FILTER = "seccomp=docker/seccomp.json"
OUR_PROFILE = "apparmor=agent-sandbox-container"


@pytest.mark.parametrize(
    ("error", "proc", "cause", "options"),
    [
        (FILTERED, SECCOMP, "the container's seccomp", [OUR_FILTER]),
        (FILTERED, DOCKER, "the container's seccomp", [OUR_FILTER, "apparmor=unconfined"]),
        (FILTERED, DOCKER | UBUNTU, "the container's seccomp", [OUR_FILTER, OUR_PROFILE]),
        (NO_MOUNTS, DOCKER, "the AppArmor profile docker-default", ["apparmor=unconfined"]),
        (NO_CAPABILITIES, SECCOMP | UBUNTU, "the host's AppArmor", [OUR_PROFILE]),
        (FILTERED, {}, f"they are blocked ({FILTERED})", []),
    ],
)
def test_a_container_is_told_what_blocks_it_even_on_ubuntu(
    blocked_host, error, proc, cause, options
):
    problem = blocked_host(error, proc, in_container=True)
    assert problem.startswith(f"it needs user namespaces, and {cause}")
    assert re.findall(r"--security-opt ([^ `]+)", problem) == options
    assert ("profile agent-sandbox-container flags" in problem) == (OUR_PROFILE in options)
    assert problem.endswith("docs/hosts.md#in-a-container.")


def test_a_service_with_a_filter_is_not_taken_for_a_container(blocked_host):
    assert "RestrictNamespaces" in blocked_host(FILTERED, SECCOMP | UBUNTU)


def test_a_sysctl_is_changed_for_good(blocked_host, paste):
    problem = blocked_host(FILTERED, SECCOMP | {"sys/kernel/unprivileged_userns_clone": "0\n"})
    file = "/etc/sysctl.d/99-kernel.unprivileged_userns_clone.conf"
    setting = "kernel.unprivileged_userns_clone=1"
    assert paste(problem) == [f"tee {file}", setting, f"sysctl -p {file}"]


def test_a_real_filter_like_dockers_is_named():
    output = attempt("gvisor", sys.executable, "-c", LIKE_DOCKER).stdout
    assert "gVisor cannot start: it needs user namespaces, and the container's seccomp" in output


def test_a_really_masked_proc_is_named_for_a_gvisor_that_minds(tmp_path):
    old = script(tmp_path / "runsc", "echo runsc version release-20241028.0")
    masked = in_namespaces("mount --bind /dev/null /proc/uptime && export container=docker")
    output = attempt("gvisor", *masked, RUNSC=old).stdout
    assert "parts of /proc are masked, such as /proc/" in output
    assert "docs/hosts.md#in-a-container. Or use gVisor 20260622.0" in output


@pytest.mark.slow
@pytest.mark.guest
def test_the_gvisor_in_use_starts_under_a_masked_proc():
    masked = in_namespaces("mount --bind /dev/null /proc/uptime")
    assert attempt("gvisor", *masked).stdout.startswith("userspace-kernel 42")


@pytest.mark.guest
def test_the_gvisor_in_use_starts_under_the_seccomp_profile_for_containers():
    wrapper = (*in_namespaces("true"), sys.executable, docker_seccomp.__file__)
    assert attempt("gvisor", *wrapper).stdout.startswith("userspace-kernel 42")


@pytest.fixture
def closed_kvm(monkeypatch):
    """Returns what is said on a host whose /dev/kvm belongs to that group, and not to the user."""

    def imitate(group, *, in_container=False):
        device = os.stat_result((0o20660, 0, 0, 1, 0, group, 0, 0, 0, 0))
        with monkeypatch.context() as patch, pytest.raises(BackendUnavailableError) as refusal:
            patch.setattr(host, "cpu", lambda: {"flags": "vmx"})
            patch.setattr(host, "is_in_container", lambda: in_container)
            patch.setattr(os, "stat", lambda _: device)
            patch.setattr(os, "access", lambda *_: False)
            FIRECRACKER.check_host()
        return str(refusal.value)

    return imitate


def test_kvm_is_opened_to_one_user_at_once_and_for_good(closed_kvm, paste):
    name = subprocess.check_output(["id", "-nu"], text=True).strip()
    steps = [f"usermod -aG kvm {name}", f"chown {os.geteuid()} /dev/kvm"]
    assert paste(closed_kvm(993)) == steps
    assert paste(closed_kvm(0)) == [
        "groupadd -rf kvm",
        "tee /etc/udev/rules.d/65-kvm-group.rules",
        'KERNEL=="kvm", GROUP="kvm", MODE="0660"',
        *steps,
    ]
    assert "--group-add 993" in closed_kvm(993, in_container=True)


@pytest.fixture
def runsc_says(tmp_path, monkeypatch):
    def install(version):
        path = script(tmp_path / "runsc", f"echo runsc version {shlex.quote(version)}")
        monkeypatch.setenv("AGENT_SANDBOX_RUNSC", str(path))

    return install


AMX = {"flags": "avx2 amx_bf16 amx_tile"}
SVE = {"Features": "fp asimd sve"}


@pytest.mark.parametrize(
    ("version", "cpu", "linux", "is_wrong"),
    [
        ("0.0~20240729.0", AMX, "6.15.0-1-amd64", True),
        ("release-20260420.0", AMX, "7.0.3", True),
        ("VERSION_MISSING", AMX, "6.17.0-1007-aws", True),
        ("release-20260427.0", AMX, "6.17.0", False),
        ("release-20250820.0", AMX, "6.14.11", False),
        ("release-20250820.0", AMX, "7.1.0", False),
        ("release-20250820.0", {"flags": "avx2"}, "6.17.0", False),
        ("0.0~20240729.0", SVE, "6.1.0", True),
        ("release-20241021.0", SVE, "6.1.0", False),
        ("0.0~20240729.0", {"Features": "fp asimd"}, "6.1.0", False),
    ],
)
def test_a_build_that_computes_wrongly_here_is_named_once(
    runsc_says, monkeypatch, caplog, version, cpu, linux, is_wrong
):
    runsc_says(version)
    monkeypatch.setattr(host, "cpu", lambda: cpu)
    monkeypatch.setattr(platform, "release", lambda: linux)
    monkeypatch.setattr(namespaces, "masked_proc_problem", lambda: None)
    monkeypatch.setattr(gvisor, "build_rootfs", lambda _: gvisor.RootFS("", Path(), ()))
    monkeypatch.setattr("agent_sandbox._warnings._warned", set())
    gvisor.BACKEND.prepare(Image.minimal())
    gvisor.BACKEND.reopen(Path())
    assert caplog.text.count("can give wrong results") == is_wrong
    assert ("can give wrong results" in gvisor.BACKEND.provision()) == is_wrong


def test_a_release_of_several_files_needs_its_folder(runsc_says, tmp_path):
    runsc_says("release-20260817.0")
    assert find_runsc().date == "20260817"
    runsc_says("release-20260914.0")
    with pytest.raises(BackendUnavailableError, match=f"`gvisor-bin` folder.* into {tmp_path}"):
        find_runsc()
    script(tmp_path / "gvisor-bin/gvisor_sentry", "")
    assert find_runsc().date == "20260914"
