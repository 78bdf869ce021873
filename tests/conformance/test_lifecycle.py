import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from agent_sandbox import Sandbox, SandboxClosedError, SandboxLostError
from agent_sandbox._sandbox.states import State
from agent_sandbox._supervisor import procfs

OWNER = """
import os, sys, time
from agent_sandbox import Image, Policy, Sandbox
sandbox = Sandbox(Policy(memory_mb=256), image=Image.minimal(), backend=sys.argv[1], inputs={"a": b"a"})
"""


def exists(pid):
    try:
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


@pytest.fixture
def start_owner(backend):
    """Starts another Python that owns a sandbox, and returns once it prints a line."""
    owners = []

    def start(code):
        argv = [sys.executable, "-u", "-c", OWNER + code, backend]
        owners.append(subprocess.Popen(argv, stdout=subprocess.PIPE, text=True))
        assert owners[-1].stdout.readline() == "up\n"
        return owners[-1]

    yield start
    for owner in owners:
        owner.kill()
        owner.communicate()


@pytest.mark.contract
def test_nothing_starts_before_first_use_and_nothing_is_left_after_close(small, running_guests):
    before = set(running_guests())
    sandbox = Sandbox(**small, inputs={"a": b"a"})
    assert set(running_guests()) == before
    assert sandbox.run_code("1").sandbox_id == sandbox.id
    (vmm,) = set(running_guests()) - before
    family, folder = procfs.family(vmm), sandbox._session.running_guest.machine.folder
    sandbox.close()
    sandbox.close()
    assert [pid for pid in family if os.path.exists(f"/proc/{pid}")] == []
    assert not folder.exists()
    with pytest.raises(SandboxClosedError):
        sandbox.run_code("1")


def test_sandboxes_leak_no_descriptors_or_files(small):
    def descriptors():
        """But for TCP connections, which Ray keeps to its workers for a while."""
        tables = "".join(path.read_text() for path in Path("/proc/self/net").glob("tcp*"))
        tcp = {f"socket:[{line.split()[9]}]" for line in tables.splitlines()}
        links = [os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir()]
        return sum(os.path.basename(link) not in tcp for link in links)

    def use_one():
        with Sandbox(**small, inputs={"a": b"a"}) as sandbox:
            sandbox.exec("true")
            owners_folder = sandbox._session.running_guest.machine.folder.parent
        return descriptors(), set(owners_folder.iterdir())

    assert use_one() == use_one()


def test_a_sandbox_that_is_forgotten_is_closed(small, running_guests, eventually):
    before = set(running_guests())
    assert Sandbox(**small).files.list() == []
    gc.collect()
    eventually(lambda: set(running_guests()) <= before)


@pytest.mark.contract
async def test_the_async_face_works(small):
    async with Sandbox(**small) as sandbox:
        await sandbox.arun_code("x = 21")
        await sandbox.files.awrite("a", "b")
        results = await asyncio.gather(sandbox.arun_code("x * 2"), sandbox.aexec(["cat", "a"]))
        assert [result.text for result in results] == ["42", "b"]
        assert sandbox.run_code("x").value == "21"  # a blocking call inside a running loop


def test_one_sandbox_serves_several_event_loops(shared):
    asyncio.run(shared.arun_code("y = 1"))
    assert asyncio.run(shared.arun_code("y")).value == "1"


def test_eight_threads_each_get_their_own_output(sandbox):
    def call(n):
        return sandbox.run_code(f"import time; print({n}); time.sleep(0.02); print({n})").stdout

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(call, range(8))) == [f"{n}\n{n}\n" for n in range(8)]


def test_commands_overlap_each_other_and_running_code(sandbox):
    sandbox.exec("mkfifo one two")
    with ThreadPoolExecutor(2) as threads:
        code = threads.submit(sandbox.run_code, "open('one').read()")
        relay = threads.submit(sandbox.exec, "cat two >one")
        sandbox.exec("printf met >two")
    assert (code.result().value, relay.result().status) == ("'met'", "ok")


async def test_cancelling_the_caller_stops_the_code(sandbox, sleepers):
    for call in (
        lambda **hook: sandbox.arun_code("x = 1; print()\nwhile True: x += 0", **hook),
        lambda **hook: sandbox.aexec("echo; sleep 300", **hook),
    ):
        running = asyncio.Event()
        task = asyncio.create_task(call(on_output=lambda _, running=running: running.set()))
        await running.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert (await sandbox.arun_code("x")).value == "1"
    assert sleepers(sandbox) == []


def test_ctrl_c_stops_the_code(sandbox):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    main = threading.main_thread().ident
    process = sandbox.spawn("until [ -e running ]; do sleep 0.05; done")
    threading.Thread(
        target=lambda: (process.wait(), signal.pthread_kill(main, signal.SIGINT))
    ).start()
    with pytest.raises(KeyboardInterrupt):
        sandbox.run_code("x = 1; open('running', 'w')\nwhile True: pass", timeout=600)
    assert sandbox.run_code("x").value == "1"


async def test_cancelling_a_start_leaves_nothing_running(small, running_guests):
    async with Sandbox(**small):
        pass
    before = set(running_guests())
    for delay in (0, 0.002, 0.02, 0.1, 0.3):
        sandbox = Sandbox(**small, inputs={"a": b"a"})
        task = asyncio.create_task(sandbox.__aenter__())
        await asyncio.sleep(delay)
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            await sandbox.aclose()
        assert set(running_guests()) == before


@pytest.mark.contract
def test_a_killed_vmm_gives_lost_with_what_was_printed(make_sandbox, running_guests):
    before = set(running_guests())
    sandbox = make_sandbox(inputs={"a": b"again"})

    def kill_vmm(_):
        for pid in set(running_guests()) - before:
            os.kill(pid, signal.SIGKILL)

    result = sandbox.run_code(
        "import os; os.write(1, b'said')\nwhile True: pass", on_output=kill_vmm
    )
    assert (result.status, result.stdout, result.state_lost) == ("lost", "said", True)
    after = sandbox.run_code("open('/inputs/a').read()")
    assert (after.value, after.state_lost) == ("'again'", False)


@pytest.mark.contract
def test_a_sandbox_that_died_while_idle_says_so_in_the_next_result(
    sandbox, running_guests, eventually
):
    before = set(running_guests())
    sandbox.run_code("x = 1")
    (vmm,) = set(running_guests()) - before
    os.kill(vmm, signal.SIGKILL)
    eventually(lambda: sandbox._session.state is State.LOST)
    result = sandbox.run_code("2")
    assert (result.value, result.state_lost) == ("2", True)
    assert "fresh sandbox" in result.render()


@pytest.mark.contract
def test_a_guest_that_stops_answering_is_ended_by_the_host(sandbox, running_guests, monkeypatch):
    monkeypatch.setattr("agent_sandbox._client.calls._GRACE_SECONDS", 0.2)
    monkeypatch.setattr("agent_sandbox._client.transfers.ANSWER_SECONDS", 0.2)
    before = set(running_guests())

    def freeze():
        assert sandbox.run_code("1").ok
        (vmm,) = set(running_guests()) - before
        for pid in (vmm, *procfs.children(vmm)):
            os.kill(pid, signal.SIGSTOP)

    freeze()
    result = sandbox.run_code("1", timeout=0.1)
    assert (result.status, result.state_lost) == ("timeout", True)
    freeze()
    with pytest.raises(SandboxLostError, match="stopped answering"):
        sandbox.files.read("a")
    assert set(running_guests()) == before


def test_closing_during_a_call_ends_it(sandbox):
    result = sandbox.run_code("print()\nwhile True: pass", on_output=lambda _: sandbox.close())
    assert result.status == "lost"


@pytest.mark.contract
@pytest.mark.only_on("firecracker", "gvisor", "bubblewrap", "container")
def test_no_guest_outlives_a_killed_owner(start_owner, eventually):
    """On Ray the guest is not the host process's descendant, and test_ray.py has this case."""
    owner = start_owner(
        """
sandbox.spawn("while :; do :; done")
if (child := os.fork()) == 0:  # it inherits every descriptor, and outlives the owner
    os.close(1)
    time.sleep(120)
    os._exit(0)
print("up", child, sandbox._session.running_guest.machine.folder.parent, sep="\\n")
time.sleep(600)
"""
    )
    child, folder = int(owner.stdout.readline()), Path(owner.stdout.readline().strip())
    family = set(procfs.family(owner.pid)) - {child}
    assert len(family) >= 3
    assert folder.exists()
    owner.kill()
    try:
        eventually(lambda: not any(map(exists, family)))
    finally:
        os.kill(child, signal.SIGKILL)
    assert not folder.exists()
    assert str(folder) not in Path("/proc/self/mounts").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "first", ['exec("true")', pytest.param("pause()", marks=pytest.mark.needs("pause"))]
)
@pytest.mark.contract
@pytest.mark.only_on("firecracker", "gvisor", "bubblewrap", "container", "ray")
def test_guests_end_even_if_owner_and_supervisor_are_both_killed(start_owner, eventually, first):
    code = f'sandbox.{first}; print("up", sandbox._session.running_guest.machine.folder.parent, sep="\\n")'
    owner = start_owner(f"{code}; time.sleep(600)")
    folder, family = Path(owner.stdout.readline().strip()), procfs.family(owner.pid)
    owner.send_signal(signal.SIGSTOP)
    os.kill(family[1], signal.SIGKILL)
    owner.kill()
    eventually(lambda: not any(map(exists, family)))
    start_owner(code).wait()
    assert not folder.exists()


def test_a_forked_child_leaves_its_parents_sandbox_alone(start_owner, backend):
    owner = start_owner(
        """
from agent_sandbox import BackendUnavailableError, SandboxClosedError
sandbox.run_code("x = 1")
if os.fork() == 0:
    try:
        sandbox.run_code("x = 2")
    except SandboxClosedError:
        print("up")
    sandbox.close()
    try:
        with Sandbox(Policy(memory_mb=256), image=Image.minimal(), backend=sys.argv[1]) as own:
            print(own.run_code("3").value)
    except BackendUnavailableError as error:
        print("refused" if "does not survive a fork" in str(error) else error)
    sys.exit()
os.wait()
print(sandbox.run_code("x").value)
"""
    )
    assert owner.stdout.read().split() == ["refused" if backend == "ray" else "3", "1"]


@pytest.mark.slow
async def test_cancelling_while_a_timeout_interrupts_spares_the_sandbox(sandbox):
    await sandbox.files.awrite("kept", "")
    interrupted = asyncio.Event()
    code = "import signal; signal.signal(signal.SIGINT, lambda *_: print())\nwhile True: pass"
    task = asyncio.create_task(
        sandbox.arun_code(code, timeout=1, on_output=lambda _: interrupted.set())
    )
    await interrupted.wait()
    task.cancel()
    result = await sandbox.arun_code("import os; os.listdir()")
    assert (result.value, result.state_lost) == ("['kept']", True)
