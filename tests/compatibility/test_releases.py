"""Today's code opens what each release stored, and has every name and argument that it had."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from agent_sandbox import Image, InvalidArgumentError, Policy, Sandbox, Secret
from tests.compatibility import stored
from tests.compatibility.surface import breaking_changes

# Add each release's commit here, and never remove one.
RELEASES = ["e20a4ae859b665af8125032e38e7b3dd1ab222b0"]

# Each of these gives a program all that it had before, and more.
_PACKAGES = "'numpy', 'pandas', 'matplotlib', 'openpyxl'"
_MORE_PACKAGES = "'scipy', 'pyarrow', 'tabulate', 'jinja2', 'xlsxwriter', 'ipython'"
GROWN_DEFAULTS = {
    "Policy: the default of disk_mb changed from 512 to 4096",
    f"Image: the default of packages changed from ({_PACKAGES}) to ({_PACKAGES}, {_MORE_PACKAGES})",
}

HERE = Path(__file__).parent
CHECKOUT = HERE.parents[1]
pytestmark = pytest.mark.slow


class Installation:
    """A source tree's wheel, installed in a folder. Its dependencies are this environment's."""

    def __init__(self, source, folder, **variables):
        self.folder = folder
        site = folder / "site"
        uv = [find_uv_bin(), "--quiet"]
        python = ["--python", sys.executable]
        subprocess.run([*uv, "build", *python, "--wheel", "--out-dir", folder, source], check=True)
        (wheel,) = folder.glob("*.whl")
        install = [*uv, "pip", "install", *python, "--no-deps", "--target", site, wheel]
        subprocess.run(install, check=True)
        self._environment = os.environ | variables | {"PYTHONPATH": str(site)}
        imported = self.python("-c", "import agent_sandbox; print(agent_sandbox.__file__)")
        assert Path(imported.strip()).is_relative_to(site)

    def python(self, *arguments):
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, cwd=self.folder, env=self._environment, text=True)

    def audit(self, *arguments):
        return self.python("site/bin/agent-sandbox", "audit", *arguments)

    def surface(self):
        self.python(HERE / "surface.py", "surface.json")
        return json.loads((self.folder / "surface.json").read_text())


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    return Installation(CHECKOUT, tmp_path_factory.mktemp("today"))


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    commit = request.param
    archive = subprocess.run(["git", "-C", CHECKOUT, "archive", commit], capture_output=True)
    assert archive.returncode == 0, (
        f"The history lacks the release {commit}. In a shallow clone, run `git fetch --unshallow`. "
        f"{archive.stderr.decode()}"
    )
    source = tmp_path_factory.mktemp("source")
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    folder = tmp_path_factory.mktemp("release")
    # It has a cache of its own, so today's code gets nothing from it but the stored files.
    cache = folder / "cache"
    yield Installation(source, folder, AGENT_SANDBOX_HOME=str(cache), **stored.SECRET_VARIABLE)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def written(release):
    """The folder in which the release has written its save, audit log and policy file."""
    release.python(HERE / "stored.py", release.folder)
    return release.folder


def assert_files_are_whole(sandbox):
    assert {path: sandbox.files.read(path) for path in stored.FILES} == stored.FILES
    assert {name: sandbox.files.read(f"/inputs/{name}") for name in stored.INPUTS} == stored.INPUTS
    assert sandbox.exec("./tool; readlink link").stdout == "ran\nnotes.txt\n"
    assert sandbox.exec("echo $GREETING").stdout == stored.ENV["GREETING"] + "\n"


def assert_limits_hold(sandbox):
    assert "No space left" in sandbox.exec("head -c 25M /dev/zero >big").stderr
    assert sandbox.exec("rm big").ok
    assert sandbox.exec("head -c 5000 /dev/zero").dropped_bytes == 5000 - 4096


def memory_conditions(save):
    with zipfile.ZipFile(save) as archive:
        return json.loads(archive.read("manifest.json"))["memory"]["conditions"]


@pytest.mark.parametrize("saved_by", ["this user", "someone else"])
def test_its_save_gives_its_files_inputs_env_and_limits(written, saved_by, tmp_path, monkeypatch):
    if saved_by == "someone else":
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with Sandbox.load(written / "sandbox.save", files_only=True, backend="gvisor") as sandbox:
        assert_files_are_whole(sandbox)
        assert_limits_hold(sandbox)
        assert sandbox.run_code("x").error.name == "NameError"


def test_its_memory_is_restored_unless_the_guest_program_has_changed(written, tmp_path):
    with Sandbox(Policy(memory_mb=256), image=Image.minimal(), backend="gvisor") as sandbox:
        sandbox.save(tmp_path / "today.save")
    save = written / "sandbox.save"
    then = memory_conditions(save)
    now = memory_conditions(tmp_path / "today.save")
    changed = [condition for condition in now if now[condition] != then.get(condition)]

    if changed:
        # Both ran on this host, so the guest program is all that can differ.
        assert ["guest program" in condition for condition in changed] == [True]
        with pytest.raises(InvalidArgumentError, match=r"guest program.*files_only=True"):
            Sandbox.load(save, backend="gvisor")
    else:
        with Sandbox.load(save, backend="gvisor") as sandbox:
            assert sandbox.run_code("x * 2").value == "42"
            assert_files_are_whole(sandbox)
            assert_limits_hold(sandbox)


def test_its_audit_log_is_verified_shown_and_appended_to(written, today, tmp_path):
    log = Path(shutil.copy(written / "audit.jsonl", tmp_path))
    original = log.read_text()

    def assert_the_chain_holds():
        events = [json.loads(line) for line in log.read_text().splitlines()]
        verdict = today.audit(log, "--verify")
        assert f"holds: {len(events)} events" in verdict
        assert events[-1]["hash"] in verdict

    assert_the_chain_holds()
    options = {"image": Image.minimal(), "backend": "gvisor", "audit": log}
    with Sandbox(Policy(memory_mb=256), **options) as sandbox:
        sandbox.run_code("appended = True")
    assert log.read_text().startswith(original)
    assert_the_chain_holds()
    shown = today.audit(log)
    for expected in ("x = 21", "ZeroDivisionError", "not today", "notes.txt", "appended = True"):
        assert expected in shown


def test_its_policy_file_means_the_same(written, monkeypatch):
    for name, value in stored.SECRET_VARIABLE.items():
        monkeypatch.setenv(name, value)
    policy = Policy.from_file(written / "policy.toml")

    secrets = {
        "API_KEY": Secret("not-a-real-key", ["GET api.example.com/v1/"], header="X-Api-Key"),
        "TOKEN": Secret("not-a-real-token", ["api.example.com"]),
    }
    assert policy == Policy(**stored.POLICY_FIELDS, secrets=secrets)
    assert policy.model_dump(mode="json") == json.loads((written / "policy.json").read_text())


def test_each_of_its_names_and_arguments_is_still_there(release, today):
    released = release.surface()
    # One name of each sort shows that the description has not come out empty.
    assert released.keys() >= {
        "Sandbox.run_code",
        "Sandbox.files.aread",
        "Process.stdin.write",
        "Result.stdout",
        "langchain.sandbox_tool",
        "agent-sandbox images prune",
        "agent-microvm[ray]",
        "AGENT_SANDBOX_HOME",
    }
    assert "gate" in [parameter["name"] for parameter in released["Sandbox.load"]["parameters"]]
    assert set(breaking_changes(released, today.surface())) <= GROWN_DEFAULTS
