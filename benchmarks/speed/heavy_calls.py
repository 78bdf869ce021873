"""Calls on gVisor that print much, start a process, or end beside many files."""

from calls import ipykernel, trivial_call
from measure import Row, expect, interleaved, timed

from agent_sandbox import Sandbox

_PRINTS = "for number in range(100_000): print(number)"
_PRINTED = "".join(f"{number}\n" for number in range(100_000))
_OWN_COMMAND = """
import subprocess, time
began = time.perf_counter()
subprocess.run(["bash", "-c", "true"], check=True)
time.perf_counter() - began
"""
_MANY_FILES = "for number in range(10_000): open(f'/outputs/{number}.txt', 'w').close()"
_ONE_FILE = "with open('/outputs/one.txt', 'a') as file: file.write('x')"


def _prints(sandbox):
    with ipykernel() as execute:
        ours = timed(lambda: expect(sandbox.run_code(_PRINTS).stdout, _PRINTED))
        theirs = timed(lambda: expect(execute(_PRINTS), _PRINTED))
        printing, jupyter = interleaved(ours, theirs, rounds=15)
    yield Row("100,000 prints", printing, "ipykernel", jupyter, 1)


def _command(sandbox):
    def own():
        return float(sandbox.run_code(_OWN_COMMAND).value)

    ours = timed(lambda: expect(sandbox.exec("true").exit_code, 0))
    command, floor = interleaved(ours, own, rounds=10, batch=10)
    yield Row('`exec("true")`', command, "`bash -c true` from the code", floor, 1.2)


def _many_outputs(empty):
    def writing_call(sandbox):
        return timed(lambda: expect(len(sandbox.run_code(_ONE_FILE).files), 1))

    with Sandbox(backend="gvisor") as full:
        expect(len(full.run_code(_MANY_FILES).files), 10_000)
        many, none = interleaved(*map(trivial_call, (full, empty)), rounds=10, batch=20)
        yield Row("a call with 10,000 files in `/outputs`", many, "with none", none, 2)
        many, none = interleaved(*map(writing_call, (full, empty)), rounds=10, batch=10)
        yield Row("the same, if it writes one there", many, "with that one alone", none)


def rows():
    with Sandbox(backend="gvisor") as sandbox:
        yield from _prints(sandbox)
        yield from _command(sandbox)
        yield from _many_outputs(sandbox)
