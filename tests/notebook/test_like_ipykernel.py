"""The cells of cells.txt run in order, here and on a real ipykernel, and must do the same.

A cell whose heading says `differs` is an exception, with its reason, and must indeed differ.
"""

import json
import re
from pathlib import Path

import pytest

from agent_sandbox import Image, Policy, Sandbox

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
CELLS = re.findall(
    r"^# %%(?: differs: ([^\n]+))?\n(.*?)(?=^# %%|\Z)",
    (HERE / "cells.txt").read_text(),
    re.DOTALL | re.MULTILINE,
)
POLICY = Policy(memory_mb=1024, timeout=600)


def outcome(stdout, stderr, value, error, displays):
    """Leaves out what can never be equal: line ends of a terminal, and the name of a cell."""
    if error and error[0] in ("SyntaxError", "IndentationError"):
        error = (error[0], error[1].partition(" (")[0])
    return {
        "stdout": stdout.replace("\r\n", "\n"),
        "stderr": stderr,
        "value": value,
        "error": error,
        "displays": [(mime, None if mime.startswith("image/") else d) for mime, d in displays],
    }


def outcome_here(result):
    error = result.error and (result.error.name, result.error.message)
    displays = [(d.mime, d.data.decode(errors="replace")) for d in result.displays]
    return outcome(result.stdout, result.stderr, result.value, error, displays)


def outcome_on_kernel(messages):
    """A display's plain text is part of the output here, except that of a picture."""
    streams = {"stdout": "", "stderr": ""}
    value = error = None
    displays = []
    for kind, content in messages:
        forms = content.get("data", {})
        if kind == "stream":
            streams[content["name"]] += content["text"]
        elif kind == "clear_output":
            streams["stdout"] = ""
        elif kind == "error":
            error = (content["ename"], content["evalue"])
        elif kind == "execute_result":
            value = forms["text/plain"]
        elif kind == "display_data" and "image/png" not in forms:
            streams["stdout"] += forms["text/plain"] + "\n"
        for mime, data in forms.items():
            if mime != "text/plain":
                displays.append((mime, data if isinstance(data, str) else json.dumps(data)))
    return outcome(streams["stdout"], streams["stderr"], value, error, displays)


@pytest.fixture(scope="module")
def on_kernel():
    image = Image([*Image().packages, "ipykernel"])
    with Sandbox(POLICY, image=image, backend="gvisor") as sandbox:
        sandbox.files.write("/tmp/kernel.py", (HERE / "kernel.py").read_text())
        sandbox.files.write("/tmp/cells.json", json.dumps([cell for _, cell in CELLS]))
        ran = sandbox.exec("python /tmp/kernel.py /tmp/cells.json /tmp/answers.json")
        assert ran.ok, ran.text
        return list(map(outcome_on_kernel, json.loads(sandbox.files.read("/tmp/answers.json"))))


@pytest.fixture(scope="module")
def here(backend):
    with Sandbox(POLICY, backend=backend) as sandbox:
        return [outcome_here(sandbox.run_code(cell)) for _, cell in CELLS]


def test_each_cell_does_what_it_does_on_ipykernel(here, on_kernel):
    compared = zip(CELLS, here, on_kernel, strict=True)
    same = [(cell, ours, theirs) for (reason, cell), ours, theirs in compared if not reason]
    differences = [
        f"{cell}  {part}: {ours[part]!r}, but on ipykernel {theirs[part]!r}"
        for cell, ours, theirs in same
        for part in ours
        if ours[part] != theirs[part]
    ]
    assert len(same) >= 150
    assert not differences, "\n\n".join(differences)


def test_each_listed_exception_is_one(here, on_kernel):
    compared = zip(CELLS, here, on_kernel, strict=True)
    assert [cell for (reason, cell), ours, theirs in compared if reason and ours == theirs] == []
