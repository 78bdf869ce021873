"""What the groups share: figures, rows, and interleaved measurements."""

import ctypes
import json
import platform
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from agent_sandbox._supervisor import procfs

Trial = Callable[[], float]
"""Does something once, and returns the seconds that the part which counts took."""
_SYS_KCMP = {"x86_64": 312, "aarch64": 272}[platform.machine()]
_KCMP_VM = 1


@dataclass(frozen=True)
class Figure:
    median: float
    p95: float | None = None
    unit: str = "ms"

    @classmethod
    def of(cls, values: Iterable[float], unit: str = "ms") -> "Figure":
        """For milliseconds, the values are seconds."""
        scale = 1000 if unit == "ms" else 1
        ordered = sorted(value * scale for value in values)
        return cls(statistics.median(ordered), ordered[round(0.95 * (len(ordered) - 1))], unit)

    def __str__(self) -> str:
        spread = "" if self.p95 is None else f" ({_rounded(self.p95)})"
        return f"{_rounded(self.median)}{spread} {self.unit}".strip()


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


@dataclass(frozen=True)
class Row:
    what: str
    ours: Figure
    baseline: str
    theirs: Figure
    max_ratio: float | None = None
    peers: dict[str, Figure] = field(default_factory=dict)

    @property
    def ratio(self) -> float:
        return self.ours.median / self.theirs.median

    @property
    def missed(self) -> bool:
        return self.max_ratio is not None and self.ratio > self.max_ratio

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, line: str) -> "Row":
        row = json.loads(line)
        peers = {name: Figure(**figure) for name, figure in row["peers"].items()}
        figures = {name: Figure(**row[name]) for name in ("ours", "theirs")}
        return cls(**row | figures | {"peers": peers})


def timed(action: Callable[[], object]) -> Trial:
    def trial() -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    return trial


def interleaved(*trials: Trial, rounds: int, batch: int = 1) -> list[Figure]:
    """Alternate the trials, so that a change in load hits them all. A first round warms up."""
    taken: list[list[float]] = [[] for _ in trials]
    for _ in range(rounds + 1):
        for trial, seconds in zip(trials, taken, strict=True):
            seconds += [trial() for _ in range(batch)]
    return [Figure.of(seconds[batch:]) for seconds in taken]


def expect(value: object, expected: object) -> None:
    if value != expected:
        raise SystemExit(f"A wrong answer: {value!r:.300}, and not {expected!r:.300}")


def _share_an_address_space(one: int, other: int) -> bool:
    order = ctypes.CDLL(None, use_errno=True).syscall(_SYS_KCMP, one, other, _KCMP_VM)
    if order < 0:
        raise OSError(ctypes.get_errno(), "kcmp cannot compare two processes")
    return order == 0


def _one_for_each_address_space(pids: list[int]) -> list[int]:
    """gVisor runs a guest's process as several of the host's, and each reports all of its pages."""
    return [
        pid
        for place, pid in enumerate(pids)
        if not any(_share_an_address_space(pid, earlier) for earlier in pids[:place])
    ]


def pss_mb(pid: int) -> float:
    """The memory of a process and its descendants, with each page divided among its users."""
    members = _one_for_each_address_space(procfs.family(pid))
    rollups = (Path(f"/proc/{member}/smaps_rollup").read_text() for member in members)
    lines = (line.split() for rollup in rollups for line in rollup.splitlines())
    return sum(int(line[1]) for line in lines if line[0] == "Pss:") * 1024 / 1e6
