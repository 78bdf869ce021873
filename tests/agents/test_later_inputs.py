"""Inputs that come after the start never cost a sandbox its state."""

import logging

import pytest

from agent_sandbox import InvalidArgumentError, Policy, Sandbox, scope
from agent_sandbox._backends.gvisor.backend import GVisorMachine
from agent_sandbox._bridge import run

MIB = 1 << 20
# This is too much for a guest of 256 MiB to be sent, where it could be given a volume instead.
MEDIUM = 5 * MIB


def write(path, text, size):
    with path.open("wb") as file:
        file.write(text.encode())
        file.truncate(size)
    return path


def add(sandbox, inputs):
    run(sandbox._session.add_inputs(inputs))


def value(sandbox, code):
    result = sandbox.run_code(code)
    assert result.ok and not result.state_lost, result.text
    return result.value


def volumes(sandbox):
    folder = sandbox._session.running_guest.machine.folder
    return len([*folder.glob("inputs/*"), *folder.glob("volume-*")])


@pytest.mark.contract
@pytest.mark.needs("snapshots")
def test_an_open_file_outlasts_its_replacement_also_in_a_fork(small):
    with Sandbox(**small, inputs={"a": b"first", "kept": b"kept"}) as sandbox:
        value(sandbox, "import os; os.chdir('/inputs'); first = open('a')")
        add(sandbox, {"small": b"small"})
        add(sandbox, {"a": b"second".ljust(MEDIUM)})
        assert sandbox._session.running_guest.added_input_bytes == 0
        with sandbox.fork() as child:
            read = "[open(name).read(6) for name in sorted(os.listdir())]"
            assert value(child, f"first.read(), {read}") == "('first', ['second', 'kept', 'small'])"
            value(child, "first.close()")
            add(child, {"a": b"third!".ljust(MEDIUM)})
            assert value(child, read) == "['third!', 'kept', 'small']"
            assert (volumes(sandbox), volumes(child)) == (2, 1)


@pytest.mark.slow
@pytest.mark.needs("snapshots")
@pytest.mark.parametrize("names", ["abcde", "aaaaa"])
def test_five_turns_of_140_mb_keep_variables_and_files(tool, key, tmp_path, names, backend):
    with scope(key) as conversation:
        tool("turns = []; open('notes', 'w').write('kept')")
    for turn, name in enumerate(names):
        with scope(key, inputs=[write(tmp_path / name, str(turn), 140_000_000)]):
            result = tool(
                f"file = open('/inputs/{name}'); turns.append(file.read(1))\n"
                "''.join(turns), file.seek(0, 2), open('notes').read()"
            )
        assert (result.value, result.notes) == (
            repr(("01234"[: turn + 1], 140_000_000, "kept")),
            [] if name in names[:turn] else [f"New in /inputs: {name}."],
        )
    conversation.close()


@pytest.mark.slow
@pytest.mark.needs("snapshots")
def test_mapped_files_outlast_suspension_and_a_save_that_is_loaded_with_more(
    small, backend, tmp_path
):
    hold = (
        "import ctypes; mmap = ctypes.CDLL(None).mmap; mmap.restype = ctypes.c_void_p\n"
        "with open('/inputs/a') as file: at = mmap(None, 5, 1, 1, file.fileno(), ctypes.c_long(0))"
    )
    read = "ctypes.string_at(at, 5), open('/inputs/a').read(5)"
    with Sandbox(**small, inputs={"a": b"first"}) as sandbox:
        value(sandbox, hold)
        add(sandbox, {"a": b"again".ljust(MEDIUM)})
        run(sandbox._session.suspend())
        assert value(sandbox, read) == "(b'first', 'again')"
        sandbox.save(tmp_path / "save")
    large = write(tmp_path / "a", "large", 70 * MIB)
    with Sandbox.load(tmp_path / "save", backend=backend, inputs=[large]) as loaded:
        assert value(loaded, read) == "(b'first', 'large')"
        assert volumes(loaded) == 2
    (tmp_path / "save").unlink()


@pytest.mark.needs("snapshots")
def test_inputs_that_it_already_has_change_nothing(small, tmp_path):
    (tmp_path / "folder/empty").mkdir(parents=True)
    inputs = {"bytes": b"a", "deep/file": write(tmp_path / "folder/b", "b", 1)}
    inputs["folder"] = tmp_path / "folder"
    with Sandbox(**small, inputs=inputs) as sandbox, sandbox.fork() as child:
        for each in (sandbox, child):
            guest = each._session.running_guest
            before = guest.message_count
            add(each, inputs)
            assert guest.message_count == before


@pytest.mark.needs("mounts")
def test_a_shell_in_the_folder_sees_new_inputs_and_still_cannot_run_them(small, tmp_path):
    policy = Policy(memory_mb=256, allow_programs=["cat"])
    program = write(tmp_path / "program", "#!/bin/cat\n", MEDIUM)
    program.chmod(0o755)
    with Sandbox(**small | {"policy": policy}, inputs={"a": b"old"}) as sandbox:
        sandbox.run_code("cd /inputs", language="bash")
        add(sandbox, {"a": b"new", "program": program})
        result = sandbox.run_code("cat a; echo ' '$OLDPWD; ./program", language="bash")
    assert (result.stdout, result.exit_code) == ("new /workspace\n", 126)


@pytest.mark.slow
@pytest.mark.only_on("gvisor")
def test_with_no_slot_free_the_model_is_told_how_to_make_room(
    backend, tool, key, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(GVisorMachine, "volume_slots", 2)
    read = "open('/inputs/a').read(1)"
    with scope(key):
        tool("files = []")
    for text in "123":
        with scope(key, inputs={"a": text.encode(), f"name{text}": b""}):
            assert tool(f"files.append(open('/inputs/a')); {read}").value == repr(text)
    large = write(tmp_path / "a", "4", 70 * MIB)
    with scope(key, inputs=[large]), caplog.at_level(logging.WARNING):
        refused = tool(f"files.clear(); {read}")
        assert (refused.value, refused.state_lost) == ("'3'", False)
        assert "Close the files" in refused.notes[0] and "were not added" in caplog.text
        added = tool(f"files, {read}")
        assert (added.value, added.notes) == ("([], '4')", [])


@pytest.mark.only_on("gvisor")
def test_inputs_that_are_refused_are_not_taken_to_have_arrived(
    backend, sandbox, tmp_path, monkeypatch
):
    monkeypatch.setattr(GVisorMachine, "volume_slots", 0)
    sandbox.run_code("1")
    large = write(tmp_path / "large", "", 70 * MIB)
    for _ in range(2):
        with pytest.raises(InvalidArgumentError, match="70 MiB of the sandbox's memory"):
            add(sandbox, {"large": large})
    assert not list(sandbox._session.inputs.folder.iterdir())


@pytest.mark.contract
def test_a_later_turn_removes_an_input_and_the_state_stays(make_tool, backend, key):
    tool = make_tool(inputs={"own": b"0"})
    listing = "import glob; kept, sorted(glob.glob('**', root_dir='/inputs', recursive=True))"
    with scope(key, inputs={"old": b"1", "in/a": b"2", "in/b": b"3", "alone/c": b"4"}):
        tool("kept = 1")
    with scope(key, inputs=dict.fromkeys(["old", "in/a", "alone/c", "own", "never given"])):
        pass
    with scope(key):
        result = tool(listing)
    assert result.value == "(1, ['in', 'in/b'])"
    assert "have been removed" in result.render()
    with scope(key, inputs={"old": b"1"}):
        assert tool(listing).value == "(1, ['in', 'in/b', 'old'])"
