"""What a host that cannot run a sandbox is told. Each case runs in a process of its own."""

import os
import shutil
import subprocess
import sys

import pytest

from agent_sandbox import Image, Policy, Sandbox, _settings

TRY = """
import os, sys
from agent_sandbox import *
from agent_sandbox._supervisor import procfs
try:
    with Sandbox(Policy(memory_mb=256), image=Image.minimal(), backend=sys.argv[1]) as sandbox:
        print(sandbox.isolation, sandbox.run_code("6 * 7").value)
except SandboxError as error:
    print(type(error).__name__, error)
print("left:", [pid for child in procfs.children(os.getpid()) for pid in procfs.children(child)])
"""


def attempt(backend, *wrapper, **variables):
    environment = os.environ | {f"AGENT_SANDBOX_{k}": str(v) for k, v in variables.items()}
    argv = [*wrapper, sys.executable, "-c", TRY, backend]
    done = subprocess.run(argv, env=environment, capture_output=True, text=True)
    assert done.stdout.endswith("left: []\n"), done
    return done


def in_namespaces(script):
    return ("unshare", "--map-root-user", "--mount", "sh", "-c", f'{script} && exec "$@"', "sh")


def test_a_missing_binary_is_one_error_with_its_remedy(backend, tmp_path):
    variable = {"firecracker": "FIRECRACKER", "gvisor": "RUNSC"}[backend]
    output = attempt(backend, **{variable: tmp_path / "gone"}).stdout
    assert output.startswith("BackendUnavailableError")
    assert (
        f"AGENT_SANDBOX_{variable} names {tmp_path}/gone, which is not a file. Correct it" in output
    )


def test_auto_gives_each_backends_reason_when_none_works(tmp_path):
    output = attempt("auto", FIRECRACKER=tmp_path / "gone", RUNSC=tmp_path / "gone").stdout
    assert "Firecracker cannot start: " in output
    assert "\ngVisor cannot start: AGENT_SANDBOX_RUNSC" in output


@pytest.mark.slow
@pytest.mark.guest
def test_auto_says_in_one_line_why_it_fell_to_gvisor(tmp_path):
    done = attempt("auto", FIRECRACKER=tmp_path / "gone")
    assert done.stdout.startswith("userspace-kernel 42")
    (line,) = done.stderr.splitlines()
    assert line.startswith("Using gVisor (userspace-kernel). Firecracker cannot start: ")


@pytest.mark.contract
@pytest.mark.only_on("firecracker", "gvisor")
def test_auto_takes_the_strongest_backend_that_works(backend):
    options = {} if backend == "firecracker" else {"BACKEND": "gvisor"}
    done = attempt("auto", **options)
    isolation = {"firecracker": "microvm", "gvisor": "userspace-kernel"}[backend]
    assert (done.stdout.split()[:2], done.stderr) == ([isolation, "42"], "")


def test_blocked_user_namespaces_are_named_with_their_remedy():
    output = attempt("gvisor", *in_namespaces("echo 0 >/proc/sys/user/max_user_namespaces")).stdout
    assert output.startswith(
        "BackendUnavailableError gVisor cannot start: it needs user namespaces"
    )
    assert "echo user.max_user_namespaces=15000 | sudo tee /etc/sysctl.d/" in output


@pytest.mark.slow
def test_a_long_cache_path_with_spaces_works(backend, tmp_path):
    home = tmp_path / ("a long name " * 17).strip()
    home.mkdir()
    with Sandbox(Policy(memory_mb=256), image=Image.minimal(), backend=backend):
        pass
    # What needs a network or is slow to build comes from the real cache.
    for section in ("programs", "kernels", "libraries", "layers", "images", "drives"):
        (home / section).mkdir(mode=0o700)
        for entry in filter(os.path.isdir, (_settings.home() / section).glob("*")):
            (home / section / entry.name).symlink_to(entry)
    # With a limit, pruning would measure every one of those entries anew.
    assert attempt(backend, HOME=home, CACHE_GB="inf").stdout.split()[1] == "42"
    shutil.rmtree(home)
