"""From `Sandbox()` to the first result on Firecracker, beside the least that its raw API allows.

    scripts/firecracker-floor prepare FLOOR --kernel linux-image-6.12-cloud-amd64
    export AGENT_SANDBOX_FIRECRACKER=FLOOR/firecracker
    agent-sandbox prepare --backend firecracker --minimal
    scripts/kvm-host python benchmarks/firecracker_start.py FLOOR

Run it as root, so that the sandboxes are jailed. With real KVM, leave `scripts/kvm-host` out.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from measure import Timing, print_header, print_row

from agent_sandbox import Image, Policy, Sandbox

ROUNDS, BATCH = 3, 7
FLOOR = Path(__file__).parent.parent / "scripts/firecracker-floor"


def first_result() -> float:
    start = time.perf_counter()
    with Sandbox(Policy(memory_mb=256), image=Image.minimal(), backend="firecracker") as sandbox:
        result = sandbox.run_code("1 + 1")
        taken = time.perf_counter() - start
    assert result.value == "2", result
    return taken


def main() -> None:
    first_result()  # boots and snapshots the image
    command = [sys.executable, str(FLOOR), "run", sys.argv[1], f"--restores={BATCH}"]
    starts, floors = [], []
    for _ in range(ROUNDS):  # in turns, so that a change in the machine's load hits both
        starts += [first_result() for _ in range(BATCH)]
        floors.append(json.loads(subprocess.check_output(command)))
    ours = Timing.of(starts)
    floor = {name: statistics.median(run[name] for run in floors) for name in floors[0]}
    what = f"`Sandbox()` to first result, {'jailed' if os.geteuid() == 0 else 'in namespaces'}"
    print_header()
    print_row(what, ours, "raw restore, unjailed", Timing(floor["restore_s"]), 3)
    print_row(what, ours, "raw cold boot", Timing(floor["cold_boot_s"]), 0.2)


if __name__ == "__main__":
    main()
