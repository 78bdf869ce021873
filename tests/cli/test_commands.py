import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest


def agent_sandbox(*arguments, **variables):
    environment = os.environ | {f"AGENT_SANDBOX_{k}": str(v) for k, v in variables.items()}
    command = Path(sys.executable).with_name("agent-sandbox")
    return subprocess.run([command, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.guest
def test_doctor_exits_0_and_says_what_auto_uses(tmp_path):
    done = agent_sandbox("doctor", FIRECRACKER=tmp_path / "gone")
    assert done.returncode == 0
    assert "Firecracker (microvm) cannot start: " in done.stdout
    assert "gVisor (userspace-kernel) works: runsc " in done.stdout
    assert 'backend="auto" uses gVisor' in done.stdout


def test_doctor_exits_1_with_remedies_where_nothing_works(tmp_path):
    done = agent_sandbox("doctor", FIRECRACKER=tmp_path / "gone", RUNSC=tmp_path / "gone")
    assert (done.returncode, done.stderr) == (1, "")
    assert "gone, which is not a file. Correct it, or unset it." in done.stdout


@pytest.mark.guest
def test_prepare_says_what_is_ready():
    done = agent_sandbox("prepare", "--backend", "gvisor", "--minimal")
    assert (done.returncode, done.stdout) == (
        0,
        'Ready: gvisor, with isolation "userspace-kernel".\n',
    )


def test_an_error_is_one_line_and_no_traceback():
    done = agent_sandbox("prepare", "--backend", "docker")
    assert done.returncode == 1
    assert done.stderr.startswith("error: There is no backend 'docker'.")
    assert len(done.stderr.splitlines()) == 1


def test_version_names_the_command():
    assert agent_sandbox("--version").stdout == f"agent-sandbox {version('agent-microvm')}\n"


def test_starting_imports_nothing_heavy():
    heavy = "{'mcp', 'tiktoken', 'httpx', 'cryptography'}"
    code = f"import sys, agent_sandbox._cli.main; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
