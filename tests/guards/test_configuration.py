"""What each backend is told. No guest starts, so these guards can be broken without harm."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from agent_sandbox._backends.base import Resources
from agent_sandbox._backends.container import backend as container
from agent_sandbox._backends.firecracker.binary import Binaries
from agent_sandbox._backends.firecracker.confinement import Jail, Landlock, Namespaces
from agent_sandbox._backends.firecracker.machine import FirecrackerMachine
from agent_sandbox._backends.gvisor import backend as gvisor
from agent_sandbox._bridge import run
from agent_sandbox._supervisor.client import Supervisor

SIZE = Resources(cpus=2, memory_mb=300, disk_mb=16, max_processes=20)


class WouldStart(Exception):
    """Raised in place of starting a program."""


def refuse(*arguments, **_):
    raise WouldStart(*arguments)


def what_it_would_start(new_machine, then=lambda machine: None):
    async def start():
        machine = new_machine()
        try:
            await machine.start(None)
        except WouldStart as stopped:
            return stopped.args, then(machine)
        finally:
            await machine.close()

    return run(start())


@pytest.mark.parametrize("as_root", [True, False])
def test_gvisor_is_given_no_network_and_no_host_folder_but_its_own(monkeypatch, as_root):
    monkeypatch.setattr(Supervisor, "spawn", lambda _, *a, **__: refuse(*a))
    runsc = SimpleNamespace(path=Path("/runsc"), date=None)
    rootfs = SimpleNamespace(tree=Path("/image"), preload=(), key="")
    launcher = gvisor.GVisorLauncher(runsc, rootfs, as_root)
    (argv, folder), given = what_it_would_start(
        lambda: launcher.machine(SIZE),
        lambda machine: json.loads((machine.folder / "config.json").read_text()),
    )
    assert [word for word in map(str, argv) if word.startswith("--network")] == ["--network=none"]
    assert given["linux"]["namespaces"] == [
        {"type": kind} for kind in ("pid", "network", "ipc", "uts", "mount")
    ]
    assert given["root"] == {"path": "/image", "readonly": True}
    sources = ["proc", str(folder / "inputs"), str(folder / "disk")]
    assert [mount["source"] for mount in given["mounts"]] == sources
    # So that the guest gets a file system in that folder, and not the folder.
    assert given["annotations"]["dev.gvisor.spec.mount.disk.type"] == "tmpfs"
    assert "ro" in given["mounts"][1]["options"]


def test_a_microvm_is_given_its_size_one_writable_drive_and_no_network_card():
    calls = {}

    async def record(method, path, **body):
        calls[path] = body

    launcher = SimpleNamespace(kernel=SimpleNamespace(files={}))
    machine = SimpleNamespace(_api=SimpleNamespace(call=record), resources=SIZE, _launcher=launcher)
    run(FirecrackerMachine._boot(machine))
    drives = ["/drives/root", "/drives/inputs", *(f"/drives/inputs_{slot}" for slot in "123")]
    assert list(calls) == [
        "/machine-config",
        "/boot-source",
        *drives,
        "/drives/disk",
        "/vsock",
        "/balloon",
        "/actions",
    ]
    assert calls["/machine-config"] == {
        "vcpu_count": 2,
        "mem_size_mib": 300,
        "track_dirty_pages": True,
    }
    assert [calls[drive]["is_read_only"] for drive in drives] == [True] * 5


def test_a_vmm_is_given_an_empty_network_with_root_and_without(tmp_path):
    program = tmp_path / "program"
    program.touch()
    binaries = Binaries(program, program, "")
    assert Jail(binaries, tmp_path / "jailed").needs_empty_network
    (tmp_path / "own").mkdir()
    assert "--net" in Namespaces(binaries, tmp_path / "own").command()


def test_a_vmms_folder_is_not_the_one_that_holds_its_disk_and_layers(tmp_path):
    for kind in (Jail, Namespaces, Landlock):
        folder = tmp_path / kind.__name__
        assert folder in kind(Binaries(tmp_path, tmp_path, ""), folder).root.parents


def test_a_container_is_given_its_limits_no_network_and_no_privileges(monkeypatch):
    monkeypatch.setattr(container, "AttachedContainer", refuse)
    engine = SimpleNamespace(
        command=("engine",), run_options=(), cpus=8, remove_command=lambda _: []
    )
    image = SimpleNamespace(id="image", preload=())
    launcher = container.ContainerLauncher(engine, image, "shared-kernel")
    (_, argv, _, channel, folder), _ = what_it_would_start(lambda: launcher.machine(SIZE))
    channel.close()
    assert {
        "--network=none",
        "--read-only",
        "--user=1000:1000",
        "--cap-drop=ALL",
        "--security-opt=no-new-privileges",
        "--memory=300m",
        "--memory-swap=300m",
        "--cpus=2",
        "--pids-limit=21",
    } <= set(argv)
    volumes = [word for word in argv if word.startswith("--volume")]
    assert all(v.startswith(f"--volume={folder}/") and v.endswith(":ro,z") for v in volumes)
    assert len(volumes) == 3
