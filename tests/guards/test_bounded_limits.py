"""Each limit on a small case, which ends by itself and does no harm if the limit is gone."""

import pytest

from agent_sandbox import Policy, Sandbox
from agent_sandbox._client import calls
from agent_sandbox._client.guest import Guest
from agent_sandbox._protocol.messages import RunCode

pytestmark = [pytest.mark.slow, pytest.mark.needs("snapshots")]

START_TWENTY = """
import contextlib, subprocess
kids = []
with contextlib.suppress(BlockingIOError):
    for _ in range(20): kids.append(subprocess.Popen(["sleep", "300"]))
for kid in kids: kid.kill(); kid.wait()
len(kids)"""


@pytest.fixture(scope="module")
def source_and_fork(small):
    """A snapshot stops and continues its source, and a fork gets no limits of its own: both could slip."""
    policy = Policy(memory_mb=256, disk_mb=8, max_processes=12, timeout=300)
    with Sandbox(**small | {"policy": policy}) as source, source.fork() as fork:
        yield source, fork


@pytest.mark.contract
def test_max_processes_holds_in_a_sandbox_and_its_fork(source_and_fork):
    for sandbox in source_and_fork:
        assert int(sandbox.run_code(START_TWENTY).value) in (11, 12)


@pytest.mark.contract
def test_disk_mb_holds_in_a_sandbox_and_its_fork(source_and_fork):
    for sandbox in source_and_fork:
        filled = sandbox.exec("head -c 9M /dev/zero >full; stat -c %s full; rm full")
        assert 7.5 <= int(filled.stdout) / 2**20 <= 8  # A file system's own tables take some.


@pytest.mark.contract
def test_memory_mb_holds_in_a_sandbox_and_its_fork(source_and_fork):
    for sandbox in source_and_fork:
        result = sandbox.run_code("import time; big = b'x' * 300 * 2**20; time.sleep(20)")
        assert result.status == "out_of_memory"


def test_the_host_ends_a_guest_that_lets_a_call_run_past_its_time(sandbox, monkeypatch):
    sandbox.run_code("1")
    send = Guest.request

    def send_with_long_timeout(guest, request):
        if isinstance(request, RunCode):
            request = RunCode(language=request.language, code=request.code, timeout=600)
        return send(guest, request)

    monkeypatch.setattr(Guest, "request", send_with_long_timeout)
    monkeypatch.setattr(calls, "_GRACE_SECONDS", 0.2)
    result = sandbox.run_code("import time; time.sleep(20)", timeout=0.2)
    assert (result.status, result.state_lost) == ("timeout", True)
