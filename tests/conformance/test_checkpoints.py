"""`checkpoint`, `restore` and `save(files_only=True)`, on each backend."""

import os
import signal
import socket

import pytest

from agent_sandbox import InvalidArgumentError, Sandbox, Store
from agent_sandbox._backends.capabilities import Capability

SERVER = "python -m http.server 8000 --bind 127.0.0.1"


@pytest.fixture
def has_memory(lacks):
    return Capability.SNAPSHOTS not in lacks


@pytest.mark.contract
def test_another_sandbox_restores_a_stored_checkpoint(make_sandbox, tmp_path, has_memory):
    first = make_sandbox(store=tmp_path / "store", inputs={"given.txt": b"input"})
    first.run_code("x = 1; open('kept.txt', 'w').write('one')")
    early = first.checkpoint()
    first.run_code("x = 2; open('kept.txt', 'w').write('two')")
    late = first.checkpoint()
    first.close()

    second = make_sandbox(store=tmp_path / "store")
    read = "globals().get('x'), open('kept.txt').read(), open('/inputs/given.txt').read()"
    for checkpoint, x, text in ((late, 2, "two"), (early, 1, "one")):
        second.restore(checkpoint)
        result = second.run_code(read)
        assert result.value == repr((x if has_memory else None, text, "input"))
        assert result.state_lost is not has_memory
        assert has_memory or "files are here" in result.render()


@pytest.mark.needs("snapshots")
def test_restore_goes_back_and_forth_in_place(sandbox):
    sandbox_id = sandbox.id
    sandbox.run_code("x = [1]")
    first = sandbox.checkpoint()
    sandbox.run_code("x.append(2); open('later', 'w').close()")
    second = sandbox.checkpoint()

    sandbox.restore(first)
    result = sandbox.run_code("import os; x.append(3); x, os.listdir()")
    assert (result.value, result.state_lost, result.sandbox_id) == (
        "([1, 3], [])",
        False,
        sandbox_id,
    )
    branch = sandbox.checkpoint()
    sandbox.restore(second)
    assert sandbox.run_code("x").value == "[1, 2]"
    sandbox.restore(branch)
    assert sandbox.run_code("x").value == "[1, 3]"


@pytest.mark.needs("snapshots")
def test_a_restore_keeps_forwards_and_brings_back_processes(sandbox, eventually):
    sandbox.run_code(f"import subprocess; server = subprocess.Popen({SERVER.split()!r})")
    port = sandbox.forward(8000)

    def answers():
        with socket.create_connection(("127.0.0.1", port), 60) as client:
            client.sendall(b"HEAD / HTTP/1.0\r\n\r\n")
            try:
                return client.recv(12) == b"HTTP/1.0 200"
            except ConnectionError:
                return False

    eventually(answers, 300)
    checkpoint = sandbox.checkpoint()
    sandbox.run_code("server.kill(); server.wait()")
    assert not answers()
    sandbox.restore(checkpoint)
    assert answers()


@pytest.mark.needs("snapshots")
def test_a_lost_sandbox_is_restored_without_a_notice(sandbox, running_guests, eventually):
    before = set(running_guests())
    sandbox.run_code("x = 21")
    checkpoint = sandbox.checkpoint()
    for pid in set(running_guests()) - before:
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: set(running_guests()) <= before)
    sandbox.restore(checkpoint)
    result = sandbox.run_code("x")
    assert (result.value, result.state_lost) == ("21", False)


@pytest.mark.parametrize("wrong", ["", "nonsense", "../../x", "0" * 32 + "-" + "0" * 32, 7])
def test_an_unknown_checkpoint_is_refused_and_harms_nothing(make_sandbox, tmp_path, wrong):
    for sandbox in (make_sandbox(), make_sandbox(store=Store(tmp_path))):
        with pytest.raises(InvalidArgumentError, match="checkpoint"):
            sandbox.restore(wrong)
        assert repr(sandbox).endswith("(not started)>")


def test_a_save_of_files_alone_is_small_and_loads(make_sandbox, small, tmp_path):
    sandbox = make_sandbox(inputs={"given.txt": b"input"})
    sandbox.run_code("x = 1; open('kept.txt', 'w').write('kept')")
    sandbox.save(tmp_path / "files.save", files_only=True)
    assert (tmp_path / "files.save").stat().st_size < 100_000

    read = "'x' in globals(), open('kept.txt').read(), open('/inputs/given.txt').read()"
    for files_only in (True, False):
        path = tmp_path / "files.save"
        with Sandbox.load(path, backend=small["backend"], files_only=files_only) as loaded:
            result = loaded.run_code(read)
        assert result.value == "(False, 'kept', 'input')"
        assert result.state_lost is not files_only
