"""The best that two other designs could do, from their parts alone in bare runsc.

In one the host speaks straight to the interpreter. In the other the guest program forks it.
"""

import tempfile
from pathlib import Path

from bare_runsc import BareRunsc
from calls import ipykernel, trivial_call
from measure import Figure, Row, expect, interleaved, pss_mb, timed

from agent_sandbox import Image, Sandbox

_COUNT = 100
_PATH = "import os, sys\nsys.path.insert(0, '/usr/local/lib/sandbox')\n"
_DRIVER = "from agent_sandbox._guest.drivers.python.main import Driver\n"
_SERVE = "Driver(os.dup(0), os.dup(1)).serve()\n"
_GUEST_PROGRAM = """
sys.modules.update(ssl=None, bz2=None, lzma=None)
import agent_sandbox._guest.server
"""
# A collection after the fork would copy the pages that the two processes share.
_FORK = "import gc\ngc.collect()\ngc.freeze()\nif os.fork(): os.wait()\n"


def _without_the_guest_program(scratch):
    python = ("/usr/local/bin/python", "-c", _PATH + _DRIVER + _SERVE)
    with (
        Sandbox(backend="gvisor") as sandbox,
        BareRunsc(Image(), scratch).run(*python) as driver,
        ipykernel() as execute,
    ):
        expect(driver.output.recv(4096).strip(), b'{"type": "ready"}')
        request = "run /dev/null /dev/null 5\n1 + 1"
        call, alone, jupyter = interleaved(
            trivial_call(sandbox),
            timed(lambda: expect('"value": "2"' in driver.evaluate(request), True)),
            timed(lambda: execute("1 + 1")),
            rounds=20,
            batch=50,
        )
    baseline = "an ipykernel execute"
    yield Row("a trivial `run_code`", call, baseline, jupyter)
    yield Row("the interpreter alone, with no library on the host", alone, baseline, jupyter)


def _idle_memory(scratch, setup):
    with BareRunsc(Image.minimal(), scratch, setup).crowd(_COUNT) as guests:
        guests[-1].stop()
        return Figure.of((pss_mb(guest.pid) for guest in guests), "MB")


def _with_a_forked_interpreter(scratch):
    bare = _idle_memory(scratch, "")
    for what, setup in {
        "forked after the guest program's imports": _GUEST_PROGRAM + _DRIVER + _FORK,
        "with no guest program": _DRIVER,
    }.items():
        memory = _idle_memory(scratch, _PATH + setup)
        yield Row(f"100 idle: the interpreter's imports, {what}", memory, "bare runsc", bare)


def rows():
    with tempfile.TemporaryDirectory() as scratch:
        yield from _without_the_guest_program(Path(scratch))
        yield from _with_a_forked_interpreter(Path(scratch))
