"""What a real Firecracker writes for a checkpoint, and gives back when the code frees memory."""

import asyncio

import pytest

from agent_sandbox._backends.firecracker.machine import FirecrackerMachine
from agent_sandbox._backends.spans import PAGE
from agent_sandbox._client import reclaim
from agent_sandbox._policy import MIB

pytestmark = pytest.mark.only_on("firecracker")

TAKE = "big = b'x' * (150 << 20)"


def test_a_checkpoint_writes_only_what_changed_and_restores_whole(sandbox, monkeypatch):
    async def snapshot(machine, into):
        layered = await take(machine, into)
        written_mb.append(sum(span.pages for span in layered.changed) * PAGE / MIB)
        return layered

    written_mb, take = [], FirecrackerMachine.snapshot
    sandbox.run_code("import zlib; data = bytearray(range(256)) * (1 << 17)")
    monkeypatch.setattr(FirecrackerMachine, "snapshot", snapshot)
    checkpoints = {}
    for change in ("pass", "data[:5000] = bytes(5000)", "open('f', 'wb').write(data[:99999])"):
        expected = sandbox.run_code(f"{change}; zlib.crc32(data)").value
        checkpoints[sandbox.checkpoint()] = expected
    assert written_mb[0] > 32 and max(written_mb[1:]) < 20
    for checkpoint, expected in list(checkpoints.items())[::2]:
        sandbox.restore(checkpoint)
        assert sandbox.run_code("zlib.crc32(data)").value == expected
    assert sandbox.run_code("open('f', 'rb').read() == data[:99999]").value == "True"


def test_freed_memory_goes_back_to_the_host_and_the_code_can_take_it_again(sandbox, eventually):
    assert sandbox.run_code(f"kept = list(range(9999)); {TAKE}", timeout=300).ok
    machine = sandbox._session.running_guest.machine
    assert machine.private_mb() > 150
    sandbox.run_code("del big")
    eventually(lambda: machine.private_mb() < 40, seconds=200)
    assert sandbox.run_code(f"{TAKE}; sum(kept)", timeout=300).value == "49985001"


def test_a_fork_that_interrupts_the_balloon_has_all_of_its_memory(sandbox, eventually, monkeypatch):
    # As if the guest never said that its balloon is full.
    monkeypatch.setattr(reclaim, "receive_reply", lambda *_: asyncio.Event().wait())
    monkeypatch.setattr(reclaim, "_MAX_INFLATED_SECONDS", 10**6)
    sandbox.run_code("len(b'x' * (64 << 20))", timeout=300)
    machine = sandbox._session.running_guest.machine
    eventually(lambda: machine.private_mb() < 40, seconds=200)
    with sandbox.fork() as child:
        counters = "grep -E 'balloon_(in|de)flate' /proc/vmstat"

        def is_let_down():
            _, inflated, _, deflated = child.exec(counters).stdout.split()
            return inflated == deflated != "0"

        eventually(is_let_down)
