"""What a folder and a bucket must both do, and conversations in a real bucket."""

import json
import os
import runpy
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from agent_sandbox import FileError, Store
from agent_sandbox._backends.gvisor.binary import find_runsc

SOAK = Path(__file__).parents[2] / "benchmarks/store_soak.py"
s3_server = runpy.run_path(str(Path(__file__).with_name("seaweed.py")))["s3_server"]


@pytest.fixture(scope="module")
def s3_variables(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as variables:
        yield variables


@pytest.fixture
def bucket(s3_variables, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_variables.items():
        monkeypatch.setenv(name, value)
    return f"s3://bucket/{os.urandom(4).hex()}"


@pytest.fixture(params=["folder", pytest.param("bucket", marks=pytest.mark.slow)])
def location(request, tmp_path):
    return request.getfixturevalue("bucket") if request.param == "bucket" else tmp_path / "store"


@pytest.fixture
def objects(location):
    objects = Store(location)._objects
    objects.open()
    return objects


def test_objects_are_written_read_listed_and_deleted(objects, tmp_path):
    large = tmp_path / "large"
    large.write_bytes(content := os.urandom(12_000_000))
    objects.write("a/b/large", large)
    objects.write("a/b/empty", b"")
    objects.write("ab/other", b"other")
    assert (objects.read("a/b/empty"), objects.read("a/b/missing")) == (b"", None)
    assert objects.read_ranges("a/b/large", [(5, 3), (11_999_990, 10)]) == [
        content[5:8],
        content[-10:],
    ]
    assert objects.read_ranges("a/b/large", [(13_000_000, 3)]) == [b""]
    assert objects.read_ranges("a/b/missing", [(0, 1)]) is None
    listed = {each.name: each.size for each in objects.list("a")}
    assert listed == {"a/b/large": len(content), "a/b/empty": 0}
    objects.delete([*listed, "a/b/missing"])
    assert list(objects.list("a")) == []
    assert objects.exists("ab/other")


def test_no_update_is_lost(objects):
    def add_one(_):
        objects.update("a/count", lambda data: b"%d" % (int(data or 0) + 1))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add_one, range(40)))
    assert objects.read("a/count") == b"40"


def test_a_claim_is_made_once_and_ends_with_its_process(objects, location, eventually):
    holder = f"""
from agent_sandbox import Store
release = Store({str(location)!r})._objects.claim("a/call", b"theirs")
print(flush=True); input()"""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", holder], stdin=pipe, stdout=pipe) as process:
        assert process.stdout.readline()
        assert objects.claim("a/call", b"ours") is None
        assert objects.is_claimed("a/call")
        process.kill()
    eventually(lambda: not objects.is_claimed("a/call"))
    assert objects.claim("a/call", b"ours") is None
    assert objects.read("a/call") == b"theirs"


def test_a_forked_child_does_not_keep_its_parents_claim(tmp_path):
    holder = f"""
import os, sys
from agent_sandbox import Store
release = Store({str(tmp_path)!r})._objects.claim("a/call", b"theirs")
if not os.fork():
    print(flush=True)
    sys.stdin.read()
os._exit(0)"""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", holder], stdin=pipe, stdout=pipe) as process:
        assert process.stdout.readline()
        process.wait()
        assert not Store(tmp_path)._objects.is_claimed("a/call")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["no server", "wrong key"])
def test_a_bucket_that_cannot_be_used_is_an_error(bucket, make_worker, chat, monkeypatch, fault):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        if fault == "no server":
            monkeypatch.setenv("AWS_ENDPOINT", f"http://127.0.0.1:{unused.getsockname()[1]}")
        else:
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-key")
        with pytest.raises(FileError, match=f"Cannot use the store at {bucket}") as raised:
            make_worker(store=bucket)(chat, "1")
    assert "not-the-key" not in str(raised.value)


@pytest.mark.slow
def test_every_answer_is_right_or_told_while_workers_are_killed(location, tmp_path):
    command = [sys.executable, SOAK, location, "--turns=16", "--conversations=4"]
    command += ["--kill-chance=0.3", "--retention=3600"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    counts = json.loads(ended.stdout)
    assert counts["kills"] and counts["collections"] and counts["right"]


@pytest.mark.slow
def test_another_host_needs_only_the_bucket_and_the_key(bucket, make_worker, chat, tmp_path):
    checkpoint = make_worker(store=bucket)(chat, "x = 21").checkpoint
    program = f"""
from agent_sandbox import Image, Policy, Sandbox
sandbox = Sandbox(Policy(memory_mb=256), image=Image.minimal(), backend="gvisor", store={bucket!r})
sandbox.restore({checkpoint!r})
print(sandbox.run_code("x * 2").value, sandbox.checkpoint())"""
    other_host = {
        "AGENT_SANDBOX_HOME": tmp_path / "cache",
        "AGENT_SANDBOX_RUNSC": find_runsc().path,
    }
    output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | other_host)
    assert output.split()[0] == b"42"
    assert not any((tmp_path / "cache").glob("layers/*")), "it built an image of its own"
    shared = {each.name.split("/")[1] for each in Store(bucket)._objects.list("shared")}
    assert len(shared) == 2
