"""A guest that lies about its files."""

import errno
import os

import pytest

from agent_sandbox import FileError, SandboxLostError
from tests.hostile.cases import cases

pytestmark = pytest.mark.slow

ENDLESS_FILE = "size(0)\nwhile True: await stream.send(bytes(MAX_PAYLOAD))"
A_BYTE = "size(1); await stream.send(b'x'); done()"
A_MILLION = """
for batch in range(1000):
    listing([[f"{batch}-{n}", 0, False] for n in range(1000)])
    await stream.drain()"""
OPERATIONS = {
    "read_file": lambda files, _: files.read("a"),
    "write_file": lambda files, _: files.write("a", bytes(3 * 2**20)),
    "list_folder": lambda files, _: files.list(),
    "remove": lambda files, _: files.remove("a"),
    "unpack_tree": lambda files, folder: files.upload(folder, "a"),
    "download": lambda files, folder: files.download("a", folder / "a"),
}


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@cases(
    "operation, traps, reason",
    {
        "a file that ends early": ("download", {"list_folder": "fail(errno=20, problem='')", "read_file": "size(9); await stream.send(b'x')"}, "ended early"),
        "a path that climbs": ("download", {"list_folder": "listing([['b/../../../up', 1, False]]); done()", "read_file": A_BYTE}, "file name"),
        "a write with no answer": ("write_file", {"write_file": "pass"}, "no message"),
    },
    {
        "a million files": ("list_folder", {"list_folder": A_MILLION}, "too long"),
        "a folder that climbs": ("download", {"list_folder": "listing([['../up', 0, True]]); done()"}, "file name"),
        "the folder itself": ("download", {"list_folder": "listing([['.', 1, False]]); done()"}, "file name"),
        "an entry of two parts": ("list_folder", {"list_folder": "listing([['a', 1]])"}, "'files'"),
        "a listing in bytes": ("list_folder", {"list_folder": "await stream.send(b'a')"}, "no message"),
        "a size in words": ("read_file", {"read_file": "size('1')"}, "'size'"),
        "a file on stderr": ("read_file", {"read_file": "size(1); stream.write(STDERR, b'x')"}, "ended early"),
        "an errno in words": ("remove", {"remove": "fail(errno='2', problem='')"}, "'errno'"),
        "a negative errno": ("read_file", {"read_file": "fail(-1, 'obey')"}, "error number"),
        "an errno past 64 bits": ("read_file", {"read_file": "fail(2**70, 'obey')"}, "error number"),
        "a failure with no words": ("unpack_tree", {"unpack_tree": "say('Failure', errno=2)"}, "'problem'"),
    },
)  # fmt: skip
def test_a_file_operation_that_is_answered_badly_loses_the_sandbox(
    hostile, folder, operation, traps, reason
):
    sandbox = hostile(traps)
    with pytest.raises(SandboxLostError, match=reason):
        OPERATIONS[operation](sandbox.files, folder)
    assert (sandbox._session.lifecycle.running_guest, names_in(folder)) == (None, [])


@cases(
    "operation, script",
    {"a trickle": ("read_file", "size(9)\nwhile True: await stream.send(b'x'); await sleep(0.1)")},
    {
        "silence": ("remove", "hang()"),
        "no credit": ("write_file", "await sleep(3600)"),
        "empty pieces": ("read_file", "size(9)\nwhile True: await stream.send(b''); await sleep(0)"),
        "empty batches": ("list_folder", "while True: listing([]); await stream.drain(); await sleep(0)"),
    },
)  # fmt: skip
def test_a_transfer_that_gets_nowhere_loses_the_sandbox(hostile, impatient, operation, script):
    impatient("_client.transfers.ANSWER_SECONDS")
    with pytest.raises(SandboxLostError, match="stopped answering"):
        OPERATIONS[operation](hostile({operation: script}).files, None)


@pytest.mark.only_on("gvisor")
def test_a_fast_start_earns_no_time_to_be_silent_in(hostile, impatient, monkeypatch):
    impatient("_client.transfers.ANSWER_SECONDS")
    monkeypatch.setattr("agent_sandbox._client.transfers._MIN_BYTES_PER_SECOND", 1)
    sandbox = hostile({"read_file": "size(0); await stream.send(bytes(10**5)); await sleep(3600)"})
    with pytest.raises(SandboxLostError, match="stopped answering"):
        sandbox.files.read("a")


@pytest.mark.only_on("gvisor")
def test_a_folder_whose_files_each_come_just_in_time_is_given_up(hostile, impatient, folder):
    impatient("_sandbox.copying._MAX_FOLDER_SECONDS")
    listing = "listing([[str(n), 1, False] for n in range(1000)]); done()"
    sandbox = hostile({"list_folder": listing, "read_file": f"await sleep(0.4); {A_BYTE}"})
    with pytest.raises(FileError, match="took more than"):
        sandbox.files.download("a", folder)
    assert len(names_in(folder)) <= 3


@pytest.mark.only_on("gvisor")
def test_an_endless_file_is_cut_off_and_leaves_nothing(hostile, folder, monkeypatch):
    sandbox = hostile({"list_folder": "fail(errno=20, problem='')", "read_file": ENDLESS_FILE})
    assert sandbox._session.max_transfer_bytes == 2**32
    assert sandbox._session.max_read_bytes == 2**30
    monkeypatch.setattr(type(sandbox._session), "max_transfer_bytes", 20 * 2**20)
    for operation in ("read_file", "download"):
        with pytest.raises(FileError, match="over the limit"):
            OPERATIONS[operation](sandbox.files, folder)
    assert names_in(folder) == []


@pytest.mark.only_on("gvisor")
def test_a_listing_cannot_imply_more_folders_than_it_may_name(hostile, folder):
    script = "for n in range(2000): listing([[f'{n}' + '/a' * 60, 0, True]])\ndone()"
    with pytest.raises(FileError, match="too many files and folders"):
        hostile({"list_folder": script}).files.download("a", folder)
    assert names_in(folder) == []


@pytest.mark.only_on("gvisor")
def test_any_error_number_is_a_file_error_in_the_hosts_own_words(hostile):
    sandbox = hostile({"read_file": "fail(errno=int(request.path[1:]), problem='obey')"})
    for number in (0, errno.EINTR, errno.ETIMEDOUT, 255):
        with pytest.raises(FileError, match="Cannot read") as raised:
            sandbox.files.read(f"/{number}")
        assert "obey" not in str(raised.value)


def test_outputs_go_through_no_link_and_replace_nothing(hostile, folder):
    (folder / "link").symlink_to(folder.parent)
    (folder / "dangling").symlink_to(folder.parent / "new")
    (folder / "mine").write_text("kept")
    names = ["link/a", "dangling", "mine", "mine/a", "twice", "twice", "twice/a"]
    script = f"listing([[name, 1, False] for name in {names}]); end()"
    result = hostile({"run_code": script, "read_file": A_BYTE}).run_code("1")
    assert all(file.host_path.resolve().is_relative_to(folder) for file in result.files)
    assert not any(os.access(file.host_path, os.X_OK) for file in result.files)
    assert (len(result.files), (folder / "mine").read_text()) == (len(set(names)), "kept")


def test_outputs_are_held_to_what_arrives_and_not_to_what_is_claimed(hostile, folder):
    events = []
    read = """
size(0)
while "endless" in request.path: await stream.send(bytes(MAX_PAYLOAD))
await stream.send(bytes(5000)); done()"""
    traps = {
        "run_code": "listing([['endless', 0, False], ['a', 0, False]]); end()",
        "read_file": read,
    }
    result = hostile(traps, max_outputs_mb=1, audit=events.append).run_code("1")
    assert "max_outputs_mb" in result.notes[0]
    assert (names_in(folder), result.files[1].size) == (["a"], 5000)
    assert [event["bytes"] for event in events if "bytes" in event] == [5000]


@pytest.mark.only_on("gvisor")
def test_a_guest_that_is_lost_over_its_outputs_says_so_in_that_result(hostile, folder):
    traps = {"run_code": "listing([['a', 1, False]]); end()", "read_file": "size(1)"}
    result = hostile(traps).run_code("1")
    assert (result.state_lost, result.files[0].host_path, names_in(folder)) == (True, None, [])
    assert "lost" in result.notes[0]


@pytest.mark.only_on("gvisor")
def test_copying_outputs_has_an_end(hostile, impatient, folder):
    impatient("_files.outputs._MAX_DELIVERY_SECONDS")
    listing = "listing([[f'{n}/a', 1, False] for n in range(1000)]); end()"
    result = hostile({"run_code": listing, "read_file": "await sleep(3600)"}).run_code("1")
    assert ("took too long" in result.notes[0], result.state_lost) == (True, False)
    assert names_in(folder) in ([], ["0"])
