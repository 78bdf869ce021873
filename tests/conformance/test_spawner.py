"""Under gVisor a helper process starts the later commands. The code gains nothing by it."""

import pytest

pytestmark = pytest.mark.only_on("gvisor")


def test_a_command_has_nothing_of_the_spawners_privileges(shared, spawner_of):
    spawner_of(shared)
    lines = shared.exec(["cat", "/proc/self/status"]).stdout.splitlines()
    status = {name: values for name, *values in map(str.split, lines)}
    assert status["Uid:"] == status["Gid:"] == ["1000"] * 4
    assert status["Groups:"] == []
    assert status["CapPrm:"] == status["CapEff:"] == ["0" * 16]
    assert shared.exec(["ls", "/proc/self/fd"]).stdout.split() == ["0", "1", "2", "3"]


def test_the_code_cannot_signal_a_waiting_spawner(shared, spawner_of):
    pid = spawner_of(shared)
    assert shared.run_code(f"import os; os.kill({pid}, 9)").error.name == "PermissionError"
    assert spawner_of(shared) == pid


@pytest.mark.parametrize("name", ["KILL", "STOP"])
def test_commands_go_on_after_root_has_signalled_the_spawner(make_sandbox, spawner_of, name):
    sandbox = make_sandbox(allow_root=True)
    assert sandbox.exec(f"kill -{name} {spawner_of(sandbox)}", user="root").ok
    for _ in range(2):
        assert sandbox.exec("echo ran >>log; exit 3").exit_code == 3
    assert sandbox.files.read("log") == b"ran\nran\n"
    spawner_of(sandbox)


def test_a_command_that_outlives_the_spawner_has_its_exit_code(make_sandbox, spawner_of):
    sandbox = make_sandbox(allow_root=True)
    spawner_of(sandbox)
    assert sandbox.exec('sudo bash -c "kill -KILL $PPID"; exit 3').exit_code == 3


def test_a_fork_keeps_its_spawner(shared, spawner_of):
    pid = spawner_of(shared)
    with shared.fork() as fork:
        assert spawner_of(fork) == pid


def test_its_commands_are_like_any_other(shared, spawner_of, sleepers):
    spawner_of(shared)
    result = shared.exec("pwd; echo $V; cat /dev/stdin", cwd="/tmp", env={"V": "é"}, stdin="in")
    assert result.stdout == "/tmp\né\nin"
    assert shared.exec(["nosuch"]).stderr == "nosuch: No such file or directory\n"
    assert shared.exec("kill -TERM $$").exit_code == 143
    assert shared.exec("yes | head -1; exit $PIPESTATUS").exit_code == 141
    assert shared.exec(["printf", "%.1s", *["x" * 100_000] * 10]).stdout == "x" * 10
    assert shared.exec("setsid sleep 99 & sleep 98", timeout=0.5).status == "timeout"
    assert sleepers(shared) == []


def test_it_starts_only_the_programs_that_are_allowed(make_sandbox, spawner_of):
    sandbox = make_sandbox(allow_programs=["cat"])
    spawner_of(sandbox)
    assert sandbox.exec(["cat"], stdin="in").stdout == "in"
    for program in ("ls", "python"):
        assert sandbox.exec([program, "--version"]).exit_code in (126, 127), program
