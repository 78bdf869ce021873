"""The unit tier refuses a test that needs a guest."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[1]
TESTS = """
from agent_sandbox import Image, Policy, Sandbox

def test_unmarked():
    with Sandbox(Policy(memory_mb=256), image=Image.minimal(), backend="gvisor") as sandbox:
        assert sandbox.run_code("6 * 7").value == "42"

def test_that_starts_nothing():
    assert Sandbox().id

def test_with_a_fixture(sandbox):
    assert sandbox.run_code("6 * 7").value == "42"
"""


@pytest.mark.slow
def test_a_unit_test_that_starts_a_guest_fails(tmp_path):
    for name in ("conftest.py", "pyproject.toml"):
        (tmp_path / name).write_bytes((ROOT / name).read_bytes())
    (tmp_path / "test_sample.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-m", "unit", "test_sample.py"]
    command += ["--junitxml=report.xml", "--basetemp=scratch"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 1, done.stdout
    cases = ElementTree.parse(tmp_path / "report.xml").iter("testcase")
    problems = {case.get("name"): [part.get("message") for part in case] for case in cases}
    assert problems.keys() == {"test_unmarked", "test_that_starts_nothing"}
    assert problems["test_that_starts_nothing"] == []
    assert "Give it the `guest` marker" in problems["test_unmarked"][0]
