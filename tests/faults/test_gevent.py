"""Under gevent our threads are greenlets, which share one real thread with the application."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

PATCH = "from gevent import monkey; monkey.patch_all()\n"
IMPORT = "from agent_sandbox import _bridge, _gevent\n"
PROGRAM = """
import asyncio, gevent, os, socket, subprocess

async def on_core():
    await asyncio.sleep(0.01)
    await _bridge.call_on_caller(asyncio.sleep, 0.01)
    return await _bridge.in_thread(subprocess.call, ["sh", "-c", "exit 7"])

async def application():
    own = asyncio.get_running_loop(), asyncio.current_task()
    assert _bridge.run(on_core()) == await _bridge.arun(on_core()) == 7
    assert own == (asyncio.get_running_loop(), asyncio.current_task())
    assert _gevent.running_loop() is own[0]
    assert gevent.spawn(_gevent.running_loop).get() is None

first_calls = [gevent.spawn(_bridge.run, on_core()) for _ in range(3)]
asyncio.run(application())
assert [call.get() for call in first_calls] == [7] * 3
asyncio.run(application())

# A forked child must leave what arrives for the parent's loop alone.
ours, theirs = socket.socketpair()
async def listen():
    asyncio.get_running_loop().add_reader(ours, os._exit, 1)
_bridge.run(listen())
if pid := os.fork():
    os._exit(os.waitstatus_to_exitcode(monkey.get_original("os", "waitpid")(pid, 0)[1]))
theirs.send(b"for the parent")
assert _bridge.run(on_core()) == 7
os._exit(0)
"""


@pytest.mark.parametrize("start", [PATCH + IMPORT, IMPORT + PATCH], ids=["early", "late"])
def test_the_core_and_the_applications_loop_run_side_by_side(start):
    subprocess.run([sys.executable, "-c", start + PROGRAM], check=True, timeout=120)


@pytest.mark.slow
@pytest.mark.only_on("gvisor")
@pytest.mark.parametrize(
    ("flags", "at_import"), [([], ""), (["--preload"], ""), (["--preload"], "1")], ids=str
)
def test_gunicorn_serves_sandboxes(template, flags, at_import):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        argv = [sys.executable, "-m", "gunicorn", "-k", "gevent", "--timeout", "300", *flags]
        argv += ["--no-control-socket", "--bind", f"fd://{listener.fileno()}", "gevent_application"]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = subprocess.Popen(
            argv,
            cwd=Path(__file__).parent,
            env=os.environ | {"SANDBOX_AT_IMPORT": at_import},
            pass_fds=[listener.fileno()],
        )

    def get(path):
        return httpx.get(url + path, timeout=120, trust_env=False).text

    with server, ThreadPoolExecutor() as threads:
        try:
            assert list(threads.map(get, ["/", "/", "/asyncio"])) == ["41", "41", "41 42"]
            assert get("/asyncio") == "41 42"
        finally:
            server.terminate()
    assert server.returncode == 0
