"""What counts as a use of a sandbox, and what is kept of one that goes to disk."""

import pytest

from agent_sandbox._bridge import run

pytestmark = [pytest.mark.slow, pytest.mark.only_on("gvisor")]


def test_running_out_of_memory_is_not_a_use_of_the_sandbox(sandbox, eventually):
    """Or code that does so again and again in the background would never reach idle_timeout."""
    hoard = "import time; time.sleep(2); big = b'x' * 300 * 2**20; time.sleep(20)"
    sandbox.exec(f'python -c "{hoard}" >/dev/null 2>&1 &')
    guest = sandbox._session.running_guest
    last_call = guest.activity.last_used
    eventually(lambda: guest._relieving_memory and guest._relieving_memory.done())
    assert guest.activity.last_used == last_call


def test_suspension_keeps_what_happened_since_the_last_fork(sandbox, eventually):
    ticker = sandbox.spawn("n=0; while sleep 0.05; do echo $((++n)) >>ticks; echo $n; done")
    sandbox.fork().close()
    first = sandbox._session.lifecycle._latest_snapshot.snapshot.folder
    for _ in range(40):
        seen = int(ticker.stdout.readline())
    run(sandbox._session.suspend())
    assert sandbox._session.lifecycle._restore_from.folder != first
    assert len(sandbox.files.read("ticks").split()) >= seen
