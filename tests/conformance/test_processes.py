"""Terminals, and finding a spawned process again."""

import pytest

from agent_sandbox import InvalidArgumentError

ECHO = 'while read line; do echo "got $line"; done'


@pytest.mark.contract
def test_a_terminal_has_its_size_and_can_be_resized(shared):
    process = shared.spawn("stty -echo; stty size; read; stty size >&2", pty=(100, 30))
    assert process.stdout.readline() == b"30 100\r\n"
    process.resize(50, 10)
    process.stdin.write("\n")
    assert process.wait(60) == 0
    assert (process.stdout.read(), process.stderr.read()) == (b"10 50\r\n", b"")


@pytest.mark.parametrize("size", [True, 80, (80,), (0, 24), (80, 70_000), "ab", (80.0, 24)])
def test_a_size_that_no_terminal_has_is_refused(shared, size):
    with pytest.raises(InvalidArgumentError, match="columns"):
        shared.spawn("true", pty=size)


def test_a_process_with_pipes_cannot_be_resized(shared):
    with pytest.raises(InvalidArgumentError, match="pty"):
        shared.spawn("true").resize(80, 24)


def test_the_running_processes_are_listed_with_their_ids(sandbox):
    running = sandbox.spawn("echo $$; sleep 600")
    missing = sandbox.spawn(["no-such-program"])
    assert (missing.wait(60), missing.pid) == (127, None)
    (listed,) = sandbox.processes()
    assert listed.pid == int(running.stdout.readline())
    listed.kill()
    assert (running.exit_code, sandbox.processes()) == (137, [])


@pytest.mark.contract
@pytest.mark.needs("snapshots")
def test_a_fork_gives_its_processes_new_pipes_and_terminals(sandbox):
    piped = sandbox.spawn(ECHO)
    in_terminal = sandbox.spawn(f"stty -echo; echo ready; {ECHO}", pty=(80, 24))
    assert in_terminal.stdout.readline() == b"ready\r\n"
    pids = [piped.pid, in_terminal.pid]
    with sandbox.fork() as fork:
        copies = {process.pid: process for process in fork.processes()}
        assert sorted(process.pid for process in fork.processes()) == pids
        for copy in copies.values():
            copy.stdin.write("fork\n")
            assert copy.stdout.readline().strip() == b"got fork"
        copies[in_terminal.pid].resize(40, 10)
        copies[in_terminal.pid].kill()
        copies[piped.pid].stdin.close()
        assert [copies[pid].wait(60) for pid in pids] == [0, 137]
    piped.stdin.write("source\n")
    assert piped.stdout.readline() == b"got source\n"
