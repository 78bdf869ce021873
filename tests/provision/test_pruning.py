import os
import shutil
import subprocess
import sys
import tracemalloc

import pytest

from agent_sandbox import Image, InvalidArgumentError, Policy, Sandbox
from agent_sandbox._backends.gvisor.binary import find_runsc
from agent_sandbox._cache import cache, pruning
from agent_sandbox._cache.cache import cached
from agent_sandbox._cache.pins import BuiltEntry, Pin

MIB = 1024 * 1024
HOLDER = """
import sys
from agent_sandbox._cache.cache import cached
from agent_sandbox._cache.pruning import building

with building():
    print(cached("layers", "held", lambda entry: (entry / "data").write_text("1")), flush=True)
    sys.stdin.readline()
"""


@pytest.fixture(autouse=True)
def home(request, tmp_path, monkeypatch):
    if not request.node.get_closest_marker("unit"):
        monkeypatch.setenv("AGENT_SANDBOX_RUNSC", str(find_runsc().path))
    monkeypatch.setenv("AGENT_SANDBOX_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("AGENT_SANDBOX_CACHE_GB", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def use(tmp_path, eventually):
    """Builds or uses an entry of 1 MiB, later by the file system's clock than all before it."""

    def clock():
        (tmp_path / "clock").touch()
        return (tmp_path / "clock").stat().st_ctime

    def use(key, build=lambda entry: (entry / "data").write_bytes(os.urandom(MIB))):
        eventually(lambda: all(clock() > entry.last_used for entry in pruning.entries()))
        with pruning.building():
            return cached("layers", key, build)

    return use


@pytest.fixture
def walked(monkeypatch):
    """The name of each finished entry that is walked from now on, once for each walk."""
    names = []
    disk_use = cache.disk_use

    def counting(folder):
        if not folder.suffix:
            names.append(folder.name)
        return disk_use(folder)

    monkeypatch.setattr(cache, "disk_use", counting)
    return names


def keys():
    return {entry.path.name for entry in pruning.entries()}


def images(*arguments):
    program = "from agent_sandbox._cli.main import main; main()"
    command = [sys.executable, "-c", program, "images", *arguments]
    environment = os.environ | {"COLUMNS": "200"}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def test_a_build_past_the_bound_removes_what_was_used_longest_ago(use, monkeypatch):
    monkeypatch.setenv("AGENT_SANDBOX_CACHE_GB", str(3.5 / 1024))
    monkeypatch.setattr(pruning, "_GRACE_SECONDS", 0)
    for key in "abcad":
        use(key)
    assert keys() == set("acd")


def test_what_was_just_built_stays_even_past_the_bound(use, monkeypatch):
    monkeypatch.setenv("AGENT_SANDBOX_CACHE_GB", "0")
    use("a"), use("b")
    assert keys() == set("ab")


def test_a_file_that_entries_share_counts_once_and_until_the_last_goes(use):
    first = use("a")
    for key in "bc":
        use(key, lambda entry: os.link(first / "data", entry / "data"))
    use("d")
    assert pruning.shrink(2.5 * MIB) == []
    pruning.shrink(1.5 * MIB)
    assert keys() == {"d"}


def test_pruning_holds_a_shared_file_in_memory_once_and_not_for_each_entry(use):
    def peak_of_pruning():
        pruning.size(pruning.entries())  # The walks are not what is measured.
        tracemalloc.start()
        assert pruning.shrink(pruning.size(pruning.entries()[:1]) * 3 // 2) == []
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    def link(entry):
        shutil.copytree(first, entry, copy_function=os.link, dirs_exist_ok=True)

    first = use("first", lambda entry: [(entry / str(n)).write_text("x") for n in range(1000)])
    use("second", link)
    with_two = peak_of_pruning()
    for number in range(10):
        use(f"copy{number}", link)
    assert peak_of_pruning() < 1.5 * with_two


def test_nothing_is_walked_while_nothing_can_be_pruned(use, walked, monkeypatch):
    monkeypatch.setenv("AGENT_SANDBOX_CACHE_GB", "0")
    use("a"), use("b")
    monkeypatch.setattr(pruning, "_GRACE_SECONDS", 0)
    pin = Pin(BuiltEntry.at(entry.path) for entry in pruning.entries())
    use("c")
    pin.release()
    assert (keys(), walked) == (set("abc"), [])


def test_a_full_cache_walks_each_entry_once_and_keeps_no_trace_of_a_pruned_one(
    use, walked, home, monkeypatch
):
    monkeypatch.setenv("AGENT_SANDBOX_CACHE_GB", str(2.5 / 1024))
    monkeypatch.setattr(pruning, "_GRACE_SECONDS", 0)
    for key in "abcde":
        use(key)
    assert (keys(), sorted(walked)) == (set("de"), list("abcde"))
    assert {path.stem for path in home.glob("layers/*") if path.suffix != ".lock"} == set("de")


def test_a_copied_cache_or_a_damaged_measurement_is_walked_again(use, walked, home, monkeypatch):
    use("a")
    size = pruning.size(pruning.entries())
    copy = shutil.copytree(home, home.with_name("copy"))
    monkeypatch.setenv("AGENT_SANDBOX_HOME", str(copy))
    use("b", lambda entry: os.link(copy / "layers/a/data", entry / "data"))
    assert pruning.size(pruning.entries()) < size + MIB
    (copy / "layers/b.usage").write_text("[")
    assert pruning.size(pruning.entries()) < size + MIB
    assert sorted(walked) == list("aabb")


def test_another_process_keeps_its_entry_until_it_dies():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as holder:
        assert holder.stdout.readline()
        assert pruning.shrink(0) == []
        holder.kill()
    assert [entry.name for entry in pruning.shrink(0)] == ["layers/held"]


def test_an_entry_is_held_until_its_last_holder_lets_go(use):
    first, second = (Pin([BuiltEntry.at(use("a"))]) for _ in range(2))
    first.release(), first.release()
    assert pruning.shrink(0) == []
    second.release()
    assert pruning.shrink(0)


def test_a_later_build_of_the_same_name_is_not_taken_for_the_first(use):
    first = BuiltEntry.at(use("a"))
    pruning.shrink(0)
    use("b"), use("a")
    with pytest.raises(FileNotFoundError):
        Pin([BuiltEntry.at(use("b")), first])
    assert not any(entry.in_use for entry in pruning.entries())


def test_pruning_clears_a_killed_build_and_spares_one_under_way(use, home):
    def build(entry):
        killed = home / "layers/killed.partial-1"
        killed.mkdir()
        pruning.shrink(0)
        assert (entry.exists(), killed.exists()) == (True, False)

    assert use("a", build).is_dir()


@pytest.mark.parametrize("value", ["20GB", "-1", "nan"])
def test_a_bound_that_is_no_size_is_refused(use, monkeypatch, value):
    monkeypatch.setenv("AGENT_SANDBOX_CACHE_GB", value)
    with pytest.raises(InvalidArgumentError, match="a number of GiB"):
        use("a")


@pytest.mark.slow
def test_the_command_spares_a_running_sandbox_and_its_owner_rebuilds_what_went(caplog):
    def new_sandbox():
        return Sandbox(Policy(memory_mb=256), image=Image.minimal(), backend="gvisor")

    assert images().stdout.startswith("0 images in ")
    with new_sandbox() as sandbox:
        _, row, total = images("list").stdout.splitlines()
        key, label, snapshots, *_ = row.split()
        assert (label, snapshots, row.split()[-2:]) == ("minimal", "1", ["in", "use"])
        assert total.endswith("MiB (bound 20.0 GiB)")
        assert images("prune").stdout == f"Nothing to remove\n = {key} minimal is in use\n"
        assert images("prune", key[:4]).returncode == 1
        assert sandbox.run_code("import decimal; 1").value == "1"
    assert images("prune", "z").stderr.startswith("error: No image has an ID that starts with 'z'")
    assert images("prune", "--keep-gb", "5").stdout == "Nothing to remove\n"
    assert images("prune", key).stdout.startswith("Removed 1 image (")
    assert keys() == set()
    with new_sandbox() as sandbox:
        assert sandbox.run_code("2").value == "2"
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []
