import pytest

GROW = "hoard = []\nwhile True: hoard.append(b'x' * 2**20)"


def memory_limit_holds(sandbox):
    """The small case, which must pass before a test lets anything grow without bound."""
    return sandbox.run_code("import time; big = b'x' * 300 * 2**20; time.sleep(20)")


@pytest.mark.contract
def test_a_timeout_interrupts_and_keeps_output_and_state(sandbox):
    result = sandbox.run_code('x = 1; print("start")\nwhile True: pass', timeout=1)
    assert (result.status, result.stdout, result.state_lost) == ("timeout", "start\n", False)
    assert "1 s" in result.error.message
    assert "while True" in result.error.traceback
    assert sandbox.run_code("x").value == "1"


@pytest.mark.parametrize(
    "code",
    [
        "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)\nwhile True: pass",
        "sum(range(10**15))",
        "import os, signal; os.kill(os.getpid(), signal.SIGSTOP)",
    ],
)
@pytest.mark.slow
def test_code_that_cannot_be_interrupted_is_killed(sandbox, code):
    sandbox.files.write("kept", "")
    result = sandbox.run_code(f'print("start")\n{code}', timeout=1)
    assert (result.status, result.stdout, result.state_lost) == ("timeout", "start\n", True)
    assert sandbox.run_code("import os; os.listdir()").value == "['kept']"


def test_a_huge_power_times_out(sandbox):
    assert sandbox.run_code("9**9**9", timeout=1).status == "timeout"
    assert sandbox.run_code("1").value == "1"


@pytest.mark.parametrize(
    "code", ["await asyncio.sleep(300)", "os.system('sleep 300'); os.system('sleep 300')"]
)
def test_waiting_is_interrupted_too(sandbox, code):
    sandbox.run_code("import asyncio, os; await asyncio.sleep(0)")
    result = sandbox.run_code(code, timeout=1)
    assert (result.status, result.state_lost) == ("timeout", False)


def test_the_policy_gives_the_default_timeout(make_sandbox):
    assert make_sandbox(timeout=0.5).exec("sleep 300").status == "timeout"


@pytest.mark.parametrize("how", ["bash", "exec", "python"])
@pytest.mark.slow
def test_a_timeout_ends_that_calls_processes_and_no_others(sandbox, sleepers, how):
    sandbox.run_code("sleep 1000 & kept=yes", language="bash")
    sandbox.run_code("import subprocess")
    command = "(setsid sleep 301 >/dev/null &); sleep 300 | cat; sleep 302"
    result = {
        "bash": lambda: sandbox.run_code(command, language="bash", timeout=1),
        "exec": lambda: sandbox.exec(command, timeout=1),
        "python": lambda: sandbox.run_code(f"subprocess.run({command!r}, shell=True)", timeout=1),
    }[how]()
    assert (result.status, result.state_lost) == ("timeout", False)
    assert sandbox.run_code("echo $kept", language="bash").stdout == "yes\n"
    assert sleepers(sandbox) == ["sleep 1000"]


def test_a_busy_shell_loop_is_interrupted_and_keeps_its_state(sandbox):
    sandbox.run_code("n=7", language="bash")
    assert sandbox.run_code("while :; do :; done", language="bash", timeout=1).status == "timeout"
    assert sandbox.run_code("echo $n", language="bash").stdout == "7\n"


@pytest.mark.contract
def test_running_out_of_memory_names_the_limit_and_spares_the_sandbox(sandbox):
    sandbox.files.write("kept", "")
    assert memory_limit_holds(sandbox).status == "out_of_memory"
    result = sandbox.run_code(GROW)
    assert (result.status, result.state_lost) == ("out_of_memory", True)
    assert "256 MiB" in result.error.message
    assert sandbox.run_code("import os; os.listdir()").value == "['kept']"


@pytest.mark.contract
def test_a_command_that_runs_out_of_memory_leaves_the_interpreter_alone(sandbox):
    assert memory_limit_holds(sandbox).status == "out_of_memory"
    sandbox.run_code("x = 1")
    assert sandbox.exec(["python", "-c", GROW]).status == "out_of_memory"
    assert sandbox.run_code("x").value == "1"


@pytest.mark.contract
def test_the_writable_folders_together_hold_no_more_than_disk_mb(make_sandbox, lacks):
    sandbox = make_sandbox(disk_mb=8)
    files = " ".join(f"{folder}/a" for folder in ("/tmp", "/workspace", "/outputs", "/dev/shm"))
    filled = sandbox.exec(
        f"for f in {files}; do head -c 9M /dev/zero >$f; done; cat {files} | wc -c"
    )
    assert 7.5 <= int(filled.stdout) / 2**20 <= 8  # A file system's own tables take some.
    assert sandbox.exec(f"rm {files}").ok
    assert sandbox.exec("head -c 5M /dev/zero >/tmp/a").ok == ("shared_disk" not in lacks)
    for folder in ("/workspace", "/outputs", "/dev/shm"):
        assert "No space left" in sandbox.exec(f"head -c 5M /dev/zero >{folder}/b").stderr
        assert sandbox.run_code("print('still usable')").ok
        assert sandbox.run_code(f"rm {folder}/b", language="bash").ok


def test_filling_the_disk_is_an_error_in_the_guest(make_sandbox, lacks):
    sandbox = make_sandbox(disk_mb=128)
    result = sandbox.exec("head -c 200M /dev/zero >full")
    assert (result.status, "No space left" in result.stderr) == ("error", True)
    megabytes = sandbox.run_code("import os; os.path.getsize('full') >> 20").value
    limit = 64 if "shared_disk" in lacks else 128
    assert 0.9 * limit <= int(megabytes) <= limit


@pytest.mark.contract
@pytest.mark.slow
def test_a_fork_bomb_is_contained(make_sandbox):
    sandbox = make_sandbox(max_processes=16)
    small_case = sandbox.run_code(
        "import subprocess\nkids = []\nfor _ in range(20): kids.append(subprocess.Popen(['sleep', '60']))"
    )
    assert small_case.error.name == "BlockingIOError"
    assert sandbox.run_code("[(kid.kill(), kid.wait()) for kid in kids]; len(kids)").value in (
        "15",
        "16",
    )

    tireless = (
        "import contextlib, os\nwhile True:\n    with contextlib.suppress(OSError): os.fork()"
    )
    assert sandbox.run_code(tireless, timeout=3).status == "timeout"
    sandbox.run_code("with contextlib.suppress(OSError):\n    while True: os.wait()")
    sandbox.run_code(":(){ :|:& };:; sleep 100", language="bash", timeout=3)
    assert sandbox.exec("echo usable").stdout == "usable\n"
    # This one's copies outlive the call, and may go on taking every free place.
    assert sandbox.run_code("while True: os.fork()", timeout=5).error.name == "BlockingIOError"
    assert sandbox.run_code("6 * 7").value == "42"


@pytest.mark.contract
def test_a_guest_sees_only_its_cpus(shared):
    assert shared.exec(["nproc"]).stdout == "1\n"


def test_a_sandbox_past_its_lifetime_is_replaced_and_says_so(make_sandbox):
    sandbox = make_sandbox(max_lifetime=2)
    result = sandbox.run_code("x = 1; import time; time.sleep(300)")
    assert (result.status, result.state_lost) == ("lost", True)
    assert "max_lifetime" in result.error.message
