"""macOS, Windows and awkward engines, by imitation. test_container.py has what needs a guest."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from agent_sandbox import BackendUnavailableError, Image, Policy, Sandbox
from agent_sandbox._backends.container.engine import find_engine
from agent_sandbox._backends.registry import backend_names
from agent_sandbox._templates.selection import TemplateKey, candidates

COMMAND_LINE = "from agent_sandbox._cli.main import main; main()"
IMPORT_ALL = """
import importlib, pathlib, agent_sandbox
package = pathlib.Path(agent_sandbox.__file__).parent
for path in sorted(package.rglob("*.py")):
    name = ".".join(path.relative_to(package).with_suffix("").parts).removesuffix("__init__")
    # The frameworks and the clusters' clients are slow to import. The other backends are Linux's.
    if not name.startswith(("integrations", "_ray", "_backends.kube", "_backends.bubb", "_backends.fire", "_backends.gvis")):
        try:
            importlib.import_module(f"agent_sandbox.{name}".rstrip("."))
        except (ImportError, AttributeError):
            print(name)
"""
# Each of these is imported only where it is known to work.
NOT_ON_WINDOWS = {
    "_cli.terminal",
    # The index for apt runs Linux programs on the host.
    *(f"_gateway.index.apt.{name}" for name in ("archive", "service")),
    *(f"_images.{name}" for name in ("bootstrap", "confinement", "enter", "foreign", "host_apt")),
    *(f"_supervisor.{name}" for name in ("limits", "linux", "processes", "procfs", "spawning")),
}
DOCKER = {
    "OSType": "linux",
    "ServerVersion": "28.1.1",
    "DefaultRuntime": "runc",
    "KernelVersion": "6.8.0",
    "NCPU": 2,
    "MemoryLimit": True,
    "CpuCfsQuota": True,
    "PidsLimit": True,
    "DockerRootDir": "/var/lib/docker",
}
# systemd delegates no `cpu` controller to a user on Ubuntu 22.04.
ROOTLESS_PODMAN = {
    "version": {"Version": "3.4.4"},
    "host": {
        "cgroupVersion": "v2",
        "cgroupControllers": ["memory", "pids"],
        "serviceIsRemote": False,
        "ociRuntime": {"name": "crun"},
        "security": {"rootless": True},
        "kernel": "5.15.0",
        "cpus": 2,
    },
}


def elsewhere(platform, code, *arguments):
    argv = [sys.executable, Path(__file__).with_name("elsewhere.py"), platform, code, *arguments]
    return subprocess.run(argv, input="", capture_output=True, text=True)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a script that answers as an engine on the PATH, which holds nothing else."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("AGENT_SANDBOX_CONTAINER_ENGINE")

    def install(name, info, error=""):
        (tmp_path / name).write_text(
            f"""#!/bin/sh
            case $1 in
              info) echo '{json.dumps(info)}' ;;
              image) echo '[{{"Id": "'$3'"}}]'; [ "$3" = base ] ;;
              *) echo '{error}' >&2; exit 255 ;;
            esac"""
        )
        (tmp_path / name).chmod(0o755)

    return install


@pytest.mark.slow
def test_windows_can_import_every_module_that_it_may_need():
    done = elsewhere("win32", IMPORT_ALL)
    assert {"_cli.terminal"} <= set(done.stdout.split()) <= NOT_ON_WINDOWS, done.stderr
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_off_linux_with_no_engine_the_remedy_is_to_start_one(platform, install):
    done = elsewhere(platform, COMMAND_LINE, "run", "-c", "1")
    assert done.returncode == 125
    assert done.stderr.startswith("error: A container cannot start: it needs Docker or Podman")


def test_on_windows_shell_says_what_to_use():
    done = elsewhere("win32", COMMAND_LINE, "shell")
    assert done.returncode == 125
    assert "WSL 2" in done.stderr


def test_on_linux_auto_never_takes_a_shared_kernel_unasked():
    assert candidates("auto") == ("firecracker", "gvisor")


@pytest.mark.parametrize("name", backend_names())
def test_the_variable_takes_any_backend_and_an_argument_wins(name, monkeypatch):
    monkeypatch.setenv("AGENT_SANDBOX_BACKEND", name)
    assert (candidates("auto"), candidates("gvisor")) == ((name,), ("gvisor",))


def test_min_isolation_wins_over_the_variable(monkeypatch):
    monkeypatch.setenv("AGENT_SANDBOX_BACKEND", "bubblewrap")
    with pytest.raises(BackendUnavailableError, match="min_isolation is 'userspace-kernel'"):
        Sandbox(Policy(min_isolation="userspace-kernel")).run_code("1")


def test_a_node_neither_passes_a_guest_on_nor_shares_its_kernel(monkeypatch):
    monkeypatch.setenv("AGENT_SANDBOX_BACKEND", "ray")
    assert TemplateKey.on_node(Image(), Policy()).backends == ("firecracker", "gvisor")
    monkeypatch.setenv("AGENT_SANDBOX_BACKEND", "bubblewrap")
    with pytest.raises(BackendUnavailableError, match="this one would use bubblewrap"):
        TemplateKey.on_node(Image(), Policy())


def test_a_podman_that_is_refused_does_not_hide_docker(install):
    install("podman", ROOTLESS_PODMAN)
    with pytest.raises(BackendUnavailableError, match=r"policy's cpus: Podman 3\.4\.4.*delegate"):
        find_engine()
    install("docker", DOCKER)
    assert find_engine().title == "Docker 28.1.1"


@pytest.mark.parametrize(("version", "has_option"), [("3.4.4", False), ("4.0.0", True)])
def test_ubuntu_22s_podman_is_given_no_option_that_it_lacks(install, version, has_option):
    host = ROOTLESS_PODMAN["host"] | {"cgroupControllers": ["cpu", "memory", "pids"]}
    install("podman", {"version": {"Version": version}, "host": host})
    engine = find_engine()
    assert ("--time=0" in engine.remove_command("name")) == has_option
    assert ("--stop-timeout=0" in engine.run_options) != has_option


def test_docker_is_kept_from_passing_its_proxy_logins_to_a_guest(install):
    install("docker", DOCKER)
    options = set(find_engine().run_options)
    assert {"--env=HTTPS_PROXY=", "--env=http_proxy=", "--env=ALL_PROXY="} <= options


def test_snaps_docker_is_named_as_the_cause_and_not_the_image(install, monkeypatch):
    info = DOCKER | {"DockerRootDir": "/var/snap/docker/common/var-lib-docker"}
    install("docker", info, "exec /usr/local/bin/python3: operation not permitted")
    monkeypatch.setenv("AGENT_SANDBOX_CONTAINER_BASE", "base")
    with pytest.raises(BackendUnavailableError, match=r"is a snap.*apt install docker\.io"):
        Sandbox(backend="container").run_code("1")


def test_the_seccomp_profile_allows_what_gvisor_needs_and_little_else():
    profile = json.loads((Path(__file__).parents[2] / "docker/seccomp.json").read_text())
    rules = [rule for rule in profile["syscalls"] if rule["action"] == "SCMP_ACT_ALLOW"]
    allowed = {name for rule in rules if "args" not in rule for name in rule["names"]}
    assert profile["defaultAction"] == "SCMP_ACT_ERRNO"
    # Without this list, runc fails a call that it does not know with EPERM, and gVisor panics.
    assert "SCMP_ARCH_X86_64" in profile["architectures"]
    assert {"chroot", "clone", "mount", "pivot_root", "ptrace", "umount2", "unshare"} <= allowed
    assert not {"bpf", "io_uring_setup", "keyctl", "setns", "socket", "userfaultfd"} & allowed
