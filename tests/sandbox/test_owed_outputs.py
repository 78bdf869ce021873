"""An output file that could not be delivered is owed, and the next call delivers it."""

import asyncio
import os

import pytest

from agent_sandbox._client.calls import Call

WRITE_FILES = "for n in range({count}): open(f'/outputs/{{n}}.txt', 'w').write(str(n))"


async def cancel_once_copying(sandbox, folder, count):
    call = asyncio.create_task(sandbox.arun_code(WRITE_FILES.format(count=count)))
    async with asyncio.timeout(300):
        while not any(folder.glob("*.txt")):
            await asyncio.sleep(0.001)
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call


@pytest.mark.only_on("gvisor")
@pytest.mark.slow
async def test_after_a_cancellation_in_mid_copy(make_sandbox, tmp_path):
    sandbox = make_sandbox(outputs=tmp_path)
    await cancel_once_copying(sandbox, tmp_path, 1000)
    assert len(os.listdir(tmp_path)) < 1000
    result = await sandbox.arun_code("1")
    expected = {f"{n}.txt": str(n) for n in range(1000)}
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == expected
    assert sorted(file.host_path.name for file in result.files) == sorted(expected)
    assert result.notes == []
    assert (await sandbox.arun_code("1")).files == []


async def test_after_a_cancellation_while_the_guests_report_is_on_its_way(
    make_sandbox, tmp_path, monkeypatch
):
    sandbox = make_sandbox(outputs=tmp_path)

    def cancel_instead(call, message):
        raise asyncio.CancelledError

    with monkeypatch.context() as patch:
        patch.setattr(Call, "_take_message", cancel_instead)
        with pytest.raises(asyncio.CancelledError):
            await sandbox.aexec("echo 1 >/outputs/a")
    assert os.listdir(tmp_path) == []
    result = await sandbox.aexec("true")
    assert [file.host_path for file in result.files] == [tmp_path / "a"]
    assert (await sandbox.aexec("true")).files == []


def test_what_the_next_call_changes_or_removes_is_delivered_as_it_then_is(make_sandbox, tmp_path):
    folder = tmp_path / "blocked/outputs"
    sandbox = make_sandbox(outputs=folder)
    folder.parent.touch()
    first = sandbox.exec("cd /outputs; echo 1 | tee kept changed removed")
    assert [file.host_path for file in first.files] == [None] * 3
    assert len(first.notes) == 3
    folder.parent.unlink()
    second = sandbox.exec("cd /outputs; echo 22 >changed; rm removed")
    assert {file.host_path.name: file.size for file in second.files} == {"kept": 2, "changed": 3}
    assert second.notes == []
    assert (folder / "changed").read_text() == "22\n"


def test_a_folder_that_never_takes_files_is_not_tried_for_ever(make_sandbox, tmp_path):
    sandbox = make_sandbox(outputs=tmp_path / "blocked/outputs")
    (tmp_path / "blocked").touch()
    results = [sandbox.exec(command) for command in ("echo 1 >/outputs/a", "true", "true", "true")]
    assert [len(result.notes) for result in results] == [1, 1, 1, 0]


def test_a_file_past_the_limit_is_mentioned_once(make_sandbox, tmp_path):
    sandbox = make_sandbox(outputs=tmp_path, max_outputs_mb=1)
    assert "max_outputs_mb" in sandbox.exec("head -c 2M /dev/zero >/outputs/large").notes[0]
    result = sandbox.exec("true")
    assert (result.files, result.notes) == ([], [])
