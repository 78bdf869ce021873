"""What an audit adds to a trivial call.

python benchmarks/audit.py
"""

import tempfile
from functools import partial
from pathlib import Path

from measure import print_header, print_row, side_by_side

from agent_sandbox import Image, Policy, Sandbox

if __name__ == "__main__":
    make = partial(Sandbox, Policy(memory_mb=256), image=Image.minimal(), backend="gvisor")
    with (
        tempfile.TemporaryDirectory() as folder,
        make() as plain,
        make(audit=Path(folder, "audit.jsonl")) as logged,
        make(audit=lambda _: None) as called,
    ):
        calls = [partial(sandbox.run_code, "1 + 1") for sandbox in (plain, logged, called)]
        side_by_side(*calls, rounds=1, batch=50)
        without, to_file, to_function = side_by_side(*calls, rounds=50, batch=20)
    print_header()
    print_row("a trivial `run_code`, with a file", to_file, "no audit", without, None)
    print_row("with a function that does nothing", to_function, "no audit", without, None)
