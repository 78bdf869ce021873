"""Starts a supervised process, on the CPUs and in the network namespace that it is to have."""

import itertools
import os
import subprocess
from contextlib import ExitStack
from functools import cache

from agent_sandbox._supervisor import linux
from agent_sandbox._supervisor.messages import StartProcess

_cpu_counter = itertools.count(os.getpid())


def spawn(request: StartProcess, stdin: int) -> tuple[int, int]:
    """Return its process id, and the read end of the pipe that it prints to."""
    read_end, write_end = os.pipe2(os.O_CLOEXEC)
    try:
        # It gets the pipe for reading too, so that a VMM which outlives us gets no SIGPIPE.
        with open(f"/proc/self/fd/{write_end}", "r+b", buffering=0) as log:
            return _spawn(request, stdin, log.fileno()), read_end
    except OSError:
        os.close(read_end)
        raise
    finally:
        os.close(write_end)


def _spawn(request: StartProcess, stdin: int, log: int) -> int:
    all_cpus = os.sched_getaffinity(0)
    # We take on these settings for a moment, so that the child inherits them.
    with ExitStack() as undo:
        if request.visible_cpus:
            undo.callback(os.sched_setaffinity, 0, all_cpus)
            os.sched_setaffinity(0, _next_cpus(sorted(all_cpus), request.visible_cpus))
        if request.without_network:
            ours, empty = _network_namespaces()
            undo.callback(linux.enter_network_namespace, ours)
            linux.enter_network_namespace(empty)
        process = subprocess.Popen(
            request.argv,
            cwd=request.cwd,
            stdin=stdin,
            stdout=log,
            stderr=log,
            # If we are killed while it is stopped, the kernel sends SIGHUP to its orphaned group.
            process_group=0,
            preexec_fn=linux.die_with_parent if request.dies_with_supervisor else None,
        )
    process.returncode = 0  # The supervisor's loop reaps every child, so Popen must not try to.
    return process.pid


def _next_cpus(allowed: list[int], count: int) -> set[int]:
    """Hand CPUs out round-robin, since some guests stay on the ones that they start with."""
    return {allowed[next(_cpu_counter) % len(allowed)] for _ in range(count)}


@cache
def _network_namespaces() -> tuple[int, int]:
    """Return ours and an empty one. Making one for each VMM would slow every restore down."""
    ours = os.open("/proc/self/ns/net", os.O_RDONLY)
    linux.enter_new_network_namespace()
    empty = os.open("/proc/self/ns/net", os.O_RDONLY)
    return ours, empty
