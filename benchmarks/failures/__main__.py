"""Measure how often the line that explains a failure survives rendering, and print the table.

Each case really runs pytest, gcc, cargo, tsc, npm, pip or pandas on the host, without a network.
A model wrote the cases without seeing the renderer or its scores, and the explaining lines are
model-labelled. A line survives if its label is anywhere in the rendered text.

Every third case is set aside. To tune the renderer, use `--tuning`, and read neither the cases'
source nor the outputs in `.cache/failures/set-aside`.

The first run installs TypeScript with npm. That and the outputs are kept in `.cache/failures`, so
delete that folder after upgrading a tool.
"""

import argparse
import importlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import running
from case import Case

from agent_sandbox import Result, count_tokens, truncate

TOOLS = ("pytest", "gcc", "cargo", "tsc", "npm", "pip", "pandas")
BUDGETS = (500, 2000)
SHORTEST = 2500


@dataclass(frozen=True)
class Run:
    title: str
    label: str
    path: Path
    output: str
    set_aside: bool


def _render(output: str, budget: int) -> str:
    return Result(status="error", exit_code=1, text=output).render(budget)


def _cases() -> Iterator[tuple[str, Case, bool]]:
    """The count goes on from one tool to the next, so exactly a third is set aside."""
    number = 0
    for tool in TOOLS:
        for case in importlib.import_module(f"{tool}_runs").CASES:
            number += 1
            yield tool, case, number % 3 == 0


def _run(tool: str, case: Case, set_aside: bool) -> Run:
    digest = running.digest(case)
    if set_aside:
        title, path = "a set-aside case", running.CACHE / f"set-aside/{digest}.txt"
    else:
        title = f"{tool}/{case.name}"
        path = running.CACHE / f"tuning/{tool}-{case.name}-{digest}.txt"
    kept = path.exists()
    try:
        if not kept:
            print(f"Running {title}", file=sys.stderr)
        output = path.read_bytes().decode() if kept else running.run(case)
        if case.label not in output:
            raise running.UnfitError("its label is not in its output")
        if count_tokens(output) <= SHORTEST:
            raise running.UnfitError(f"its output is not over {SHORTEST:,} tokens")
    except running.UnfitError as error:
        raise SystemExit(f"Cannot use {title}: {error}.") from None
    if not kept:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_bytes(output.encode())
        partial.replace(path)
    return Run(title, case.label, path, output, set_aside)


def _misses(runs: list[Run], shorten: Callable[[str, int], str], budget: int) -> list[Run]:
    return [run for run in runs if run.label not in shorten(run.output, budget)]


def _share(runs: list[Run], shorten: Callable[[str, int], str], budget: int) -> str:
    survived = len(runs) - len(_misses(runs, shorten, budget))
    return f"{survived / len(runs):.0%} ({survived} of {len(runs)})"


def main() -> None:
    parser = argparse.ArgumentParser(
        "python benchmarks/failures",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--tuning", action="store_true", help="use the tuning cases alone, and list each miss"
    )
    tuning_only = parser.parse_args().tuning
    running.prepare()
    runs = [
        _run(tool, case, aside) for tool, case, aside in _cases() if not aside or not tuning_only
    ]
    groups = {"tuning": [run for run in runs if not run.set_aside]}
    if not tuning_only:
        groups["set aside"] = [run for run in runs if run.set_aside]
    print("| cases | tokens | `Result.render` | plain head and tail |\n| --- | --- | --- | --- |")
    for title, group in groups.items():
        for budget in BUDGETS:
            shares = " | ".join(_share(group, shorten, budget) for shorten in (_render, truncate))
            print(f"| {title} | {budget:,} | {shares} |")
    if tuning_only:
        for budget in BUDGETS:
            if misses := _misses(groups["tuning"], _render, budget):
                print(f"\n`Result.render` misses these at {budget:,} tokens:\n")
            for run in misses:
                print(f"- {run.title}: {run.label!r} in {run.path}")


main()
