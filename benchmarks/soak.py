"""Many agents use many sandboxes while guests are killed at random. Exits 1 on any fault.

Each call uses memory and the disk. Some also use host tools, checkpoints or a store.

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
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from leaks import Leaks, adopting_orphans, descriptors, supervisors

from agent_sandbox import Allow, Image, Policy, Pool, Result, Sandbox, SandboxError, Store, scope
from agent_sandbox._agents.calls import Call
from agent_sandbox._agents.runs import APPLICATION
from agent_sandbox._agents.tool import CodeTool
from agent_sandbox._supervisor import procfs

ROUNDS = 10
WARM_UP_ROUNDS = 3
# Some growth after the warm-up is normal: the allocator keeps freed memory, and caches fill.
MAX_GROWTH_MIB = 16
MAX_GROWTH_OF_OBJECTS = 0.01
STEP = """
token = globals().get('echo', str)({token!r})
history = globals().get('history', '') + token
with open('history', 'a+') as file:
    file.write(token)
    file.seek(0)
    on_disk = file.read()
print(token)
history if on_disk == history else f'{{history}} in memory but {{on_disk}} on the disk'"""
# Its sandbox has less memory than this, so the file can only be on the disk.
FILL_DISK = "head -c 300M /dev/zero >big && wc -c <big; rm big"
FILLED = "314572800"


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
    def allowing_errors(self) -> Iterator[None]:
        """A kill may end an operation with one of the library's errors, and with no other."""
        try:
            yield
        except SandboxError as error:
            self.count("errors")
            self.count(f"errors: {type(error).__name__}")


class TokenHistory:
    """What one sandbox must hold: every token that it was given since its last announced loss."""

    def __init__(
        self, tally: Tally, possible: frozenset[str] = frozenset({""}), *, is_stored: bool = False
    ) -> None:
        """With a store, a loss takes it back to an earlier call, and not always to the start."""
        self.is_stored = is_stored
        self.tally = tally
        self.possible = possible
        self.must_announce_loss = False

    def step(self, run_code: Callable[[str], Result], token: str) -> None:
        result = self._check(run_code(STEP.format(token=token)), token)
        if result.ok:
            held = (result.value or "").strip("'")
            expected = {history + token for history in self.possible}
            self.tally.require(held in expected, f"held {held!r}, and not one of {expected}")
            self.possible = frozenset({held})
        if result.state_lost:  # The loss may have come just after the answer.
            self.possible |= self._after_a_loss()

    def echo(self, sandbox: Sandbox, token: str) -> None:
        self._check(sandbox.exec(["echo", token]), token)

    def fill_disk(self, sandbox: Sandbox) -> None:
        self._check(sandbox.exec(FILL_DISK), FILLED)
        self.tally.count("large files")

    def _after_a_loss(self) -> frozenset[str]:
        if not self.is_stored:
            return frozenset({""})
        ends = ((held, end) for held in self.possible for end in range(len(held)))
        return frozenset({"", *(held[: end + 1] for held, end in ends if held[end] == ";")})

    def _check(self, result: Result, token: str) -> Result:
        tally = self.tally
        expected = f"{token}\n"
        tally.count("calls")
        for _ in result.tool_calls:
            tally.count("calls of a host tool")
        if result.state_lost:
            tally.count("losses announced")
            self.possible = self._after_a_loss() | (self.possible if result.ok else frozenset())
        tally.require(result.state_lost or not self.must_announce_loss, "a loss went unannounced")
        # In the moment before its guest ends, a call may fail as any code can.
        self.must_announce_loss = not (result.ok or result.state_lost)
        was_cut = not result.ok and expected.startswith(result.stdout)
        tally.require(was_cut or (result.ok and result.stdout == expected), f"{token}: {result!r}")
        return result


def echo(text: str) -> str:
    return text


class Soak:
    def __init__(
        self, options: argparse.Namespace, pool: Pool, scratch: Path, store: Store
    ) -> None:
        self.options = options
        self.pool = pool
        self.scratch = scratch
        self.tally = Tally()
        self.sandbox_options = sandbox_options_for(options)
        self.store = store
        new_tool = partial(CodeTool, **self.sandbox_options, pool=pool, max_tokens=200, model=len)
        self.tool = new_tool()
        self.stored_tool = new_tool(store=store, tools=[echo])

    def agent(self, number: int) -> None:
        """One sandbox's life. The seed fixes what it does, though not whom its kills hit."""
        rng = random.Random(f"{self.options.seed}/{number}")
        calls, extra = divmod(self.options.calls, self.options.sandboxes)
        tokens = [f"{number}.{call};" for call in range(calls + (number < extra))]
        kill_at = rng.choice(tokens) if rng.random() < self.options.kill_rate else None

        def paced() -> Iterator[str]:
            for token in tokens:
                if token == kill_at:
                    self.kill_a_guest(rng)
                yield token

        self.tally.count("sandboxes")
        way = number % 4
        if number % 16 == 0:
            self.converse(self.stored_tool, f"user-{number}", paced())
            self.store.delete(f"user-{number}")
            self.tally.count("stored conversations")
            return
        if way == 0:
            self.converse(self.tool, f"user-{number}" if rng.random() < 0.5 else None, paced())
            return
        sandbox = None
        for _ in range(5):
            with self.tally.allowing_errors():
                sandbox = (
                    self.pool.acquire(**self.sandbox_options)
                    if way == 1
                    else Sandbox(**self.sandbox_options, tools=[echo] if way == 2 else [])
                )
                break
        assert sandbox is not None, "five starts in a row failed"
        try:
            self.use(sandbox, rng, paced())
        finally:
            sandbox.close()

    def converse(self, tool: CodeTool, key: str | None, tokens: Iterator[str]) -> None:
        def run_code(code: str) -> Result:
            call = tool.parse({"code": code}, APPLICATION)
            assert isinstance(call, Call)
            return call.finish(Allow()).result

        history = TokenHistory(self.tally, is_stored=tool is self.stored_tool)
        with scope(key) as conversation:
            for token in tokens:
                with self.tally.allowing_errors():
                    history.step(run_code, token)
        conversation.close()

    def use(self, sandbox: Sandbox, rng: random.Random, tokens: Iterator[str]) -> None:
        history = TokenHistory(self.tally)
        for token in tokens:
            with self.tally.allowing_errors():
                if rng.random() < 0.1:
                    history.echo(sandbox, token)
                else:
                    history.step(sandbox.run_code, token)
            with self.tally.allowing_errors():
                roll = rng.random()
                if roll < 0.003:
                    self.fork(sandbox, history, token)
                elif roll < 0.006:
                    sandbox.pause()
                    self.tally.count("pauses")
                elif roll < 0.009:
                    self.go_back(sandbox, history, token)
                elif roll < 0.01:
                    history.fill_disk(sandbox)
                elif roll < 0.05:
                    self.transfer(sandbox, history, token, rng.randbytes(rng.randrange(1 << 19)))

    def fork(self, sandbox: Sandbox, history: TokenHistory, token: str) -> None:
        copy = sandbox.fork()
        try:
            self.tally.count("forks")
            TokenHistory(self.tally, history.possible).step(copy.run_code, f"fork-of-{token}")
        finally:
            copy.close()

    def go_back(self, sandbox: Sandbox, history: TokenHistory, token: str) -> None:
        checkpoint = sandbox.checkpoint()
        earlier = history.possible
        history.step(sandbox.run_code, f"undone-{token}")
        # A restore that fails may leave either state.
        history.possible |= earlier
        sandbox.restore(checkpoint)
        history.possible = earlier
        history.must_announce_loss = False
        self.tally.count("restores")

    def transfer(self, sandbox: Sandbox, history: TokenHistory, token: str, data: bytes) -> None:
        sandbox.files.write(token, data)
        copy = self.scratch / token
        try:
            sandbox.files.download(token, copy)
        except FileNotFoundError:
            history.must_announce_loss = True
            return
        self.tally.count("transfers")
        self.tally.require(copy.read_bytes() == data, f"{token} came back changed")
        copy.unlink()

    def kill_a_guest(self, rng: random.Random) -> None:
        """Kill any guest of ours. On gVisor, its kernel or its file server may be hit."""
        guests = [pid for supervisor in supervisors() for pid in procfs.children(supervisor)]
        if guests:
            guest = guests[int(rng.random() * len(guests))]
            parts = [guest, *procfs.children(guest)]
            with suppress(ProcessLookupError):
                os.kill(parts[int(rng.random() * len(parts))], signal.SIGKILL)
                self.tally.count("kills")

    def at_rest(self) -> Footprint:
        with self.tally.allowing_errors():
            self.pool.prewarm(**self.sandbox_options)
        for thread in threading.enumerate():
            if thread.name == "agent-sandbox-worker":
                thread.join()
        return Footprint.now()


def sandbox_options_for(options: argparse.Namespace) -> dict[str, object]:
    policy = Policy(memory_mb=256, timeout=600)
    return {"policy": policy, "image": Image.minimal(), "backend": options.backend}


def soak(options: argparse.Namespace, scratch: Path) -> tuple[Tally, list[Footprint], list[str]]:
    with Sandbox(**sandbox_options_for(options)) as first:
        private_folder = first._session.running_guest.machine.folder.parent
    leaks = Leaks(private_folder, scratch)
    footprints = []
    with Pool(warm=2, max_live=options.agents) as pool, tempfile.TemporaryDirectory() as stored:
        run = Soak(options, pool, scratch, Store(stored))
        for round_number in range(ROUNDS):
            first = options.sandboxes * round_number // ROUNDS
            last = options.sandboxes * (round_number + 1) // ROUNDS
            with ThreadPoolExecutor(options.agents) as agents:
                list(agents.map(run.agent, range(first, last)))
            footprints.append(run.at_rest())
            print(f"{last} sandboxes: {footprints[-1]}", file=sys.stderr)
        run.tally.require(not run.store.conversations(), "a deleted conversation is still stored")
    return run.tally, footprints, leaks.found()


def judge(tally: Tally, footprints: list[Footprint]) -> None:
    counts = tally.counts
    warm = footprints[0]
    last = footprints[-1]
    # A fork announces its parent's loss too.
    explained = counts["losses announced"] <= counts["kills"] + counts["forks"]
    tally.require(explained, "more sandboxes were lost than were killed")
    tally.require(counts["errors"] <= counts["kills"], "there were more errors than kills")
    tally.require(last.mebibytes <= warm.mebibytes + MAX_GROWTH_MIB, "memory grew")
    # The median round counts, since a late import, as for the first fork, is no leak.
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
    if options.calls is None:
        options.calls = 25 * options.sandboxes
    has_enough_work = ROUNDS <= options.sandboxes <= options.calls
    if not (has_enough_work and options.agents > 0 and options.minutes > 0):
        parser.error(f"it needs {ROUNDS} sandboxes or more, a call for each, an agent and time")
    return options


def main() -> int:
    options = parse()
    began = time.monotonic()
    faulthandler.dump_traceback_later(options.minutes * 60, exit=True)
    with adopting_orphans(), tempfile.TemporaryDirectory() as scratch:
        tally, footprints, left = soak(options, Path(scratch))
    wrong = len(tally.faults)
    warm = footprints[WARM_UP_ROUNDS - 1]
    last = footprints[-1]
    judge(tally, footprints[WARM_UP_ROUNDS - 1 :])
    rows = {
        "backend, agents, seed": f"{options.backend}, {options.agents}, {options.seed}",
        "seconds": f"{time.monotonic() - began:.0f}",
        **dict(sorted(tally.counts.items())),
        "wrong or crossed answers": wrong,
        "leaks": len(left),
        "host process's memory after warm-up, at the end": (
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
