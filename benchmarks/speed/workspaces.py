"""On gVisor: 10,000 small files into a guest, one edit back, and a real project's tests."""

import subprocess
import sys
import tempfile
from pathlib import Path

from bare_runsc import BareRunsc
from measure import Row, expect, interleaved, timed

from agent_sandbox import Image, Sandbox

_FILES = 10_000
_PROJECT = "markupsafe-3.0.2"
_TEST = "PYTHONPATH=src {} -m pytest -q >/dev/null"


def _repository(top):
    for number in range(_FILES):
        path = top / f"package{number // 100}/module{number}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"value = {number}\n" * 50)
    git = ["git", "-C", top, "-c", "user.name=a", "-c", "user.email=a@example.invalid"]
    for arguments in ("init -q", "add .", "-c gc.auto=0 commit -qm first", "gc -q"):
        subprocess.run([*git, *arguments.split()], check=True)


def _copy(top, options):
    """Both include the sandbox's start."""

    def as_workspace():
        with Sandbox(**options, workspace=top) as sandbox:
            expect(sandbox.exec(["true"]).status, "ok")

    def through_tar():
        pack = subprocess.Popen(["tar", "-C", top, "-c", "."], stdout=subprocess.PIPE)
        with Sandbox(**options) as sandbox, pack:
            unpack = sandbox.spawn(["tar", "-x"])
            while data := pack.stdout.read(256 * 1024):
                unpack.stdin.write(data)
            unpack.stdin.close()
            expect(unpack.wait(), 0)

    ours, tar = interleaved(timed(as_workspace), timed(through_tar), rounds=7)
    return Row("a workspace of 10,000 small files, in", ours, "`tar` through a pipe", tar, 2)


def _changes(top, options):
    edited = "package0/module0.py"
    with Sandbox(**options, workspace=top) as sandbox:
        sandbox.files.write(edited, "value = None\n")

        def changes():
            expect(sandbox.changes().files, [(edited, "modified")])

        def status():
            expect(sandbox.exec(["git", "status", "--short"]).stdout, f" M {edited}\n")

        ours, git = interleaved(timed(changes), timed(status), rounds=15)
    return Row("`changes()` after one edit there", ours, "`git status` in the guest", git, 2)


def _test_suite(scratch):
    """MarkupSafe's, without its C extension. Bare runsc has the project in memory."""
    pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--no-binary=markupsafe"]
    subprocess.run([*pip, _PROJECT.replace("-", "==")], cwd=scratch, check=True)
    archive = scratch / f"{_PROJECT}.tar.gz"
    subprocess.run(["tar", "-xf", archive], cwd=scratch, check=True)
    image = Image(["pytest"], programs=["tar", "gzip"], files={"/opt/project.tgz": archive})
    in_guest = _TEST.format("/usr/local/bin/python")

    def in_bare_runsc(command):
        expect(bare.evaluate(f"os.system({command!r})"), "0")

    def on_host():
        # The host's pytest has plugins, which the guests lack.
        command = "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 " + _TEST.format(sys.executable)
        subprocess.run(command, shell=True, cwd=scratch / _PROJECT, check=True)

    with (
        Sandbox(backend="gvisor", image=image, workspace=scratch / _PROJECT) as sandbox,
        BareRunsc(image, scratch).restore() as bare,
    ):
        in_bare_runsc("PATH=/usr/bin tar -C /tmp --no-same-owner -xf /opt/project.tgz")
        ours, floor, host = interleaved(
            timed(lambda: expect(sandbox.exec(in_guest).status, "ok")),
            timed(lambda: in_bare_runsc(f"cd /tmp/{_PROJECT} && {in_guest}")),
            timed(on_host),
            rounds=9,
        )
    return Row("MarkupSafe's test suite", ours, "bare runsc", floor, 1.25, {"the host": host})


def rows():
    options = {"backend": "gvisor", "image": Image([], programs=["git", "tar"])}
    with tempfile.TemporaryDirectory() as folder:
        _repository(Path(folder))
        yield _copy(Path(folder), options)
        yield _changes(Path(folder), options)
    with tempfile.TemporaryDirectory() as folder:
        yield _test_suite(Path(folder))
