"""What the benchmarks share: timing a call, and printing a row beside its baseline."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    median: float
    p95: float | None = None

    @classmethod
    def of(cls, seconds: list[float]) -> "Timing":
        return cls(
            statistics.median(seconds), sorted(seconds)[int(0.95 * (len(seconds) - 1) + 0.5)]
        )

    def __str__(self) -> str:
        spread = "" if self.p95 is None else f" (p95 {_milliseconds(self.p95)})"
        return f"{_milliseconds(self.median)} ms{spread}"


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.0f}" if seconds >= 0.1 else f"{seconds * 1000:.3g}"


def seconds_for(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def side_by_side(*actions: Callable[[], object], rounds: int, batch: int = 1) -> list[Timing]:
    """Time the actions in turns, so that a change in the machine's load hits them all."""
    taken: list[list[float]] = [[] for _ in actions]
    for _ in range(rounds):
        for action, seconds in zip(actions, taken, strict=True):
            seconds += [seconds_for(action) for _ in range(batch)]
    return [Timing.of(seconds) for seconds in taken]


def print_header() -> None:
    print("| measure | ours | baseline | its time | ratio | target |")
    print("| --- | --- | --- | --- | --- | --- |")


def print_row(what: str, ours: Timing, baseline: str, theirs: Timing, most: float | None) -> None:
    ratio = ours.median / theirs.median
    target = "" if most is None else f"at most {most:.2g}{'' if ratio <= most else ': missed'}"
    print(f"| {what} | {ours} | {baseline} | {theirs} | {ratio:.2f} | {target} |", flush=True)
