"""A trivial call and a first result on gVisor, beside what an application would use instead.

python benchmarks/gvisor_calls.py
"""

import subprocess
import sys

from jupyter_client.manager import start_new_kernel
from measure import print_header, print_row, side_by_side

from agent_sandbox import Sandbox


def trivial_call() -> None:
    kernel, client = start_new_kernel(stderr=subprocess.DEVNULL)
    try:
        with Sandbox(backend="gvisor") as sandbox:

            def ours() -> None:
                assert sandbox.run_code("1 + 1").value == "2"

            def theirs() -> None:
                reply = client.execute_interactive("1 + 1", output_hook=lambda _: None)
                assert reply["content"]["status"] == "ok"

            side_by_side(ours, theirs, rounds=1, batch=50)
            sandboxed, jupyter = side_by_side(ours, theirs, rounds=20, batch=50)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    print_row("a trivial `run_code`", sandboxed, "an ipykernel execute", jupyter, 1 / 3)


def first_pandas_result() -> None:
    code = "import pandas; print(pandas.Series([1, 2]).sum())"

    def ours() -> None:
        with Sandbox(backend="gvisor") as sandbox:
            assert sandbox.run_code(code).stdout == "3\n"

    def theirs() -> None:
        assert subprocess.check_output([sys.executable, "-c", code]) == b"3\n"

    sandboxed, bare = side_by_side(ours, theirs, rounds=20)
    print_row("start, a pandas result, close", sandboxed, "the same, unsandboxed", bare, None)


if __name__ == "__main__":
    print_header()
    trivial_call()
    first_pandas_result()
