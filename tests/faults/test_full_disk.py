"""The disk is a small tmpfs, in a mount namespace of the owner's own."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.only_on("gvisor")]

HELPERS = """
import contextlib, errno, pathlib, shutil, time
disk = pathlib.Path(os.environ["DISK"])

@contextlib.contextmanager
def only(free):
    with open(disk / "ballast", "wb") as ballast:
        os.posix_fallocate(ballast.fileno(), 0, shutil.disk_usage(disk).free - free)
    yield
    (disk / "ballast").unlink()

def is_refused(action, *arguments):
    try:
        action(*arguments)
    except FileError as error:
        assert error.errno == errno.ENOSPC and "Free some space" in str(error), error
        return True
"""


def on_tmpfs(disk, size, prepare="true"):
    script = f'mount -t tmpfs -o mode=700,size={size} disk {disk} && {prepare} && exec "$@"'
    return ("env", f"DISK={disk}", "unshare", "-rm", "sh", "-c", script, "sh")


def test_a_full_cache_refuses_each_thing_by_name_and_all_works_once_there_is_room(
    template, own_cache, run_owner, tmp_path
):
    code = f"""{HELPERS}
def start(**options):
    with Sandbox(**small, **options) as sandbox:
        return sandbox.run_code("6 * 7").value

def left():
    return [*disk.glob("*/*.partial-*"), *disk.glob("run/*/*")]

for free in (0, 1 << 20):
    with only(free):
        assert is_refused(start) and not left(), left()
assert start() == "42"
with only(1 << 20):
    assert is_refused(lambda: start(inputs={{"a": bytes(2 << 20)}})) and not left(), left()
with only(0):
    assert is_refused(start) and not left(), left()

save = pathlib.Path({str(tmp_path / "a.save")!r})
with Sandbox(**small) as sandbox:
    sandbox.run_code("x = 42; open('a', 'wb').write(b'a' * (2 << 20))")
    with only(1 << 20):
        assert is_refused(sandbox.fork) and is_refused(sandbox.save, save) and not save.exists()
        from agent_sandbox._checkpoints import snapshots
        snapshots._check_free_space = lambda *_: None  # as if it filled up just after that
        assert is_refused(sandbox.fork)
    result = sandbox.run_code("x")
    assert result.value == "42" or result.state_lost
    sandbox.run_code("x = 42")
    sandbox.save(save)
with only(1 << 20):
    assert is_refused(lambda: Sandbox.load(save, backend="gvisor"))
with Sandbox.load(save, backend="gvisor") as loaded:
    assert loaded.run_code("x").value == "42"
while left():
    time.sleep(0.05)
"""
    links = own_cache(without=["snapshots"])
    (disk := tmp_path / "disk").mkdir()
    run_owner(code, disk, *on_tmpfs(disk, "900m", f"cp -a {links}/. {disk}"))
    (tmp_path / "a.save").unlink()


def test_a_disk_too_small_for_the_image_is_one_error(template, run_owner, tmp_path):
    code = f"""{HELPERS}
os.environ["AGENT_SANDBOX_RUNSC"] = {str(template.launcher.runsc.path)!r}
assert is_refused(Sandbox(**small).run_code, "1") and not list(disk.glob("*/*.partial-*"))
"""
    run_owner(code, tmp_path, *on_tmpfs(tmp_path, "20m"))


def test_a_full_disk_gets_no_part_of_an_output_a_download_or_a_save(own_cache, run_owner, tmp_path):
    code = f"""{HELPERS}
with Sandbox(**small, outputs=disk) as sandbox:
    sandbox.run_code("x = 42; open('/outputs/kept', 'w').write('old')")
    with only(0):
        result = sandbox.exec("echo new >/outputs/kept; echo a >/outputs/a; yes | head -c 2M >/outputs/b")
        assert result.ok and [file.host_path for file in result.files] == [None] * 3, result
        assert all("Free some space" in note for note in result.notes) and result.notes
        assert is_refused(sandbox.files.download, "/outputs/a", disk / "kept")
        assert is_refused(sandbox.files.download, "/outputs", disk)
        assert is_refused(sandbox.save, disk)
    assert os.listdir(disk) == ["kept"] and (disk / "kept").read_text() == "old"
    result = sandbox.run_code("x")
    assert result.value == "42"
    # The next call delivers what the full disk refused.
    assert [file.host_path.name for file in result.files] == ["a", "b", "kept"], result
    assert (disk / "kept").read_text() == "new\\n" and (disk / "b").stat().st_size == 2 << 20
    assert sandbox.run_code("x").files == []
"""
    (disk := tmp_path / "disk").mkdir()
    home = own_cache(without=["snapshots"])
    run_owner(code, home, *on_tmpfs(disk, "4m"))
