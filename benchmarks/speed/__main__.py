"""Measure each row of docs/internals/performance.md beside its baseline, and print the tables.

It needs the `dev` extra, bubblewrap, and a machine with nothing else to do. Without KVM the
Firecracker rows run in `scripts/kvm-host`, and their heading says so.
"""

import argparse
import importlib
import os
import subprocess
import sys
from pathlib import Path

import report
from measure import Row

from agent_sandbox import BackendUnavailableError, Image
from agent_sandbox._backends.registry import backend_named

GROUPS = (
    "starts",
    "calls",
    "heavy_calls",
    "tools",
    "transfers",
    "crowd",
    "floors",
    "imports",
    "gateway",
    "stores",
    "host_tools",
    "workspaces",
    "firecracker",
)
_ROOT = Path(__file__).parents[2]


def _in_a_new_process(group: str, *within: str | Path) -> list[Row]:
    """In its own process, a group inherits no other's imports, threads or memory."""
    print(f"Measuring {group}", file=sys.stderr)
    command = [*within, sys.executable, Path(__file__).parent, "--raw", group]
    ended = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if ended.returncode:
        raise SystemExit(f"{ended.stdout}The group {group} failed.")
    return [Row.from_json(line) for line in ended.stdout.splitlines() if line.startswith("{")]


def _firecracker(floor: Path) -> tuple[str, list[Row]]:
    if not (floor / "rootfs.ext4").exists():
        prepare = (_ROOT / "scripts/firecracker-floor", "prepare", floor)
        kernel = "--kernel=linux-image-6.12-cloud-amd64"
        subprocess.run([sys.executable, *prepare, kernel], stdout=sys.stderr, check=True)
    os.environ["AGENT_SANDBOX_FIRECRACKER"] = str(floor.resolve() / "firecracker")
    backend = backend_named("firecracker")
    backend.prepare(Image.minimal())
    try:
        backend.check_host()
    except BackendUnavailableError:
        return "Firecracker, emulated", _in_a_new_process("firecracker", _ROOT / "scripts/kvm-host")
    return "Firecracker", _in_a_new_process("firecracker")


def main() -> None:
    parser = argparse.ArgumentParser("python benchmarks/speed", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"of {', '.join(GROUPS)} (default: all)")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="write an SVG there")
    parser.add_argument("--floor", type=Path, default=_ROOT / ".cache/floor", metavar="FOLDER")
    parser.add_argument("--raw", choices=GROUPS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.raw:
        for row in importlib.import_module(arguments.raw).rows():
            print(row.to_json(), flush=True)
        return
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"there is no group named {', '.join(sorted(unknown))}")
    sections: dict[str, list[Row]] = {}
    for group in arguments.groups or GROUPS:
        if group == "firecracker":
            title, rows = _firecracker(arguments.floor)
        else:
            title = "gVisor"
            rows = _in_a_new_process(group)
        sections.setdefault(title, []).extend(rows)
    for title, rows in sections.items():
        print(f"## {title}\n\n{report.table(rows)}\n")
    if arguments.chart:
        arguments.chart.write_text(report.chart(sections))


main()
