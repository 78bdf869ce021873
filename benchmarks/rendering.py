"""Measures what rendering costs, and how closely it meets a budget. Prints Markdown tables.

python benchmarks/rendering.py [cost | budget]
"""

import base64
import json
import random
import sys
import time
from collections.abc import Callable
from functools import partial

from agent_sandbox import ErrorInfo, Result, truncate
from agent_sandbox._rendering import vocabulary

SMALL = 100_000
LARGE = 16 << 20
BUDGET = 2000
BUDGETS = (200, 500, 2000, 8000)
SEEDS = range(5)
WORDS = ("request", "cache", "worker", "retry", "upload", "query", "session", "shard", "index")
PHRASES = (
    "数据已经加载",
    "正在计算平均值",
    "请求超时",
    "模型训练完成",
    "找不到文件",
    "処理が完了しました",
    "接続を確認しています",
    "결과를 저장했습니다",
    "오류가 발생했습니다",
)


def log(rng: random.Random, n: int) -> str:
    clock = f"{n // 3600 % 24:02}:{n // 60 % 60:02}:{n % 60:02}.{rng.randrange(1000):03}"
    event = " ".join(rng.choices(WORDS, k=4))
    return f"2025-03-14 {clock} INFO {event} id={rng.getrandbits(32):08x}\n"


def record(rng: random.Random, n: int) -> str:
    row = {"id": n, "name": rng.choice(WORDS), "score": round(rng.random(), 4), "ok": n % 3 > 0}
    return json.dumps(row) + ", "


def frame(rng: random.Random, n: int) -> str:
    module, caller, callee = rng.choices(WORDS, k=3)
    place = f'File "/workspace/app/{module}.py", line {rng.randrange(900)}, in {caller}'
    return f"  {place}\n    return self.{callee}(item, depth={n})\n"


Piece = Callable[[random.Random, int], str]
CONTENT: dict[str, Piece] = {
    "logs": log,
    "JSON": record,
    "CJK": lambda rng, n: "、".join(rng.choices(PHRASES, k=5)) + "。\n",
    "base64": lambda rng, n: base64.b64encode(rng.randbytes(300)).decode(),
    "traceback": frame,
}
NOISE: dict[str, Piece] = {
    "coloured logs": lambda rng, n: f"\x1b[32m{log(rng, n)[:-1]}\x1b[0m\n",
    "one warning, repeated": lambda rng, n: "app.py:7: UserWarning: slow path\n  warn(message)\n",
    "progress bar": lambda rng, n: f"\r{n:>7} items |{'#' * (n % 40):<40}|",
    "one letter": lambda rng, n: "x" * 1000,
    "two signs, alternating": lambda rng, n: "-=" * 500,
    "distinct escapes, no text": lambda rng, n: f"\x1b[{n}m\x1b[0m",
    "spaces": lambda rng, n: " " * 1000,
}


def generate(piece: Piece, size: int, seed: int = 0) -> str:
    rng = random.Random(seed)
    pieces = []
    while size > 0:
        pieces.append(piece(rng, len(pieces)))
        size -= len(pieces[-1].encode())
    return "".join(pieces)


def result_of(kind: str, text: str) -> Result:
    if kind != "traceback":
        return Result(text=text, output_path="/tmp/output.txt")
    text = f"Traceback (most recent call last):\n{text}KeyError: 'total'"
    error = ErrorInfo(name="KeyError", message="'total'", traceback=text)
    return Result(status="error", text=text, error=error, output_path="/tmp/output.txt")


def four_bytes_a_token(text: str, budget: int) -> str:
    """The baseline: keep four bytes for each token, half from each end, with no marker."""
    data = text.encode()
    return (data[: 2 * budget] + data[-2 * budget :]).decode(errors="ignore")


def milliseconds(work: Callable[[], object], runs: int) -> float:
    """Time the fastest run, in processor time, so that a busy machine matters less."""
    times = []
    for _ in range(runs):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times) * 1000


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def cost(encode: Callable[[str], list[int]]) -> None:
    row("output", "100 KB", "16 MiB", "ratio", "tiktoken on 16 MiB", "share of that")
    row(*["---"] * 6)
    for kind, piece in (CONTENT | NOISE).items():
        results = [result_of(kind, generate(piece, size)) for size in (SMALL, LARGE)]
        small, large = (milliseconds(partial(r.render, BUDGET), 9) for r in results)
        against = ["panics", ""]
        if kind != "spaces":
            whole = milliseconds(partial(encode, results[1].text), 1)
            against = [f"{whole:,.0f} ms", f"1/{whole / large:,.0f}"]
        row(kind, f"{small:.2f} ms", f"{large:.2f} ms", f"{large / small:.1f}", *against)


def budget_use(encode: Callable[[str], list[int]]) -> None:
    cuts: dict[str, Callable[[Result, int], str]] = {
        "`render`": Result.render,
        "`truncate`": lambda result, budget: truncate(result.text, budget),
        "four bytes a token": lambda result, budget: four_bytes_a_token(result.text, budget),
    }
    row("output", *(f"{name}: {what}" for name in cuts for what in ("use", "overshoot")))
    row(*["---"] * 7)
    for kind, piece in CONTENT.items():
        results = [result_of(kind, generate(piece, 2 * SMALL, seed)) for seed in SEEDS]
        cells = []
        for cut in cuts.values():
            used = [len(encode(cut(r, budget))) / budget for r in results for budget in BUDGETS]
            cells += [f"{min(used):.0%} to {max(used):.0%}", f"{max(max(used) - 1, 0):.0%}"]
        row(kind, *cells)


def main() -> None:
    tables = {"cost": cost, "budget": budget_use}
    chosen = sys.argv[1:] or list(tables)
    if not set(chosen) <= set(tables):
        sys.exit(__doc__)
    encoding = vocabulary.load("o200k_base")
    if encoding is None:
        sys.exit("This benchmark needs the o200k_base vocabulary.")
    for name in chosen:
        tables[name](encoding.encode_ordinary)
        print()


if __name__ == "__main__":
    main()
