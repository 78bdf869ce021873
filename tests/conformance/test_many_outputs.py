"""With many files in /outputs the guest watches for changes, and must miss none of them."""

import pytest

FILL = """
import mmap, os, shutil, subprocess, time
os.chdir("/outputs")
for name in os.listdir():
    shutil.rmtree(name) if os.path.isdir(name) else os.unlink(name)
os.makedirs("deep/er")
def write(path, text="more"):
    with open(path, "a") as file:
        file.write(text)
for name in ("a", "b", "deep/er/c", *map(str, range(250))):
    write(name, "first")
"""


def changed(sandbox, code="pass"):
    # A file's time comes from a coarse clock.
    result = sandbox.run_code(f"import time; time.sleep(0.02)\n{code}")
    assert result.ok, result.text
    return sorted(file.path.removeprefix("/outputs/") for file in result.files)


def fill(sandbox):
    assert changed(sandbox, FILL)
    assert changed(sandbox) == []
    assert changed(sandbox) == []
    return sandbox


@pytest.fixture
def full(shared):
    return fill(shared)


@pytest.mark.parametrize(
    ("code", "paths"),
    [
        ("write('a'); write('new'); write('deep/er/c')", ["a", "deep/er/c", "new"]),
        ("open('a').read(); os.listdir('deep')", []),
        ("os.truncate('a', 1); os.chmod('b', 0o600)", ["a", "b"]),
        ("os.close(os.open('a', os.O_RDONLY | os.O_TRUNC))", ["a"]),
        ("write('part'); os.rename('part', 'a'); os.unlink('b')", ["a"]),
        ("os.link('a', 'link'); write('link')", ["a", "link"]),
        ("os.link('a', 'link'); write('link'); os.unlink('link')", ["a"]),
        ("os.symlink('/outputs/a', 'link'); write('link')", ["a"]),
        ("subprocess.run('echo >>b', shell=True)", ["b"]),
        ("for _ in range(1500): write('a'); write('b')\nwrite('7')", ["7", "a", "b"]),
    ],
)
def test_each_change_is_reported_once(full, code, paths):
    assert changed(full, code) == paths
    assert changed(full) == []
    assert changed(full, "write('9')") == ["9"]


@pytest.mark.contract
def test_new_and_moved_folders_are_followed(full):
    assert changed(full, "os.makedirs('x/y'); write('x/y/z')") == ["x/y/z"]
    assert changed(full, "write('x/y/z')") == ["x/y/z"]
    assert changed(full, "os.rename('x', 'deep/x')") == ["deep/x/y/z"]
    assert changed(full, "write('deep/x/y/z')") == ["deep/x/y/z"]


def test_a_file_that_stays_open_is_followed(full):
    assert changed(full, "log = open('a', 'w', buffering=1)") == ["a"]
    assert changed(full) == []
    assert changed(full, "print(file=log)") == ["a"]
    assert changed(full, "log.close()") == []


@pytest.mark.only_on("bubblewrap")
def test_a_write_to_a_mapped_file_is_found_although_it_makes_no_event(full):
    """gVisor does not change such a file's times, so no walk would find it there either."""
    code = "with open('a', 'r+b') as file: mapped = mmap.mmap(file.fileno(), 0)"
    assert changed(full, code) == []
    assert changed(full) == []
    assert changed(full, "mapped[0] = 33") == ["a"]
    full.run_code("mapped.close()")


@pytest.mark.needs("snapshots")
def test_a_fork_and_its_parent_each_go_on_watching(full):
    with full.fork() as fork:
        assert changed(fork, "write('a')") == ["a"]
        assert changed(full, "write('b')") == ["b"]
        assert changed(fork) == []


@pytest.mark.needs("root")
def test_a_folder_that_root_mounts_there_is_found(make_sandbox):
    sandbox = fill(make_sandbox(allow_root=True))
    mount = "import ctypes; ctypes.CDLL(None).mount(b'/tmp/x', b'/outputs/deep', None, 4096, None)"
    sandbox.files.write("/tmp/x/mounted", "1")
    result = sandbox.exec(["python", "-c", mount], user="root")
    assert [file.path for file in result.files] == ["/outputs/deep/mounted"]
