"""A repository of 10,000 small files into a guest, and one edit back, on gVisor."""

import subprocess
import tempfile
from pathlib import Path

from measure import Row, expect, interleaved, timed

from agent_sandbox import Image, Sandbox

_FILES = 10_000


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


def rows():
    options = {"backend": "gvisor", "image": Image([], programs=["git", "tar"])}
    with tempfile.TemporaryDirectory() as folder:
        _repository(Path(folder))
        yield _copy(Path(folder), options)
        yield _changes(Path(folder), options)
