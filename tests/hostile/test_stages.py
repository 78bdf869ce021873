"""A guest that misbehaves as it is configured, snapshotted, reconfigured or saved."""

import zlib

import pytest

from agent_sandbox import BackendUnavailableError, FileError, Sandbox, SandboxLostError
from tests.hostile.cases import cases
from tests.images.samples import file, layer, symlink

pytestmark = [pytest.mark.slow, pytest.mark.needs("snapshots")]

REFUSAL = "fail(errno=5, problem='no' + '\\ud800\\x1b[2J' * 9999)"


@cases(
    "script, cause",
    {"nonsense": ("raw(b'\\xff' * 9)", "unknown kind")},
    {
        "no answer": ("pass", "no message"),
        "a refusal in escapes": (REFUSAL, r"\[2J"),
        "silence": ("hang()", "stopped answering"),
    },
)
def test_a_configuration_that_is_answered_badly_fails_the_start(
    hostile, impatient, running_guests, script, cause
):
    if script == "hang()":
        impatient("Configure")
    others = set(running_guests())
    with pytest.raises(BackendUnavailableError, match=cause) as raised:
        hostile({"configure": script}).run_code("1")
    assert str(raised.value).replace("\n", "").isprintable() and len(str(raised.value)) < 5000
    assert set(running_guests()) <= others


@cases(
    "script, reason",
    {"talk after it": ("raw(encode(QUIESCE, 0) + encode(OPEN, 2))", "out of turn")},
    {
        "silence": ("hang()", "stopped answering"),
        "a hello": ("channel._send_hello(channel._channel_id)", "out of turn"),
        "a flood": ("for n in count(2, 2): frame(OPEN, on=n)", "streams at once"),
    },
)
def test_a_guest_that_will_not_be_quiet_is_lost_and_not_saved(
    hostile, impatient, folder, script, reason
):
    if script == "hang()":
        impatient("_checkpoints.snapshots.ANSWER_SECONDS")
    with pytest.raises(SandboxLostError, match=reason):
        hostile({"quiesce": script}).save(folder / "save")
    assert list(folder.iterdir()) == []


@cases(
    "script, reason",
    {"another channel": ("channel._send_hello('other')", "another channel")},
    {
        "another version": (
            "frame(HELLO, message('Hello', version=1, channel_id=channel._channel_id), on=0)",
            "version",
        ),
        "deep JSON": ("frame(HELLO, b'[' * MAX_PAYLOAD, on=0)", "nested"),
        "no hello": ("frame(OPEN, on=2)", "out of turn"),
    },
)
def test_a_bad_hello_after_a_snapshot_ends_both_the_fork_and_its_source(
    hostile, eventually, script, reason
):
    sandbox = hostile({"hello": script})
    with pytest.raises(BackendUnavailableError, match=reason):
        sandbox.fork()
    assert reason in eventually(lambda: sandbox._session.lifecycle._guest.channel.broken)


@pytest.mark.only_on("gvisor")
@pytest.mark.parametrize("script", [REFUSAL, "raw(b'\\xff' * 9)"], ids=["refusal", "nonsense"])
def test_a_fork_that_cannot_be_reconfigured_harms_neither_its_source_nor_later_sandboxes(
    hostile, script
):
    sandbox = hostile({"reconfigure": script})
    sandbox.run_code("x = 1")
    with pytest.raises(BackendUnavailableError, match="could not be set up"):
        sandbox.fork()
    assert sandbox.run_code("x").value == "1"
    assert sandbox._session.lifecycle.template.snapshot.exists()


@pytest.mark.only_on("gvisor")
def test_an_endless_archive_is_cut_off_and_replaces_no_save(hostile, folder, monkeypatch):
    sandbox = hostile({"pack_files": "size(0)\nwhile True: await stream.send(bytes(MAX_PAYLOAD))"})
    monkeypatch.setattr(type(sandbox._session), "max_transfer_bytes", 10 * 2**20)
    (folder / "save").touch()
    with pytest.raises(FileError, match=f"over the limit of {20 * 2**20}"):
        sandbox.save(folder / "save")
    assert [(path.name, path.stat().st_size) for path in folder.iterdir()] == [("save", 0)]


@pytest.mark.only_on("gvisor")
def test_an_archive_that_names_the_hosts_files_is_unpacked_only_in_a_guest(
    hostile, folder, backend
):
    outside = folder.parent
    archive = layer(
        file(f"{outside}/absolute", b"x"),
        file(f"workspace/{'../' * 20}{outside}/climbing", b"x"),
        symlink("workspace/link", outside),
        file("workspace/link/through", b"x"),
    )
    script = f"import zlib; size(0); await stream.send(zlib.decompress({zlib.compress(archive)!r})); done()"
    hostile({"pack_files": script}).save(folder / "save")
    with Sandbox.load(folder / "save", backend=backend, files_only=True, outputs=folder) as loaded:
        assert loaded.files.list(outside) == ["absolute", "climbing", "through"]
    (folder / "save").unlink()
