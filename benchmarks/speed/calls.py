"""A trivial call on gVisor, and what an audit adds to it."""

import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import peers
from bare_runsc import BareRunsc
from jupyter_client.manager import start_new_kernel
from measure import Row, expect, interleaved, timed

from agent_sandbox import Image, Sandbox


def trivial_call(sandbox):
    return timed(lambda: expect(sandbox.run_code("1 + 1").value, "2"))


@contextmanager
def ipykernel():
    """Yields a function that runs code, and returns what it printed."""
    kernel, client = start_new_kernel(stderr=subprocess.DEVNULL)

    def execute(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append)
        expect(reply["content"]["status"], "ok")
        return "".join(message["content"].get("text", "") for message in messages)

    try:
        yield execute
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def rows():
    with (
        tempfile.TemporaryDirectory() as folder,
        Sandbox(backend="gvisor") as plain,
        Sandbox(backend="gvisor", audit=Path(folder, "audit.jsonl")) as logged,
        Sandbox(backend="bubblewrap") as native,
        BareRunsc(Image.minimal(), Path(folder)).restore() as bare,
        ipykernel() as execute,
    ):
        calls = map(trivial_call, (plain, logged, native))
        evaluate = timed(lambda: expect(bare.evaluate("1 + 1"), "2"))
        in_jupyter = timed(lambda: execute("1 + 1"))
        figures = interleaved(*calls, evaluate, in_jupyter, rounds=20, batch=50)
    ours, audited, without_gvisor, floor, jupyter = figures
    with peers.gvisor_sandbox() as peer:
        call = ("print(1 + 1)", "2\n")
        rest = interleaved(peers.call_bubblewrap(*call), peers.call_gvisor(peer, *call), rounds=20)
    baseline = "an ipykernel execute"
    yield Row("a trivial `run_code`", ours, baseline, jupyter, 0.2, peers.named(rest))
    yield Row('the same with `backend="bubblewrap"`', without_gvisor, baseline, jupyter)
    yield Row("one `read`, `eval` and `write` in bare runsc", floor, baseline, jupyter)
    yield Row("a trivial `run_code` with an audit file", audited, "without", ours)
