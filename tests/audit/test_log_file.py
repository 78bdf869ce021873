import fcntl
import hashlib
import json
import os
import subprocess
import sys
import threading

import pytest

from agent_sandbox import FileError
from agent_sandbox._audit import logfile
from agent_sandbox._audit.audit_log import AuditLog
from agent_sandbox._audit.reading import read

WRITER = """
import asyncio, os, sys, threading
from pathlib import Path
from agent_sandbox._audit.audit_log import AuditLog

async def write(path, count):
    audit_log = AuditLog(os.urandom(8).hex(), Path(path))
    for number in range(count):
        await audit_log.record("call", code="#" * 9000, number=number)
"""


def flaws(log):
    return [(line.number, line.problem) for line in read(log.path) if line.problem]


@pytest.fixture
def write(log):
    return lambda **fields: AuditLog("a", log.path).record("call", **fields)


async def test_the_chain_is_as_the_manual_says(log, write):
    for code in ("é\x1b[2J", ',"hash":"' + "0" * 64 + '"}\n', "3"):
        await write(code=code)
    previous = None
    for line in log.path.read_bytes().splitlines():
        event = json.loads(line)
        assert line.decode("ascii").isprintable() and event["prev"] == previous
        previous = hashlib.sha256(line[: line.rindex(b',"hash":')]).hexdigest()
        assert event["hash"] == previous
    assert len(log.events()) == 3


def test_threads_processes_and_forked_children_make_one_chain(log):
    # The link gives one file two names, and the fork comes while the parent's threads write.
    program = f"""{WRITER}
asyncio.run(write(sys.argv[1], 1))
threads = [threading.Thread(target=asyncio.run, args=[write(path, 40)]) for path in sys.argv[1:]]
for thread in threads: thread.start()
if not (child := os.fork()):
    asyncio.run(write(sys.argv[1], 40))
    os._exit(0)
sys.exit(os.waitpid(child, 0)[1])
"""
    link = log.path.parent.with_name("link")
    link.symlink_to(log.path)
    writers = [subprocess.Popen([sys.executable, "-c", program, log, link]) for _ in range(3)]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert (len(log.events()), flaws(log)) == (3 * (1 + 3 * 40), [])


@pytest.mark.parametrize("lines_before", [0, 2])
@pytest.mark.parametrize("kept", [5, 5000, -2])
async def test_a_torn_line_is_kept_and_the_chain_goes_on(log, write, lines_before, kept):
    for _ in range(lines_before + 1):
        await write(code="#" * 9000)
    *whole, last = log.path.read_bytes().splitlines(keepends=True)
    cut = b"".join(whole) + last[:kept]
    log.path.write_bytes(cut)
    await write(code="next")
    assert log.path.read_bytes().startswith(cut + b"\n") and flaws(log) == []
    kinds = [line.event["event"] for line in read(log.path)]
    assert kinds == ["call"] * lines_before + ["torn", "call"]
    log.path.write_bytes(log.path.read_bytes().replace(cut + b"\n", cut + b"!\n"))
    assert flaws(log) == [(lines_before + 1, "it is not an event")]


async def test_a_line_that_lacks_only_its_end_is_whole(log, write):
    await write()
    log.path.write_bytes(log.path.read_bytes().rstrip())
    await write()
    assert (log.kinds(), flaws(log)) == (["call", "call"], [])


@pytest.mark.parametrize(
    "rotate",
    [lambda path: path.rename(f"{path}.1"), os.unlink, lambda path: os.truncate(path, 0)],
    ids=["renamed", "removed", "truncated"],
)
async def test_a_rotated_log_starts_a_new_chain(log, write, rotate):
    await write(code="old")
    rotate(log.path)
    await write(code="new")
    assert [(event["code"], event["prev"]) for event in log.events()] == [("new", None)]
    assert log.path.stat().st_mode & 0o777 == 0o600


async def test_a_write_that_does_not_fit_leaves_the_log_as_it_was(log, write):
    await write()
    before = log.path.read_bytes()
    program = f"""{WRITER}
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
asyncio.run(write(sys.argv[1], 1))
"""
    done = subprocess.run(
        [sys.executable, "-B", "-c", program, log], capture_output=True, text=True
    )
    assert f"FileError: [Errno 27] Cannot write to the audit log {log.path}" in done.stderr
    assert log.path.read_bytes() == before


async def test_a_file_of_another_kind_is_left_alone(log, write):
    log.path.parent.mkdir()
    log.path.write_text("month,total\n")
    with pytest.raises(FileError, match="something other than an audit log"):
        await write()
    assert log.path.read_text() == "month,total\n"
    log.path.unlink()
    os.mkfifo(log)
    with pytest.raises(FileError, match="not a regular file"):
        await write()


def test_a_held_lock_holds_up_only_those_who_need_it(audited, log, monkeypatch):
    sandbox = audited(log)
    sandbox.run_code("x = 1")
    with log.path.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with monkeypatch.context() as patch, pytest.raises(FileError, match="held its lock"):
            patch.setattr(logfile, "LOCK_SECONDS", 0.05)
            sandbox.run_code("x = 2")
        waiting = threading.Thread(target=sandbox.run_code, args=["x += 10"])
        waiting.start()
        assert audited(None).run_code("3").value == "3"
        assert len(log.events("call")) == 1
    waiting.join()
    assert sandbox.run_code("x").value == "11"
