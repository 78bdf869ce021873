"""A sandbox passes through the states of the table, and is idle only when nothing is under way."""

import re
from pathlib import Path

import pytest

from agent_sandbox import BackendUnavailableError, Policy, Sandbox
from agent_sandbox._bridge import run
from agent_sandbox._sandbox.states import TRANSITIONS, State


def test_the_diagram_in_the_docs_is_the_table():
    page = (Path(__file__).parents[2] / "docs/internals/architecture.md").read_text()
    drawn = set(re.findall(r"(?m)^ +([A-Z]+) --> ([A-Z]+)", page))
    assert drawn == {(old.name, new.name) for old in State for new in TRANSITIONS[old]}


def test_a_start_that_fails_leaves_it_new_and_closing_is_final():
    sandbox = Sandbox(Policy(min_isolation="microvm"), backend="gvisor")
    with pytest.raises(BackendUnavailableError):
        sandbox.run_code("1")
    assert sandbox._session.state is State.NEW
    sandbox.close()
    assert sandbox._session.state is State.CLOSED


@pytest.mark.contract
@pytest.mark.needs("snapshots")
def test_each_state_in_turn(sandbox, eventually):
    session = sandbox._session
    assert session.state is State.NEW
    sandbox.run_code("x = 42")
    assert session.state is State.RUNNING
    sandbox.pause()
    assert session.state is State.PAUSED
    assert run(session.suspend()) > 0
    assert session.state is State.SUSPENDED
    assert sandbox.run_code("x").value == "42"
    assert session.state is State.RUNNING
    session.running_guest.machine.process.kill()
    eventually(lambda: session.state is State.LOST)
    assert sandbox.run_code("1").state_lost
    assert session.state is State.RUNNING
    assert not sandbox.run_code("1").state_lost
    sandbox.close()
    assert session.state is State.CLOSED


def test_a_process_and_a_forward_are_use_for_as_long_as_they_last(sandbox, eventually):
    activity = sandbox._session.activity
    process = sandbox.spawn("sleep 600")
    assert activity.idle_seconds == 0
    assert not sandbox._session.can_suspend
    process.kill()
    eventually(lambda: activity.is_idle)
    sandbox.forward(8000)
    assert activity.idle_seconds == 0


def test_asking_a_guest_whether_it_is_idle_is_not_a_use(sandbox):
    sandbox.run_code("1")
    session = sandbox._session
    guest = session.running_guest
    could_suspend = session.can_suspend
    before = (session.activity.use_count, session.activity.last_used)
    seen_during_probe = []
    open_stream = guest.channel.open

    def open_and_look():
        stream = open_stream()
        seen_during_probe.append(session.can_suspend)
        return stream

    guest.channel.open = open_and_look
    run(guest._guest_is_waiting())
    assert set(seen_during_probe) == {could_suspend}
    assert (session.activity.use_count, session.activity.last_used) == before
