"""A folder goes into a real guest, and its changes come back."""

import random
import shutil

import pytest

from agent_sandbox import (
    ConflictError,
    FileError,
    Image,
    InvalidArgumentError,
    Sandbox,
    SandboxLostError,
    current_sandbox,
    scope,
)
from agent_sandbox._client import transfers
from agent_sandbox._workspace import reading
from agent_sandbox.integrations.langchain import sandbox_tool
from tests.workspace.folders import git, read, repository, write

NAMES = ["a", "A", "b c", "é", 'q"\\', "new\nline", "\udcff", "-x"]
LINES = [b"x\n", b"y\r\n", b"\n", b"\xff\n", b"--- a\n", *(b"%d\n" % n for n in range(20))]
BECOME = """
import os, shutil
for name in os.listdir():
    os.unlink(name) if os.path.islink(name) or os.path.isfile(name) else shutil.rmtree(name)
for path, content in {tree!r}.items():
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    if isinstance(content, tuple):
        os.symlink(content[0], path)
    else:
        with open(path, "wb") as file:
            file.write(content)
        os.chmod(path, 0o755 if content.startswith(b"#!") else 0o644)
"""


def edited(tree, chance):
    tree = dict(tree)
    for _ in range(chance.randrange(1, 8)):
        path = "/".join(chance.choices(NAMES, k=chance.choice([1, 1, 2, 3])))
        if tree and chance.random() < 0.6:
            path = chance.choice(sorted(tree))
        earlier = tree.pop(path, b"")
        lines = earlier.splitlines(keepends=True) if isinstance(earlier, bytes) else []
        at = chance.randrange(len(lines) + 1)
        lines[at : at + chance.randrange(3)] = chance.choices(LINES, k=chance.randrange(30))
        text = b"".join(lines)
        kinds = [text, text, text[:-1], b"#!" + text, b"\0" + text, b"", (chance.choice(NAMES),)]
        content = chance.choice([*kinds, None])
        for other in list(tree):
            if other.startswith(f"{path}/") or path.startswith(f"{other}/"):
                del tree[other]
        if content is not None:
            tree[path] = content
    return tree


def programs(top):
    files = (path for path in top.rglob("*") if path.is_file() and not path.is_symlink())
    return {path.relative_to(top) for path in files if path.stat().st_mode & 0o100}


@pytest.mark.slow
@pytest.mark.contract
def test_after_any_edits_apply_and_the_patch_both_give_the_guests_tree(
    make_sandbox, backend, tmp_path
):
    chance = random.Random(0)
    tree = edited(edited({}, chance), chance)
    top = write(tmp_path / "top", tree)
    patched = write(tmp_path / "patched", tree)
    sandbox = make_sandbox(workspace=top)
    for round_ in range(25 if backend == "gvisor" else 2):
        earlier, tree = tree, edited(tree, chance)
        assert sandbox.run_code(BECOME.format(tree=tree)).ok
        changes = sandbox.changes()
        different = {path for path in earlier | tree if earlier.get(path) != tree.get(path)}
        assert {file.path for file in changes.files} == different
        git(patched, "apply", "--whitespace=nowarn", "--allow-empty", input=changes.patch)
        assert (read(top), changes.apply()) == (earlier, [])
        assert read(top) == read(patched) == tree
        assert programs(top) == programs(patched) == programs(write(tmp_path / str(round_), tree))


@pytest.fixture
def project(tmp_path):
    return write(tmp_path / "project", {"a.py": b"1\n", ".gitignore": b"build/\n", "build/o": b""})


def test_what_is_ignored_goes_neither_way_and_home_is_outside(make_sandbox, project):
    sandbox = make_sandbox(workspace=project)
    assert sandbox.files.list() == [".gitignore", "a.py"]
    assert sandbox.exec("mkdir build v; echo '*' >v/.gitignore; touch build/x v/y ~/.cached").ok
    installed = sandbox.exec("d=$(python -m site --user-site); mkdir -p $d; echo n=7 >$d/m.py")
    assert installed.ok
    assert sandbox.run_code("import m, os; m.n, os.getcwd()").value == "(7, '/workspace')"
    assert sandbox.changes().files == []


@pytest.mark.slow
def test_a_conflict_applies_nothing_and_can_be_resolved(make_sandbox, project):
    sandbox = make_sandbox(workspace=project)
    assert sandbox.exec("echo 2 >a.py; touch b .envrc").ok
    (project / "a.py").write_text("mine")
    with pytest.raises(ConflictError, match=r"'a\.py'"):
        sandbox.changes().apply()
    assert not (project / "b").exists()
    (project / "a.py").write_text("2\n")
    assert sandbox.changes().apply() == [".envrc"]
    assert sandbox.changes().files == [(".envrc", "added")]


@pytest.mark.slow
async def test_changes_outlive_their_sandbox(make_sandbox, project):
    sandbox = make_sandbox(workspace=project)
    await sandbox.files.aremove("a.py")
    changes = await sandbox.achanges()
    await sandbox.aclose()
    assert changes.files == [("a.py", "deleted")]
    assert (await changes.aapply(), (project / "a.py").exists()) == ([], False)


@pytest.mark.slow
@pytest.mark.needs("snapshots")
def test_the_base_follows_a_fork_a_save_and_a_checkpoint(make_sandbox, project, tmp_path, backend):
    sandbox = make_sandbox(workspace=project)
    assert sandbox.exec("rm a.py").ok
    checkpoint = sandbox.checkpoint()
    sandbox.save(tmp_path / "save", files_only=True)
    (project / "later").touch()
    with (
        sandbox.fork() as fork,
        Sandbox.load(tmp_path / "save", workspace=project, backend=backend) as loaded,
    ):
        assert fork.changes().files == loaded.changes().files == [("a.py", "deleted")]
    sandbox.files.write("b", "")
    stale = sandbox.changes()
    sandbox.restore(checkpoint)
    stale.apply()
    # It must not seem to have deleted the file that it never had.
    assert sandbox.changes().files == [("a.py", "deleted")]


@pytest.mark.slow
def test_lost_work_does_not_pass_for_no_work(make_sandbox, project, eventually):
    sandbox = make_sandbox(workspace=project)
    sandbox.files.write("b", "")
    guest = sandbox._session.running_guest
    guest.machine.process.kill()
    eventually(lambda: guest.lost)
    result = sandbox.exec("ls")
    assert (result.stdout, result.state_lost) == ("a.py\n", True)
    with pytest.raises(SandboxLostError, match="changes are gone"):
        sandbox.changes()
    assert sandbox.changes().files == []


@pytest.mark.slow
def test_an_apply_stands_if_the_guest_cannot_record_it(make_sandbox, project, caplog):
    sandbox = make_sandbox(workspace=project)
    sandbox.files.write("a.py", "2\n")
    changes = sandbox.changes()
    sandbox.files.remove("/tmp/.workspace-base")
    assert (changes.apply(), (project / "a.py").read_text()) == ([], "2\n")
    assert "may list them again" in caplog.text
    assert changes.patch.endswith(b"-1\n+2\n")


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        ("rm /tmp/.workspace-base", "record of the workspace"),
        ("truncate -s 1T a.py", "too large"),
        ("chmod 0 a.py", "Permission denied"),
    ],
)
def test_a_tree_that_cannot_be_read_is_an_error(make_sandbox, project, command, problem):
    sandbox = make_sandbox(workspace=project)
    assert sandbox.exec(command).ok
    with pytest.raises(FileError, match=problem):
        sandbox.changes()


def test_wrong_arguments_name_their_cause(sandbox, project):
    with pytest.raises(InvalidArgumentError, match="workspace="):
        sandbox.changes()
    with pytest.raises(InvalidArgumentError, match="must be a folder"):
        Sandbox(workspace=project / "a.py")


def test_a_folder_that_has_gone_is_an_error_and_no_empty_workspace(project, small):
    sandbox = Sandbox(workspace=project, **small)
    shutil.rmtree(project)
    for _ in range(2):
        with pytest.raises(FileNotFoundError, match="copy the workspace"):
            sandbox.exec("true")
    sandbox.close()


@pytest.mark.slow
def test_commits_come_back_as_a_bundle(backend, tmp_path):
    top = repository(tmp_path / "top", {"a": b"1", "run": b"#!", "current": ("a",)})
    git(top, "config", "user.name", 'A "quoted" name')
    git(top, "config", "user.email", "test@example.invalid")
    image = Image(programs=["git"], packages=[])
    with Sandbox(image=image, backend=backend, workspace=top) as sandbox:
        assert sandbox.exec("git status --short; git fsck").text == ""
        with pytest.raises(FileError, match="no new commit"):
            sandbox.changes().bundle(tmp_path / "bundle")
        assert sandbox.exec("echo 2 >a; git commit -qam second").ok
        sandbox.changes().bundle(tmp_path / "bundle")
    git(top, "pull", "-q", tmp_path / "bundle", "main")
    assert git(top, "log", "--format=%an: %s") == 'A "quoted" name: second\nTest: first\n'
    assert (top / "a").read_text() == "2\n"


@pytest.mark.slow
@pytest.mark.only_on("gvisor")
def test_more_files_than_the_limit_are_refused(make_sandbox, project, monkeypatch):
    for module in (transfers, reading):
        monkeypatch.setattr(module, "MAX_ENTRIES", 1000)
    sandbox = make_sandbox(workspace=project)
    assert sandbox.run_code("for n in range(5000): open(str(n), 'w').close()").ok
    with pytest.raises(FileError, match="too many"):
        sandbox.changes()
    assert sandbox.exec("echo '[0-9]*' >>.gitignore").ok
    assert sandbox.changes().files == [(".gitignore", "modified")]


@pytest.mark.slow
def test_a_tools_sandbox_has_the_workspace(options, project, tmp_path):
    tool = sandbox_tool(**options, workspace=project, store=tmp_path / "store")
    with scope("conversation"):
        tool.invoke({"code": "open('a.py', 'a').write('2')"})
        assert current_sandbox(tool).changes().apply() == []
        assert current_sandbox(tool).changes().files == []
    assert (project / "a.py").read_text() == "1\n2"
