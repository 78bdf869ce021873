"""An idle gVisor takes no processor time, and its code cannot tell."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from agent_sandbox import Image, Policy, Pool, Sandbox
from agent_sandbox._client.idle_freeze import IdleFreezer
from agent_sandbox._supervisor import procfs

pytestmark = pytest.mark.guest

SMALL = {"policy": Policy(memory_mb=256), "image": Image.minimal(), "backend": "gvisor"}


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return None


@pytest.fixture
def frozen(running_guests):
    before = set(running_guests())

    def frozen(owner=None):
        guests = set(running_guests(owner)) - before
        return [pid for guest in guests for pid in procfs.children(guest) if state_of(pid) == "T"]

    return frozen


@pytest.mark.slow
def test_an_idle_guest_is_frozen_until_it_is_needed_for_anything(frozen, eventually, tmp_path):
    with Sandbox(**SMALL) as sandbox:
        sandbox.run_code("x = 21")
        sandbox.run_code("y=2", language="bash")
        for use in (
            lambda: sandbox.files.write("file", "text"),
            lambda: sandbox.fork().close(),
            sandbox.pause,
            sandbox.resume,
            sandbox.pause,
        ):
            eventually(frozen)
            use()
        eventually(frozen)
        assert sandbox.run_code("x * 2, open('file').read()").value == "(42, 'text')"
        assert sandbox.run_code("echo $y", language="bash").text == "2\n"


async def test_a_guest_is_never_frozen_without_being_asked():
    """The host may become quiet between two looks, since that depends on the clock."""
    looks = iter([False, True, True])
    frozen_states = []

    async def has_a_job_running():
        return False

    machine = SimpleNamespace(set_frozen=frozen_states.append)
    freezer = IdleFreezer(machine, lambda: next(looks), has_a_job_running)
    freezer._timer.cancel()
    freezer._timer = None
    await freezer._freeze_if_idle()
    freezer.stop()
    assert frozen_states == []


def test_a_warm_guest_is_frozen_too(frozen, eventually):
    with Pool(warm=1) as pool:
        pool.prewarm(**SMALL)
        eventually(frozen)
        assert pool.acquire(**SMALL).run_code("6 * 7").value == "42"


@pytest.mark.slow
def test_forks_still_share_a_snapshot_across_a_freeze(frozen, eventually):
    with Sandbox(**SMALL) as sandbox:
        sandbox.fork().close()
        first = sandbox._session.lifecycle._latest_snapshot.snapshot
        eventually(frozen)
        sandbox.fork().close()
        assert sandbox._session.lifecycle._latest_snapshot.snapshot is first


@pytest.mark.parametrize(
    "code",
    [
        "import threading, urllib.request as u; threading.Timer(3, u.urlopen, [URL]).start()",
        "import subprocess; subprocess.Popen(f'sleep 3; curl {URL}', shell=True)",
    ],
)
@pytest.mark.uses_curl
@pytest.mark.slow
def test_a_thread_or_process_that_sleeps_wakes_on_its_own(code):
    with socket.create_server(("127.0.0.1", 0)) as server:
        place = f"127.0.0.1:{server.getsockname()[1]}"
        with Sandbox(**SMALL | {"policy": Policy(memory_mb=256, network=[place])}) as sandbox:
            assert sandbox.run_code(f"URL = 'http://{place}/late'\n{code}").ok
            server.settimeout(60)
            with server.accept()[0] as connection:
                assert connection.recv(9) == b"GET /late"


@pytest.mark.slow
def test_a_frozen_guest_ends_even_if_owner_and_supervisor_are_both_killed(frozen, eventually):
    program = """
import time
from agent_sandbox import Image, Policy, Sandbox
with Sandbox(Policy(memory_mb=256), image=Image.minimal(), backend="gvisor"): time.sleep(600)"""
    with subprocess.Popen([sys.executable, "-c", program]) as owner:
        try:
            eventually(lambda: frozen(owner.pid))
            family = procfs.family(owner.pid)
            owner.send_signal(signal.SIGSTOP)
            os.kill(family[1], signal.SIGKILL)
        finally:
            owner.kill()
    eventually(lambda: all(state_of(pid) in (None, "Z") for pid in family), 20)
