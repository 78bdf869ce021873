"""A part of a sandbox is killed at each stage. The end is a clear error or a recovery."""

import os
import signal
import subprocess
import zipfile
from contextlib import suppress

import pytest
from leaks import command

from agent_sandbox import Result, Sandbox, SandboxError, SandboxLostError
from agent_sandbox._supervisor import procfs

from .steps import steps, strike

pytestmark = pytest.mark.slow
SET_UP = "x = 42; open('large', 'wb').write(bytes(2 << 20))"


def on_gvisor(*values):
    return pytest.param(*values, marks=pytest.mark.only_on("gvisor"))


def kill(*pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@pytest.fixture
def new_guests(leaks, running_guests):
    earlier = set(running_guests())
    return lambda: set(running_guests()) - earlier


@pytest.fixture
def killers(new_guests, template):
    def guest_program(_):
        for pid in new_guests():
            with suppress(OSError):
                argv = template.launcher.command("kill", "sandbox", "KILL")
                subprocess.run(argv, cwd=f"/proc/{pid}/cwd", capture_output=True)

    return {"vmm": lambda _: kill(*new_guests()), "guest program": guest_program}


VICTIMS = ["vmm", on_gvisor("guest program")]


def holds_x_or_says_why_not(sandbox, *, was_told=False):
    """A kill may take effect as late as during this call."""
    result = sandbox.run_code("x")
    return result.value == "42" or result.state_lost or was_told


@pytest.mark.parametrize("victim", VICTIMS)
def test_a_start_that_is_killed_is_made_again(backend, small, killers, victim):
    for step in steps(backend, stride=1 if victim == "vmm" else 4):
        sandbox = Sandbox(**small, inputs={"a": b"a"})
        caller, struck = strike(sandbox.__aenter__, step, killers[victim])
        with caller.result():
            result = sandbox.exec("cat /inputs/a")
            assert result.stdout == "a" or result.state_lost
        if not struck:
            break


@pytest.mark.parametrize("victim", VICTIMS)
@pytest.mark.parametrize(
    ("stage", "stride"),
    [
        ("call", 3),
        ("transfer", 4),
        on_gvisor("pause", 3),
        ("fork", 4),
        on_gvisor("save", 9),
        on_gvisor("close", 3),
    ],
)
def test_an_operation_ends_whole_or_reports_the_loss(
    backend, small, killers, tmp_path, victim, stage, stride
):
    operation = {
        "call": lambda: sandbox.arun_code("import shutil; shutil.copy('large', '/outputs')"),
        "transfer": lambda: sandbox.files.adownload("large", tmp_path / "large"),
        "pause": lambda: sandbox.apause(),
        "fork": lambda: sandbox.afork(),
        "save": lambda: sandbox.asave(tmp_path),
        "close": lambda: sandbox.aclose(),
    }[stage]
    for step in steps(backend, stride * (1 if victim == "vmm" else 3)):
        with Sandbox(**small, outputs=tmp_path) as sandbox:
            sandbox.run_code(SET_UP)
            caller, struck = strike(operation, step, killers[victim])
            outcome = caller.exception() or caller.result()
            if isinstance(outcome, BaseException):
                assert struck and isinstance(outcome, SandboxError)
            elif isinstance(outcome, Sandbox):
                assert holds_x_or_says_why_not(outcome)
                outcome.close()
            if stage != "close":
                was_told = isinstance(outcome, SandboxLostError) or (
                    isinstance(outcome, Result) and outcome.state_lost
                )
                assert holds_x_or_says_why_not(sandbox, was_told=was_told)
        for path in tmp_path.iterdir():
            assert zipfile.is_zipfile(path) or path.read_bytes() == bytes(2 << 20)
            path.unlink()
        if not struck:
            break


@pytest.mark.only_on("gvisor")
@pytest.mark.parametrize("part", ["runsc-gofer", "runsc-sandbox"])
def test_gvisor_never_runs_on_without_one_of_its_parts(new_guests, small, eventually, part):
    with Sandbox(**small) as sandbox:
        (vmm,) = new_guests()
        kill(*(pid for pid in procfs.children(vmm) if command(pid).startswith(part)))
        eventually(lambda: not new_guests())
        result = sandbox.exec(["echo", "again"])
        assert (result.stdout, result.state_lost) == ("again\n", True)


@pytest.mark.parametrize("paused", [on_gvisor(False), True], ids=["running", "paused"])
def test_after_its_supervisor_is_killed_a_sandbox_starts_again_with_its_inputs(
    own_cache, run_owner, paused
):
    code = f"""
import time
from agent_sandbox._supervisor import procfs
with Sandbox(**small, inputs={{"a": b"kept"}}) as sandbox:
    if {paused}:
        sandbox.pause()
    os.kill(procfs.children(os.getpid())[0], signal.SIGKILL)
    while sandbox._session.running_guest:
        time.sleep(0.05)
    result = sandbox.exec("cat /inputs/a")
    print(result.stdout, result.state_lost)
"""
    assert run_owner(code, own_cache()).stdout == "kept True\n"


KILL_AT = """
import contextlib, select
import pkgutil
from agent_sandbox._supervisor import procfs

def kill_at(place, victims, nth=1):
    holder_name, _, name = place.rpartition(".")
    holder = pkgutil.resolve_name("agent_sandbox." + holder_name)
    real = getattr(holder, name)
    calls = []
    def instead(*arguments, **keywords):
        calls.append(1)
        if len(calls) == nth:
            for pid in victims():
                with contextlib.suppress(ProcessLookupError):
                    ended = os.pidfd_open(pid)
                    os.kill(pid, signal.SIGKILL)
                    # A death that is noticed only in a later step would give that step's error.
                    select.select([ended], [], [], 60)
        return real(*arguments, **keywords)
    setattr(holder, name, instead)

host = lambda: [os.getpid()]
starters = lambda: [pid for child in procfs.children(os.getpid()) for pid in procfs.children(child)]
vmm = lambda: [pid for starter in starters() for pid in procfs.family(starter)]
"""
ANSWER = """
with Sandbox(**small) as sandbox:
    print(sandbox.run_code("6 * 7").value)
"""
BOOT = "_backends.gvisor.backend.GVisorMachine.enforce_limits"
SNAPSHOT = "_backends.gvisor.backend.GVisorMachine.while_alive"


def unfinished(home):
    return [path.parent.name for path in home.glob("*/*.partial-*")]


@pytest.mark.only_on("gvisor")
def test_a_host_process_killed_in_a_build_leaves_nothing_that_the_next_uses_or_keeps(
    own_cache, run_owner
):
    home = own_cache(without=["images", "snapshots"])
    for place, kind in [
        ("_images.tree.Tree.make_world_readable", "images"),
        (BOOT, "snapshots"),
        (SNAPSHOT, "snapshots"),
    ]:
        run_owner(f"{KILL_AT}\nkill_at({place!r}, host){ANSWER}", home, status=-signal.SIGKILL)
        assert unfinished(home) == [kind]
    assert run_owner(ANSWER, home).stdout == "42\n"
    assert unfinished(home) == []


@pytest.mark.only_on("gvisor")
def test_a_vmm_killed_in_its_boot_or_snapshot_is_an_error_and_the_next_start_works(
    own_cache, run_owner
):
    code = f"""{KILL_AT}
for place in ({BOOT!r}, {SNAPSHOT!r}):
    kill_at(place, vmm)
    try:
        Sandbox(**small).run_code("1")
    except BackendUnavailableError as error:
        print(str(error).partition(" (")[0])
{ANSWER}"""
    home = own_cache(without=["snapshots"])
    output = run_owner(code, home).stdout
    assert output == "gVisor cannot start: a guest did not boot\n" * 2 + "42\n"
    assert unfinished(home) == []


@pytest.mark.parametrize(
    ("operation", "place", "nth"),
    [
        on_gvisor("Sandbox(**small).run_code('1')", "_protocol.channel.HostChannel.connect", 1),
        on_gvisor("sandbox.exec('yes')", "_client.capture.Capture.add", 3),
        on_gvisor("sandbox.exec('cp large /outputs')", "_protocol.stream.Stream.receive", 7),
        on_gvisor("sandbox.files.download('large', 'a')", "_protocol.stream.Stream.receive", 6),
        ("sandbox.fork()", "_checkpoints.snapshots.Snapshot.restore", 1),
        on_gvisor("sandbox.save('a')", "_checkpoints.trees.pack", 2),
        on_gvisor("sandbox.pause(); sandbox.close()", "_backends.base.Machine._close", 1),
    ],
    ids=["restore", "call", "outputs", "transfer", "fork", "save", "close"],
)
def test_a_host_process_that_is_killed_leaves_no_guest_and_no_part_of_a_file(
    own_cache, run_owner, tmp_path, operation, place, nth
):
    work = tmp_path / "work"
    work.mkdir()
    code = f"""{KILL_AT}
os.chdir({str(work)!r})
sandbox = Sandbox(**small, inputs={{"a": b"a"}}, outputs=".")
sandbox.run_code({SET_UP!r})
kill_at({place!r}, host, {nth})
{operation}
"""
    run_owner(code, own_cache(), status=-signal.SIGKILL)
    assert os.listdir(work) == []
