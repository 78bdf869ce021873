"""A trivial call on gVisor, and what an audit adds to it."""

import subprocess
import tempfile
from functools import partial
from pathlib import Path

import peers
from jupyter_client.manager import start_new_kernel
from measure import Row, expect, in_turns, timed

from agent_sandbox import Sandbox


def trivial_call(sandbox):
    return timed(lambda: expect(sandbox.run_code("1 + 1").value, "2"))


def _beside_ipykernel(sandbox):
    kernel, client = start_new_kernel(stderr=subprocess.DEVNULL)
    try:

        def execute():
            reply = client.execute_interactive("1 + 1", output_hook=lambda _: None)
            expect(reply["content"]["status"], "ok")

        ours, jupyter = in_turns(trivial_call(sandbox), timed(execute), rounds=20, batch=50)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    with peers.gvisor_sandbox() as peer:
        call = ("print(1 + 1)", "2\n")
        rest = in_turns(peers.call_bubblewrap(*call), peers.call_gvisor(peer, *call), rounds=20)
    return Row(
        "a trivial `run_code`", ours, "an ipykernel execute", jupyter, 0.2, peers.named(rest)
    )


def rows():
    make = partial(Sandbox, backend="gvisor")
    with tempfile.TemporaryDirectory() as folder, make() as plain:
        yield _beside_ipykernel(plain)
        with make(audit=Path(folder, "audit.jsonl")) as logged:
            without, audited = in_turns(*map(trivial_call, (plain, logged)), rounds=50, batch=20)
    yield Row("a trivial `run_code` with an audit file", audited, "without", without)
