"""A program that waits for a person holds up neither another worker nor an exit."""

import subprocess
import sys

import pytest

from agent_sandbox import Allow, Ask, Sandbox
from agent_sandbox._gate import Approved
from agent_sandbox._sandbox.handle import Handle

pytestmark = pytest.mark.slow
CODE = "x = 2; read(); write(); x = 3"
WORKER = """
import sys
from agent_sandbox import Allow, Ask, Image, Policy, scope
from agent_sandbox._agents.runs import APPLICATION
from agent_sandbox._agents.tool import CodeTool

def write(): pass

gate = lambda request: Ask() if request.tool else Allow()
options = {"image": Image.minimal(), "backend": "gvisor", "store": sys.argv[1]}
tool = CodeTool(Policy(memory_mb=256), tools=[write], gate=gate, **options)
with scope("ann"):
    print(type(tool.parse({"code": "write()"}, APPLICATION).start(Allow())).__name__)
"""


def read():
    pass


def write():
    pass


@pytest.fixture
def make_asking(make_worker):
    def gate(request):
        return Ask() if request.tool == "write" else Allow()

    return lambda: make_worker(tools=[read, write], gate=gate)


def call_of(worker, chat):
    return worker.tool.parse({"code": CODE}, chat.caller())


def test_once_it_is_resumed_the_next_worker_has_its_state(make_asking, chat):
    first = make_asking()
    paused = call_of(first, chat).start(Allow())
    assert call_of(first, chat).resume(paused.token, Approved(), "").result.checkpoint
    result = make_asking()(chat, "x")
    assert (result.value, result.state_lost) == ("3", False)


def test_another_worker_goes_on_from_before_it_and_says_so(make_asking, chat):
    first = make_asking()
    first(chat, "x = 1")
    call_of(first, chat).start(Allow())
    reply = make_asking().reply(chat, "x")
    assert (reply.result.value, reply.result.state_lost) == ("1", True)
    assert "x = 2; read()" in reply.text


def test_its_process_can_exit(store):
    command = [sys.executable, "-c", WORKER, store.location]
    assert subprocess.check_output(command, text=True, timeout=300) == "Paused\n"


def test_the_next_call_ends_it_and_is_stored(make_asking, chat):
    first = make_asking()
    first(chat, "x = 1")
    call_of(first, chat).start(Allow())
    assert "read()" in first.reply(chat, "y = 5").text
    result = make_asking()(chat, "y")
    assert (result.value, result.state_lost) == ("5", False)


def test_code_that_ends_while_it_waits_holds_up_no_later_call(make_asking, chat, eventually):
    code = (
        "import os, threading, time\nread()\nthreading.Thread(target=write).start()\n"
        "while not os.path.exists('go'): time.sleep(0.01)\nprint('nobody listens')"
    )
    worker = make_asking()
    call = worker.tool.parse({"code": code}, chat.caller())
    call.start(Allow())
    lease = call.context.lease
    Sandbox._with(Handle(lease.session)).files.write("go", "")
    eventually(lambda: not lease.borrowers)
    assert "not undone: read()" in worker.reply(chat, "1").text
