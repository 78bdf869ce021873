"""Many turns of stored conversations on several workers, which are killed at random moments.

Every answer must be right, or come with a notice that names the calls which were lost. Half of the
conversations have a history, and now and then go back in it. A collection runs throughout. It
exits 1 on any fault.
"""

import argparse
import ast
import json
import os
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from agent_sandbox import Image, Policy, Store
from agent_sandbox._agents.history import History, Mark
from agent_sandbox._agents.runs import Caller, Run
from agent_sandbox._agents.tool import CodeTool

CODE = """# turn {0}.
turns = [*globals().get("turns", []), {0}]
print({0}, end=",", file=open("turns.txt", "a"))
turns, [int(turn) for turn in open("turns.txt").read().split(",")[:-1]]"""
LOST = "was lost before it could be stored"
REWIND_CHANCE = 0.1
ABANDON_EVERY = 50
REPORT_EVERY = 10


def serve(arguments):
    """A worker: one call for each line of its input."""
    policy = Policy(memory_mb=256, timeout=600)
    tool = CodeTool(policy, image=Image.minimal(), backend=arguments.backend, store=arguments.store)
    for line in sys.stdin:
        request = json.loads(line)
        marks = []
        history = History()
        if request["marks"] is not None:
            history = History(
                [Mark(*mark) for mark in request["marks"]], list, on_mark=marks.append
            )
        caller = Caller(Run("soak", nested=False), ("agent",), request["thread"], history=history)
        call = tool.parse({"code": request["code"]}, caller)
        result = call.finish(call.decide()).result
        reply = result.model_dump(include={"value", "state_lost", "notes", "text"})
        print(json.dumps(reply | {"marks": marks}), flush=True)


class Worker:
    def __init__(self, arguments, home):
        self._command = [sys.executable, __file__, arguments.store, "--serve"]
        self._command += ["--backend", arguments.backend]
        self._environment = os.environ | ({"AGENT_SANDBOX_HOME": home} if home else {})
        self._lock = threading.Lock()
        self._start()

    def ask(self, request):
        """None if it was killed before it answered."""
        with self._lock:
            if self._process.poll() is not None:
                self._start()
            try:
                os.write(self._process.stdin.fileno(), json.dumps(request).encode() + b"\n")
                line = self._process.stdout.readline()
            except BrokenPipeError:
                line = b""
            if line.endswith(b"\n"):
                return json.loads(line)
            if self._process.wait() != -9:
                raise SystemExit(f"A worker failed, with the exit code {self._process.returncode}.")
            return None

    def kill(self):
        """Returns whether it was running."""
        was_running = self._process.poll() is None
        self._process.kill()
        self._process.wait()
        return was_running

    def stop(self):
        self._process.communicate()

    def _start(self):
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            self._command, stdin=pipe, stdout=pipe, env=self._environment
        )


@dataclass
class Conversation:
    thread: str
    has_history: bool
    answered: list = field(default_factory=list)
    """Each answered call's mark, and the turns that the sandbox had then."""
    unanswered: list = field(default_factory=list)
    """The turns since the last answer. Without a history, the sandbox may have had them."""
    lock: threading.Lock = field(default_factory=threading.Lock)

    def request(self, turn):
        marks = [mark for mark, _ in self.answered] if self.has_history else None
        return {"thread": self.thread, "marks": marks, "code": CODE.format(turn)}

    def check(self, turn, reply):
        """Returns "right", "told", or a description of the fault."""
        expected = self.answered[-1][1] if self.answered else []
        optional = [] if self.has_history else self.unanswered
        if reply["value"] is None:
            return f"no value: {reply}"
        in_memory, in_file = ast.literal_eval(reply["value"])
        self.answered.append((reply["marks"][0] if self.has_history else None, in_memory))
        self.unanswered = []
        found = [each for each in in_memory if each not in optional]
        kept = found[:-1]
        if in_memory != in_file or found[-1] != turn or kept != expected[: len(kept)]:
            return f"{in_memory} and {in_file}, after {expected}"
        if not reply["state_lost"]:
            return "right" if kept == expected else f"{kept} for {expected}, in silence"
        notes = " ".join(reply["notes"])
        missing = expected[len(kept) :]
        is_named = all(f"# turn {each}." in notes for each in missing) or "before those" in notes
        return (
            "told" if LOST in notes and is_named else f"{missing} lost, with the notice {notes!r}"
        )


class Soak:
    def __init__(self, arguments):
        self.counts = Counter()
        self.faults = []
        self._arguments = arguments
        self._random = random.Random(arguments.seed)
        homes = arguments.home or [None]
        self._workers = [Worker(arguments, homes[n % len(homes)]) for n in range(arguments.workers)]
        self._conversations = [
            Conversation(f"thread-{n}", has_history=n % 2 == 0)
            for n in range(arguments.conversations)
        ]
        self._store = Store(arguments.store, retention_days=arguments.retention / 86_400)
        self._is_over = threading.Event()

    def run(self):
        with ThreadPoolExecutor(len(self._workers) + 1) as threads:
            collecting = threads.submit(self._collect)
            try:
                list(threads.map(self._take_turn, range(self._arguments.turns)))
            finally:
                self._is_over.set()
                for worker in self._workers:
                    worker.stop()
            collecting.result()
        self._check_afterwards()

    def _take_turn(self, turn):
        worker = self._random.choice(self._workers)
        if turn % ABANDON_EVERY == 0:
            # This gives the collection something to remove.
            worker.ask(Conversation(f"abandoned-{turn}", False).request(turn))
            self.counts["abandoned"] += 1
        conversation = self._conversations[turn % len(self._conversations)]
        with conversation.lock:
            if conversation.has_history and self._random.random() < REWIND_CHANCE:
                del conversation.answered[self._random.randint(0, len(conversation.answered)) :]
                self.counts["rewinds"] += 1
            if self._random.random() < self._arguments.kill_chance:
                delay = self._random.uniform(0, self._arguments.kill_within)
                threading.Timer(delay, self._kill, [worker]).start()
            self._answer(conversation, worker, turn)
        if turn % REPORT_EVERY == 0:
            print(f"Turn {turn}: {dict(self.counts)}, {len(self.faults)} faults", file=sys.stderr)

    def _answer(self, conversation, worker, turn):
        reply = worker.ask(conversation.request(turn))
        if reply is None:
            conversation.unanswered.append(turn)
            verdict = "unanswered"
        else:
            verdict = conversation.check(turn, reply)
        if verdict in ("right", "told", "unanswered"):
            self.counts[verdict] += 1
        else:
            self.faults.append(f"{conversation.thread}, turn {turn}: {verdict}")

    def _kill(self, worker):
        if not self._is_over.is_set():
            self.counts["kills"] += worker.kill()

    def _collect(self):
        while not self._is_over.wait(self._arguments.kill_within):
            self._store.collect()
            self.counts["collections"] += 1

    def _check_afterwards(self):
        """A new worker continues every conversation."""
        keys = {conversation.key for conversation in self._store.conversations()}
        kept = sum(key.startswith("abandoned") for key in keys)
        self.counts["expired"] = self.counts["abandoned"] - kept
        worker = Worker(self._arguments, (self._arguments.home or [None])[-1])
        for number, conversation in enumerate(self._conversations):
            if conversation.answered and conversation.thread not in keys:
                self.faults.append(f"{conversation.thread} is not listed")
            self._answer(conversation, worker, self._arguments.turns + number)
        worker.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="a new folder, or a bucket's URL")
    parser.add_argument("--backend", default="gvisor")
    parser.add_argument("--turns", type=int, default=500)
    parser.add_argument("--conversations", type=int, default=10)
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--home", action="append", help="a cache; give two to stand for two hosts")
    parser.add_argument("--kill-chance", type=float, default=0.1, help="for each turn")
    parser.add_argument("--kill-within", type=float, default=3, metavar="SECONDS")
    parser.add_argument("--retention", type=float, default=240, metavar="SECONDS")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(arguments)
        return
    began = time.monotonic()
    soak = Soak(arguments)
    soak.run()
    print(json.dumps({"seconds": round(time.monotonic() - began), **soak.counts}))
    if soak.faults:
        raise SystemExit("\n".join(soak.faults))


if __name__ == "__main__":
    main()
