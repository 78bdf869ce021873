"""What a worker's end costs its conversation."""

import asyncio
import subprocess
import sys
import threading

import pytest

from agent_sandbox._agents.call_thread import CallThread

WORKER = """
import os, signal, sys, threading
from agent_sandbox import Image, Policy
from agent_sandbox._agents.runs import Caller, Run
from agent_sandbox._agents.tool import CodeTool
from agent_sandbox._sandbox.checkpointing import Checkpoints

store, ending = sys.argv[1:]
tool = CodeTool(Policy(memory_mb=256), image=Image.minimal(), backend="gvisor", store=store)

def call(code):
    call = tool.parse({"code": code}, Caller(Run("tests", nested=False), ("agent",), "ann"))
    call.finish(call.decide())

call("x = 1")
if ending == "kill":
    tool.config.pool.close()
    Checkpoints._write = lambda *_: threading.Event().wait()
call("x = 2")
if ending == "kill":
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_a_normal_exit_loses_nothing(store, worker, make_chat):
    subprocess.run([sys.executable, "-c", WORKER, store.location, "exit"], check=True)
    result = worker(make_chat(marks=None), "x")
    assert (result.value, result.state_lost) == ("2", False)


@pytest.mark.slow
def test_after_a_kill_the_model_reads_which_call_was_lost(store, worker, make_chat):
    subprocess.run([sys.executable, "-c", WORKER, store.location, "kill"])
    chat = make_chat(marks=None)
    reply = worker.reply(chat, "x")
    assert (reply.result.value, reply.result.state_lost) == ("1", True)
    assert "'x = 2'" in reply.text
    assert "'x = 1'" not in reply.text
    assert not worker(chat, "x").state_lost


def test_a_claim_is_released_though_its_call_was_cancelled_or_outlasted_the_exit():
    began, may_end, released = (threading.Event() for _ in range(3))

    def claim():
        began.set()
        may_end.wait()
        return released.set

    async def cancel_and_end():
        before = set(threading.enumerate())
        thread = CallThread(patience=0.01)
        for started in set(threading.enumerate()) - before:
            if started.name == "agent-sandbox-call":
                started.join()
        claiming = thread.claim(claim)
        assert began.wait(60)
        claiming.cancel()
        ending = thread.end()
        may_end.set()
        await ending

    asyncio.run(cancel_and_end())
    assert released.is_set()
