"""What a container gets from a real Podman, and what is refused."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from agent_sandbox import BackendUnavailableError, Image, ImageError, Policy, Sandbox
from agent_sandbox._backends.container.engine import find_engine
from agent_sandbox._backends.gvisor.binary import find_runsc

pytestmark = pytest.mark.only_on("container")

HOST_PROGRAM = """
import time
from agent_sandbox import Image, Policy, Sandbox
sandbox = Sandbox(Policy(memory_mb=256), image=Image.minimal(), backend="container")
sandbox.run_code("1")
print(sandbox._session.running_guest.machine.process._name, flush=True)
time.sleep(600)
"""


def program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


def test_it_has_no_capabilities_and_can_gain_none(sandbox):
    for pid in ("1", "self"):
        status = dict(
            line.split(":\t")
            for line in sandbox.exec(
                f"grep -E '^(Cap|NoNew)' /proc/{pid}/status"
            ).stdout.splitlines()
        )
        assert (int(status["CapBnd"], 16), status["NoNewPrivs"]) == (0, "1")


def test_the_engine_is_given_every_limit_and_keeps_no_log(make_sandbox):
    sandbox = make_sandbox(max_processes=20)
    sandbox.run_code("1")
    name = sandbox._session.running_guest.machine.process._name
    given = json.loads(find_engine().call("inspect", name))[0]["HostConfig"]
    assert (given["Memory"], given["MemorySwap"]) == (256 << 20, 256 << 20)
    assert (given["CpuQuota"], given["PidsLimit"]) == (given["CpuPeriod"], 21)
    assert given["LogConfig"]["Type"] == "none"
    sandbox.close()
    assert name not in find_engine().call("ps", "--all")


def test_the_hosts_default_mounts_are_left_out(make_sandbox, monkeypatch, tmp_path):
    """Red Hat's systems mount their subscription's keys in each container in this way."""
    keys = tmp_path / "keys"
    keys.mkdir()
    (keys / "key").write_text("the host's")
    mounts = tmp_path / "mounts.conf"
    mounts.write_text(f"{keys}:/mnt/secrets\n")
    podman = f'exec {shutil.which("podman")} --default-mounts-file={mounts} "$@"'
    monkeypatch.setenv("AGENT_SANDBOX_CONTAINER_ENGINE", program(tmp_path / "podman", podman))
    assert "No such file" in make_sandbox().exec("cat /mnt/secrets/key").stderr


def test_a_container_that_ignores_its_input_does_not_outlive_a_killed_host_process(
    backend, eventually
):
    engine = find_engine()
    with subprocess.Popen(
        [sys.executable, "-c", HOST_PROGRAM], stdout=subprocess.PIPE, text=True
    ) as host:
        try:
            name = host.stdout.readline().strip()
            init_pid = int(engine.call("inspect", "--format={{.State.Pid}}", name))
            os.kill(init_pid, signal.SIGSTOP)
        finally:
            host.kill()
    eventually(lambda: name not in engine.call("ps", "--all"))


@pytest.mark.parametrize(
    ("controller", "limit"), [("memory", "memory_mb"), ("cpu", "cpus"), ("pids", "max_processes")]
)
def test_a_limit_that_the_engine_would_ignore_is_refused(
    sandbox, tmp_path, monkeypatch, controller, limit
):
    script = f"""podman "$@" | sed 's/"{controller}"/"other"/'"""
    monkeypatch.setenv("AGENT_SANDBOX_CONTAINER_ENGINE", program(tmp_path / "engine", script))
    with pytest.raises(
        BackendUnavailableError, match=f"cannot enforce the policy's {limit}: Podman"
    ):
        sandbox.run_code("1")


def test_an_engine_that_is_not_running_is_one_error(sandbox, tmp_path, monkeypatch):
    script = "echo 'Cannot connect to the Docker daemon' >&2; exit 1"
    monkeypatch.setenv("AGENT_SANDBOX_CONTAINER_ENGINE", program(tmp_path / "docker", script))
    with pytest.raises(BackendUnavailableError, match=r"Cannot connect.*CONTAINER_ENGINE"):
        sandbox.run_code("1")


@pytest.fixture
def with_runtime(make_sandbox, tmp_path, monkeypatch):
    """Makes a sandbox whose OCI runtime is a script that is called `runsc`."""
    make_sandbox().run_code("1")  # The image is built by the usual runtime.

    def make(command, **limits):
        runtime = program(tmp_path / "runsc", f'exec {command} "$@"')
        monkeypatch.setenv("AGENT_SANDBOX_CONTAINER_RUNTIME", runtime)
        return make_sandbox(**limits)

    return make


def test_gvisor_as_the_runtime_gives_its_isolation_and_counts_processes(with_runtime):
    sandbox = with_runtime(f"'{find_runsc().path}' --network=none", max_processes=8)
    assert sandbox.isolation == "userspace-kernel"
    code = "import subprocess; [subprocess.Popen(['sleep', '9']) for _ in range(9)]"
    assert sandbox.run_code(code).error.name == "BlockingIOError"


def test_a_runtime_that_only_has_gvisors_name_shares_the_kernel(with_runtime):
    runc = shutil.which("runc")
    assert with_runtime(runc).isolation == "shared-kernel"
    with pytest.raises(BackendUnavailableError, match="min_isolation"):
        with_runtime(runc, min_isolation="userspace-kernel").run_code("1")


def test_a_runtime_that_ignores_cgroups_is_refused(with_runtime):
    with pytest.raises(BackendUnavailableError, match=r"memory_mb: .*ignored it in a trial"):
        with_runtime(f"'{find_runsc().path}' --network=none --ignore-cgroups").run_code("1")


@pytest.fixture
def derived_base(container_base, tmp_path, monkeypatch):
    def use(step):
        (tmp_path / "Dockerfile").write_text(f"FROM {container_base}\n{step}\n")
        engine = find_engine()
        name = f"localhost/agent-microvm-test-base:{step.split()[0].lower()}"
        options = (*engine.build_options, "--network=none", "--timestamp=0")
        engine.call("build", *options, f"--tag={name}", tmp_path)
        monkeypatch.setenv("AGENT_SANDBOX_CONTAINER_BASE", name)

    return use


def test_an_image_has_its_bases_environment_and_its_own_files(make_sandbox, derived_base, tmp_path):
    derived_base("ENV FROM_THE_BASE=yes")
    (tmp_path / "kit").mkdir()
    program(tmp_path / "kit/tool", "echo $FROM_THE_BASE")
    sandbox = make_sandbox(image=Image([], files={"/opt/kit": tmp_path / "kit"}), memory_mb=256)
    assert sandbox.exec("/opt/kit/tool").stdout == "yes\n"


def test_a_bases_var_tmp_is_the_sandboxs_tmp(make_sandbox, derived_base):
    derived_base("RUN rm /var/tmp && mkdir -m 1777 /var/tmp")
    assert make_sandbox().exec("echo one >/var/tmp/a; cat /tmp/a").stdout == "one\n"
    with pytest.raises(ImageError, match="own /tmp would hide it"):
        make_sandbox(image=Image([], files={"/var/tmp/a": b""}), memory_mb=256).run_code("1")


def test_no_folder_that_the_code_can_write_is_larger_than_its_share(make_sandbox):
    code = """
import os
points = {line.split()[1] for line in open("/proc/mounts")} | {"/var/tmp"}
for point in sorted(p for p in points if os.path.isdir(p) and os.access(p, os.W_OK)):
    print(point, os.statvfs(point).f_blocks * os.statvfs(point).f_frsize >> 20)
"""
    sizes = dict(
        line.split() for line in make_sandbox(disk_mb=16).run_code(code).stdout.splitlines()
    )
    assert sizes == {
        "/workspace": "8",
        "/outputs": "4",
        "/tmp": "3",
        "/var/tmp": "3",
        "/dev/shm": "1",
        "/run": "64",
        "/dev/mqueue": "0",
    }


def test_a_base_with_a_volume_is_refused(sandbox, derived_base):
    derived_base("VOLUME /data")
    with pytest.raises(ImageError, match=r"/data.*past disk_mb"):
        sandbox.run_code("1")


def test_a_base_that_is_missing_is_named(sandbox, monkeypatch):
    monkeypatch.setenv("AGENT_SANDBOX_CONTAINER_BASE", "localhost/no-such-base")
    with pytest.raises(ImageError, match=r"does not have the base image.*forbids pulling"):
        sandbox.run_code("1")


def test_without_the_default_base_linux_makes_the_image_and_says_so(sandbox, monkeypatch, caplog):
    monkeypatch.delenv("AGENT_SANDBOX_CONTAINER_BASE")
    monkeypatch.setattr("agent_sandbox._backends.container.images.DEFAULT_BASE", "localhost/none")
    assert sandbox.exec("echo made >here; cat here").stdout == "made\n"
    assert "this host's Python and tools" in caplog.text


@pytest.mark.parametrize("added", ["volume", "device"])
def test_an_engine_that_adds_the_hosts_files_to_every_container_is_refused(
    make_sandbox, monkeypatch, tmp_path, added
):
    (tmp_path / "keys").mkdir()
    (tmp_path / "containers.conf").write_text('[containers]\ndevices = ["/dev/zero:/dev/disk"]\n')
    # Podman 4.3 drops the volumes of containers.conf if any is given. Later releases keep them.
    script, named = {
        "volume": (
            f"""for word; do shift; set -- "$@" "$word"
            case $word in create | run) set -- "$@" --volume={tmp_path}/keys:/mnt:ro ;; esac; done""",
            "/keys",
        ),
        "device": (f"export CONTAINERS_CONF={tmp_path}/containers.conf", "/dev/zero"),
    }[added]
    engine = program(tmp_path / "engine", f'{script}\nexec podman "$@"')
    monkeypatch.setenv("AGENT_SANDBOX_CONTAINER_ENGINE", engine)
    before = find_engine().call("ps", "--all", "--quiet", "--filter=status=created")
    with pytest.raises(
        BackendUnavailableError, match=f"{named} to every container.*containers.conf"
    ):
        make_sandbox().run_code("1")
    assert find_engine().call("ps", "--all", "--quiet", "--filter=status=created") == before


def test_the_variable_chooses_it_with_one_warning_and_min_isolation_wins(
    small, monkeypatch, caplog
):
    monkeypatch.setattr("agent_sandbox._warnings._warned", set())
    with Sandbox(**small):
        assert "shared-kernel" not in caplog.text
    monkeypatch.setenv("AGENT_SANDBOX_BACKEND", "container")
    for _ in range(2):
        with Sandbox(small["policy"], image=small["image"]) as sandbox:
            assert sandbox.backend == "container"
    assert caplog.text.count("sandboxes share this host's kernel") == 1
    with pytest.raises(BackendUnavailableError, match="min_isolation"):
        Sandbox(Policy(min_isolation="userspace-kernel")).run_code("1")


LIBRARY_ELSEWHERE = r"""
import sys
from agent_sandbox import BackendUnavailableError, Image, Policy, Pool, Sandbox
from agent_sandbox.integrations.langchain import sandbox_tool

try:
    Sandbox(Policy(min_isolation="userspace-kernel")).run_code("1")
except BackendUnavailableError as error:
    print("min_isolation" in str(error))
with Pool(warm=0) as pool:
    sandbox = pool.acquire(
        Policy(memory_mb=256),
        image=Image([], files={"/opt/note": sys.argv[1].encode()}),
        inputs={"folder/a": b"in"},
        outputs="out",
        audit="audit.jsonl",
    )
    sandbox.exec(r"cd /outputs; mkdir d; cat /inputs/folder/a /opt/note | tee d/a '..\up' C:b nul.txt")
    sandbox.files.upload("out", "back")
    sandbox.files.download("back", "again")
print(sandbox_tool(policy=Policy(memory_mb=256), image=Image.minimal()).invoke({"code": "6 * 7"}))
"""
COMMAND_LINE = "from agent_sandbox._cli.main import main; main()"


@pytest.fixture(params=["darwin", "win32"])
def elsewhere(request, backend, tmp_path):
    """Runs code in `tmp_path`, with what macOS or Windows lacks hidden."""
    # There, Podman runs in a machine of its own, whose limits are not ours to mind.
    ulimits = [o.removeprefix("--ulimit=") for o in find_engine().run_options if "ulimit" in o]
    (tmp_path / "containers.conf").write_text(f"[containers]\ndefault_ulimits = {ulimits}\n")

    def run(code, *arguments, input=""):
        imitation = Path(__file__).with_name("elsewhere.py")
        return subprocess.run(
            [sys.executable, imitation, request.param, code, *arguments],
            env=os.environ | {"CONTAINERS_CONF": str(tmp_path / "containers.conf")},
            cwd=tmp_path,
            input=input,
            capture_output=True,
            text=True,
        )

    run.platform = request.param
    return run


def test_off_linux_auto_takes_it_and_warns_once(elsewhere, tmp_path):
    platform = elsewhere.platform
    done = elsewhere(LIBRARY_ELSEWHERE, platform)
    assert done.stdout.split() == ["True", "42"], done.stderr
    (warning,) = done.stderr.splitlines()
    assert "share the kernel of the engine's virtual machine" in warning
    names = [".._up", "C_b", "_nul.txt"] if platform == "win32" else ["..\\up", "C:b", "nul.txt"]
    for copy in (tmp_path / "out", tmp_path / "again"):
        files = {str(p.relative_to(copy)): p.read_text() for p in copy.rglob("*") if p.is_file()}
        assert files == dict.fromkeys(["d/a", *names], f"in{platform}")
    assert '"backend":"container"' in (tmp_path / "audit.jsonl").read_text().replace(" ", "")


def test_off_linux_the_command_line_works(elsewhere, tmp_path):
    (tmp_path / "shout.py").write_text("print(input().upper()); raise SystemExit(3)")
    for command in (["run", "--minimal", "shout.py"], ["mcp-wrap", "python", "shout.py"]):
        done = elsewhere(COMMAND_LINE, *command, input="hé\n")
        assert (done.returncode, done.stdout) == (3, "HÉ\n"), done.stderr
    done = elsewhere(COMMAND_LINE, "doctor")
    assert done.returncode == 0, done.stdout + done.stderr
    assert 'backend="auto" uses a container, with isolation "shared-kernel"' in done.stdout
