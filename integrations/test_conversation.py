"""One user's conversation, with real restarts, on the frameworks that have no cookbook service."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from agent_sandbox import Store

WORKER = """
import asyncio, json, runpy, sys
from agent_sandbox import Allow, Ask, Image, Policy, scope

def gate(request):
    return Ask() if "risky" in request.code else Allow()

async def main():
    service = runpy.run_path(sys.argv[1])["Service"](
        policy=Policy(memory_mb=256), image=Image.minimal(), backend=sys.argv[3], gate=gate,
        store="sandboxes",
    )
    for action, arguments, files in json.loads(sys.argv[2]):
        async with scope("ann", **files):
            print(json.dumps(await getattr(service, action)(*arguments)))

asyncio.run(main())
"""
COUNT = "n = globals().get('n', 0) + 1; n"
REPORT = "open('/outputs/report.txt', 'w').write(f'{rows} {n}')"


def step(action, *arguments, **files):
    return action, arguments, files


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["llamaindex", "openai_agents"])
def test_a_conversation_goes_on_after_each_restart(framework, backend, tmp_path):
    def worker(*steps):
        service = Path(__file__).parent / framework / "service.py"
        command = [sys.executable, "-c", WORKER, service, json.dumps(steps), backend]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    (tmp_path / "rows.txt").write_text("a b c")
    load = "rows = open('/inputs/rows.txt').read().split(); len(rows)"
    upload = step("say", load, inputs=["rows.txt"], outputs="downloads")
    first = worker(upload, step("say", COUNT), step("say", REPORT))
    assert first[:2] == ["3\n[New in /inputs: rows.txt.]", "1"]

    risky = "rows.pop()  # risky"
    second = worker(step("say", COUNT), step("say", REPORT), step("say", risky))
    assert (second[0], second[2]) == ("2", "paused")
    downloads = {file.name: file.read_text() for file in (tmp_path / "downloads").iterdir()}
    assert downloads == {"report.txt": "['a', 'b', 'c'] 2"}

    look = "len(rows), n, open('/inputs/rows.txt').read()"
    third = worker(step("approve"), step("say", look), step("edit", 2, look), step("say", COUNT))
    assert third == ["'c'", "(2, 2, 'a b c')", "(3, 1, 'a b c')", "2"]
    assert [kept.key for kept in Store(tmp_path / "sandboxes").conversations()] == ["ann"]
