"""Many agents use many sandboxes while guests are killed at random. Exits 1 on any fault.

python benchmarks/soak.py
python benchmarks/soak.py --backend firecracker --sandboxes 200
"""

import argparse
import faulthandler
import gc
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from leaks import Leaks, adopting_orphans, descriptors, supervisors

from agent_sandbox import Allow, Image, Policy, Pool, Result, Sandbox, SandboxError, scope
from agent_sandbox._agents.runs import APPLICATION
from agent_sandbox._agents.tool import Call, CodeTool
from agent_sandbox._supervisor import procfs

ROUNDS, WARM_UP_ROUNDS = 10, 3
# After warm-up, at rest. The allocator keeps some of what is freed, and bounded caches fill.
MAX_GROWTH_MIB, MAX_GROWTH_OF_OBJECTS = 16, 0.01
STEP = "audit_log = globals().get('audit_log', '') + {token!r}; print({token!r}); audit_log"


class Footprint(NamedTuple):
    mebibytes: float
    objects: int
    threads: int
    descriptors: int

    @classmethod
    def now(cls) -> "Footprint":
        gc.collect()
        me = os.getpid()
        return cls(
            procfs.private_bytes(me) / 2**20,
            sys.getallocatedblocks(),
            threading.active_count(),
            len(descriptors(me)),
        )


class Tally:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self._lock = threading.Lock()

    def count(self, what: str) -> None:
        with self._lock:
            self.counts[what] += 1

    def require(self, holds: object, fault: str) -> None:
        if not holds:
            self.faults.append(fault)

    @contextmanager
    def refusable(self) -> Iterator[None]:
        """A kill may end an operation with one of the library's errors, and with no other."""
        try:
            yield
        except SandboxError as error:
            self.count("errors")
            self.count(f"errors: {type(error).__name__}")


class AuditLog:
    """What one sandbox must hold: every token that it was given since its last announced loss."""

    def __init__(self, tally: Tally, possible: frozenset[str] = frozenset({""})) -> None:
        self.tally, self.possible = tally, possible
        self.owes_word_of_loss = False

    def step(self, run_code: Callable[[str], Result], token: str) -> None:
        result = self._heard(run_code(STEP.format(token=token)), token)
        if result.ok:
            held = (result.value or "").strip("'")
            expected = {audit_log + token for audit_log in self.possible}
            self.tally.require(held in expected, f"held {held!r}, and not one of {expected}")
            self.possible = frozenset({held})
        if result.state_lost:  # perhaps just after it had answered
            self.possible |= {""}

    def echo(self, sandbox: Sandbox, token: str) -> None:
        self._heard(sandbox.exec(["echo", token]), token)

    def _heard(self, result: Result, token: str) -> Result:
        tally, said = self.tally, f"{token}\n"
        tally.count("calls")
        if result.state_lost:
            tally.count("losses announced")
            self.possible = self.possible | {""} if result.ok else frozenset({""})
        tally.require(result.state_lost or not self.owes_word_of_loss, "a loss went unannounced")
        # In the moment before its guest ends, a call may fail as any code can.
        self.owes_word_of_loss = not (result.ok or result.state_lost)
        was_cut = not result.ok and said.startswith(result.stdout)
        tally.require(was_cut or (result.ok and result.stdout == said), f"{token}: {result!r}")
        return result


class Soak:
    def __init__(self, options: argparse.Namespace, pool: Pool, scratch: Path) -> None:
        self.options, self.pool, self.scratch, self.tally = options, pool, scratch, Tally()
        self.shape = shape_of(options)
        self.tool = CodeTool(**self.shape, pool=pool, max_tokens=200, model=len)

    def agent(self, number: int) -> None:
        """One sandbox's life. The seed fixes what it does, though not whom its kills hit."""
        dice = random.Random(f"{self.options.seed}/{number}")
        calls, extra = divmod(self.options.calls, self.options.sandboxes)
        tokens = [f"{number}.{call};" for call in range(calls + (number < extra))]
        kill_at = dice.choice(tokens) if dice.random() < self.options.kill_rate else None

        def paced() -> Iterator[str]:
            for token in tokens:
                if token == kill_at:
                    self.kill_a_guest(dice)
                yield token

        self.tally.count("sandboxes")
        if (way := number % 4) == 0:
            self.converse(f"user-{number}" if dice.random() < 0.5 else None, paced())
            return
        sandbox = None
        for _ in range(5):
            with self.tally.refusable():
                sandbox = self.pool.acquire(**self.shape) if way == 1 else Sandbox(**self.shape)
                break
        assert sandbox is not None, "five starts in a row failed"
        try:
            self.use(sandbox, dice, paced())
        finally:
            sandbox.close()

    def converse(self, key: str | None, tokens: Iterator[str]) -> None:
        def run_code(code: str) -> Result:
            call = self.tool.parse({"code": code}, APPLICATION)
            assert isinstance(call, Call)
            return call.finish(Allow()).result

        audit_log = AuditLog(self.tally)
        with scope(key) as conversation:
            for token in tokens:
                with self.tally.refusable():
                    audit_log.step(run_code, token)
        conversation.close()

    def use(self, sandbox: Sandbox, dice: random.Random, tokens: Iterator[str]) -> None:
        audit_log = AuditLog(self.tally)
        for token in tokens:
            with self.tally.refusable():
                if dice.random() < 0.1:
                    audit_log.echo(sandbox, token)
                else:
                    audit_log.step(sandbox.run_code, token)
            with self.tally.refusable():
                if (roll := dice.random()) < 0.003:
                    self.fork(sandbox, audit_log, token)
                elif roll < 0.006:
                    sandbox.pause()
                    self.tally.count("pauses")
                elif roll < 0.05:
                    self.transfer(
                        sandbox, audit_log, token, dice.randbytes(dice.randrange(1 << 19))
                    )

    def fork(self, sandbox: Sandbox, audit_log: AuditLog, token: str) -> None:
        copy = sandbox.fork()
        try:
            self.tally.count("forks")
            AuditLog(self.tally, audit_log.possible).step(copy.run_code, f"fork-of-{token}")
        finally:
            copy.close()

    def transfer(self, sandbox: Sandbox, audit_log: AuditLog, token: str, data: bytes) -> None:
        sandbox.files.write(token, data)
        try:
            sandbox.files.download(token, copy := self.scratch / token)
        except FileNotFoundError:
            audit_log.owes_word_of_loss = True
            return
        self.tally.count("transfers")
        self.tally.require(copy.read_bytes() == data, f"{token} came back changed")
        copy.unlink()

    def kill_a_guest(self, dice: random.Random) -> None:
        """Any of our own, whatever it is doing. On gVisor, its kernel or file server may be hit."""
        if guests := [pid for supervisor in supervisors() for pid in procfs.children(supervisor)]:
            guest = guests[int(dice.random() * len(guests))]
            parts = [guest, *procfs.children(guest)]
            with suppress(ProcessLookupError):
                os.kill(parts[int(dice.random() * len(parts))], signal.SIGKILL)
                self.tally.count("kills")

    def at_rest(self) -> Footprint:
        with self.tally.refusable():
            self.pool.prewarm(**self.shape)
        for thread in threading.enumerate():
            if thread.name == "agent-sandbox-worker":
                thread.join()
        return Footprint.now()


def shape_of(options: argparse.Namespace) -> dict[str, object]:
    policy = Policy(memory_mb=256, timeout=600)
    return {"policy": policy, "image": Image.minimal(), "backend": options.backend}


def soak(options: argparse.Namespace, scratch: Path) -> tuple[Tally, list[Footprint], list[str]]:
    with Sandbox(**shape_of(options)) as first:
        owners_folder = first._session.running_guest.machine.folder.parent
    leaks, footprints = Leaks(owners_folder, scratch), []
    with Pool(warm=2, max_live=options.agents) as pool:
        run = Soak(options, pool, scratch)
        for turn in range(ROUNDS):
            first, last = (options.sandboxes * n // ROUNDS for n in (turn, turn + 1))
            with ThreadPoolExecutor(options.agents) as agents:
                list(agents.map(run.agent, range(first, last)))
            footprints.append(run.at_rest())
            print(f"{last} sandboxes: {footprints[-1]}", file=sys.stderr)
    return run.tally, footprints, leaks.found()


def judge(tally: Tally, footprints: list[Footprint]) -> None:
    counts, warm, last = tally.counts, footprints[0], footprints[-1]
    # A fork announces its parent's loss too.
    explained = counts["losses announced"] <= counts["kills"] + counts["forks"]
    tally.require(explained, "more sandboxes were lost than were killed")
    tally.require(counts["errors"] <= counts["kills"], "there were more errors than kills")
    tally.require(last.mebibytes <= warm.mebibytes + MAX_GROWTH_MIB, "memory grew")
    # By the usual round, since a late import, as for the first fork, is no leak.
    growth = [after.objects - before.objects for before, after in pairwise(footprints)]
    steady = statistics.median(growth) * len(growth)
    tally.require(steady <= warm.objects * MAX_GROWTH_OF_OBJECTS, "objects piled up")
    tally.require(last.threads <= warm.threads, "threads piled up")
    tally.require(last.descriptors <= warm.descriptors, "descriptors piled up")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="gvisor", choices=("gvisor", "firecracker"))
    parser.add_argument("--sandboxes", type=int, default=2000, help="besides forks")
    parser.add_argument("--calls", type=int, help="in all (default: 25 for each sandbox)")
    parser.add_argument("--agents", type=int, default=16, help="how many work at once")
    parser.add_argument("--kill-rate", type=float, default=0.1, help="kills for each sandbox")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=60, help="after which it fails")
    options = parser.parse_args()
    options.calls = 25 * options.sandboxes if options.calls is None else options.calls
    if not (ROUNDS <= options.sandboxes <= options.calls and options.agents > 0 < options.minutes):
        parser.error(f"it needs {ROUNDS} sandboxes or more, a call for each, an agent and time")
    return options


def main() -> int:
    options, began = parse(), time.monotonic()
    faulthandler.dump_traceback_later(options.minutes * 60, exit=True)
    with adopting_orphans(), tempfile.TemporaryDirectory() as scratch:
        tally, footprints, left = soak(options, Path(scratch))
    wrong, warm, last = len(tally.faults), footprints[WARM_UP_ROUNDS - 1], footprints[-1]
    judge(tally, footprints[WARM_UP_ROUNDS - 1 :])
    rows = {
        "backend, agents, seed": f"{options.backend}, {options.agents}, {options.seed}",
        "seconds": f"{time.monotonic() - began:.0f}",
        **dict(sorted(tally.counts.items())),
        "wrong or crossed answers": wrong,
        "leaks": len(left),
        "owner's memory after warm-up, at the end": (
            f"{warm.mebibytes:.1f}, {last.mebibytes:.1f} MiB"
        ),
        **{f"its {name}": f"{warm[n]}, {last[n]}" for n, name in enumerate(warm._fields) if n},
    }
    print("| measure | value |\n| --- | --- |")
    print(*(f"| {name} | {value} |" for name, value in rows.items()), sep="\n")
    for fault in (*tally.faults[:20], *left[:20]):
        print(f"FAILED: {fault:.600}")
    return int(bool(tally.faults or left))


if __name__ == "__main__":
    sys.exit(main())
