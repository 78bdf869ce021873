"""The soak at a tiny size, and the leak checker that it shares with the tests here."""

import os
import subprocess
import sys

import pytest
import soak
from leaks import Leaks, adopting_orphans

from agent_sandbox import Result


@pytest.mark.slow
@pytest.mark.only_on("gvisor")
def test_a_tiny_soak_finds_no_fault(backend):
    sizes = ("--sandboxes=12", "--calls=120", "--agents=2", "--kill-rate=0.4")
    argv = [sys.executable, soak.__file__, f"--backend={backend}", *sizes]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| sandboxes | 12 |" in done.stdout
    assert "| kills |" in done.stdout


@pytest.mark.parametrize(
    ("second", "is_fault"),
    [
        ({"stdout": "b\n", "value": "'ab'"}, False),
        ({"stdout": "b\n", "value": "'b'", "state_lost": True}, False),
        ({"stdout": "b\n", "value": "'b'"}, True),
        ({"stdout": "b\n", "value": "'xb'", "state_lost": True}, True),
        ({"stdout": "x\n", "value": "'ab'"}, True),
    ],
    ids=["kept", "announced", "silent loss", "another's state", "another's output"],
)
def test_the_soak_tells_right_answers_from_wrong(second, is_fault):
    history = soak.TokenHistory(tally := soak.Tally())
    history.step(lambda _: Result(status="ok", stdout="a\n", value="'a'"), "a")
    history.step(lambda _: Result(status="ok", **second), "b")
    assert bool(tally.faults) == is_fault


def test_the_checker_finds_an_orphan_a_descriptor_a_file_and_a_cgroup(tmp_path):
    (files := tmp_path / "files").mkdir()
    (cgroups := tmp_path / "cgroups").mkdir()
    with adopting_orphans():
        leaks = Leaks(files, cgroups=cgroups)
        (cgroups / "firecracker").mkdir()
        reading, writing = os.pipe()
        subprocess.run(["sh", "-c", "exec 3<&0; cat <&3 &"], stdin=reading)
        (files / "half").touch()
        kinds = {leak.partition(":")[0] for leak in leaks.found(seconds=0)}
        for fd in (reading, writing):
            os.close(fd)
        (files / "half").unlink()
        (cgroups / "firecracker").rmdir()
        assert kinds == {"process", "descriptor", "file", "cgroup"}
        assert leaks.found() == []


def test_the_checker_finds_a_mount(tmp_path):
    code = """
import pathlib, subprocess, sys, leaks
before = leaks.Leaks(pathlib.Path(sys.argv[1]))
subprocess.run(["mount", "-t", "tmpfs", "left", sys.argv[1]], check=True)
print(*before.found(seconds=0))
"""
    argv = ["unshare", "--map-root-user", "--mount", sys.executable, "-c", code, tmp_path]
    said = subprocess.check_output(argv, cwd=os.path.dirname(soak.__file__), text=True)
    assert said == f"mount: {tmp_path}\n"
