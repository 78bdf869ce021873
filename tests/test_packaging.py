"""The examples work from an installed copy, outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

CHECKOUT = Path(__file__).parent.parent
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("source", "frameworks"),
    [("wheel", ["langchain", "llamaindex", "openai_agents"]), ("git", ["langchain"])],
    ids=["wheel", "git"],
)
def test_an_installed_copy_runs_the_examples(source, frameworks, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*argv):
        return subprocess.check_output(argv, cwd=tmp_path, env=environment, text=True)

    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    if source == "wheel":
        run(find_uv_bin(), "build", "--quiet", "--wheel", "--out-dir", "dist", CHECKOUT)
        origin = next(tmp_path.glob("dist/*.whl")).as_uri()
    else:
        origin = f"git+{CHECKOUT.as_uri()}"
    run(
        find_uv_bin(),
        "pip",
        "install",
        "--quiet",
        "--python",
        python,
        f"agent-microvm[all] @ {origin}",
    )

    where = run(
        python, "-c", "from agent_sandbox._images.runtime import *; print(runtime_folder())"
    )
    assert Path(where.strip()).is_relative_to(tmp_path)
    for folder in ("integrations", "cookbook"):
        shutil.copytree(CHECKOUT / folder, tmp_path / folder)
    for framework in frameworks:
        output = run(python, f"integrations/{framework}/example.py")
        assert "Answer: " in output
        assert "microvm" in output or "userspace-kernel" in output
