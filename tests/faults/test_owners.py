"""Host processes that fork, as gunicorn and multiprocessing do, and those that share a cache."""

import pytest

pytestmark = pytest.mark.slow


def test_workers_forked_from_a_busy_process_have_their_own_sandboxes(own_cache, run_owner):
    code = """
import multiprocessing, threading

def is_refused(action):
    try:
        action()
    except SandboxClosedError as error:
        return "forked from" in str(error)

def work(number):
    inherited = [sandbox.pause, sandbox.fork, sandbox.files.list, lambda: sandbox.run_code("1")]
    inherited += [process.kill, process.wait, process.stdout.read, process.stdout.readline]
    assert all(map(is_refused, [*inherited, lambda: process.stdin.write("a")]))
    sandbox.close()
    own = pool.acquire(**small)  # It is left open, for the worker's exit to end.
    return own.run_code(f"globals().get('x', {number})").value

with Pool(warm=0) as pool:
    sandbox = pool.acquire(**small)
    process = sandbox.spawn("read line; echo $line; touch over")
    running = threading.Event()
    results = []
    wait = "import os, time; x = 42; print()\\nwhile not os.path.exists('over'): time.sleep(0.05)\\nx"
    call = lambda: results.append(sandbox.run_code(wait, timeout=800, on_output=lambda _: running.set()))
    caller = threading.Thread(target=call)
    caller.start()
    running.wait()
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as workers:
        print(workers.map(work, range(2), chunksize=1))
    process.stdin.write("mine\\n")
    caller.join()
    print(process.stdout.read(), results[0].value, results[0].state_lost)
"""
    assert run_owner(code, own_cache()).stdout == "['0', '1']\nb'mine\\n' 42 False\n"


@pytest.mark.only_on("gvisor")
def test_a_worker_forked_in_the_middle_of_a_build_shares_it_and_outlives_its_parent(
    own_cache, run_owner
):
    code = """
import threading
from agent_sandbox._templates import template
booting = threading.Event()
forked = threading.Event()
template.progress = lambda _: (booting.set(), forked.wait())
starter = threading.Thread(target=lambda: Sandbox(**small).run_code("1"))
starter.start()
booting.wait()
parents_end, held = os.pipe()
if os.fork() == 0:
    os.close(held)
    template.progress = print
    with Sandbox(**small) as sandbox:
        sandbox.run_code("x = 42")
        os.read(parents_end, 1)
        print(sandbox.run_code("x").value)
else:
    forked.set()
    starter.join()
"""
    assert run_owner(code, own_cache(without=["snapshots"])).stdout == "42\n"


@pytest.mark.only_on("gvisor")
def test_processes_on_one_cache_boot_once_and_survive_each_other(own_cache, start_owner, run_owner):
    code = """
from agent_sandbox._templates import template
template.progress = lambda _: print("booted", end=" ")
with Sandbox(**small, inputs={"a": b"own"}) as sandbox:
    print("up")
    input()
    with sandbox.fork() as copy:
        print(copy.exec("cat /inputs/a").stdout)
"""
    home = own_cache(without=["snapshots"])
    survivor, killed = (start_owner(code, home) for _ in range(2))
    assert sorted(host.stdout.readline() for host in (survivor, killed)) == [
        "booted up\n",
        "up\n",
    ]
    killed.kill()
    prune = "from agent_sandbox._cache import pruning; pruning.shrink(0)"
    run_owner(f"{prune}; Sandbox(**small).run_code('1')", home)
    assert survivor.communicate("\n") == ("own\n", "")
