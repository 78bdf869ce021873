"""Runs in a guest in place of its program, and is that program until it meets a trap.

A trap is a script for one of the host's requests, named in snake case, or for `hello` or `quiesce`.
Traps come in the variable TRAPS of `Configure`, so one image and one boot serve every misbehaviour.
"""

import ast
import asyncio
import itertools
import json
import re
import runpy
import sys
import time
from functools import partial

sys.path.insert(0, "/usr/local/lib/sandbox")

from agent_sandbox._guest.server import Server

from agent_sandbox._protocol import frames
from agent_sandbox._protocol.channel import GuestChannel
from agent_sandbox._protocol.frames import Kind
from agent_sandbox._protocol.messages import Configure

traps = {}


def run_trap(script, channel, stream=None, **names):
    """Runs a script, which can call the functions below. One that awaits gives a coroutine."""

    def raw(data):
        """Skips all checks. It stops reading too, since the answers would make no sense to it."""
        byte_stream = channel._byte_stream
        asyncio.get_running_loop().remove_reader(byte_stream.socket.fileno())
        byte_stream.write(data)
        byte_stream.flush_and_block()

    def frame(kind, payload=b"", on=None):
        raw(frames.encode(kind, stream.id if on is None else on, payload))

    def message(type_name, **fields):
        return json.dumps({"type": type_name, **fields}).encode()

    def say(type_name, **fields):
        stream.write(Kind.MESSAGE, message(type_name, **fields))

    def done():
        say("Done")

    def fail(errno, problem=""):
        say("Failure", errno=errno, problem=problem)

    def size(size):
        say("FileSize", size=size)

    def listing(files):
        """Takes each file's path and size, and whether it is a folder."""
        modes = {True: 0o40755, False: 0o100644}
        entries = [[*file[:2], modes[file[2]], 0] if len(file) == 3 else file for file in files]
        say("FileBatch", files=entries)

    def display(mime):
        say("CallDisplay", mime=mime)

    def text(field, content):
        stream.write(Kind.BLOB, content)
        say("CallText", field=field)

    def end(exit_code=0, **fields):
        say("CallEnded", exit_code=exit_code, **fields)

    words = vars(frames) | Kind.__members__ | locals() | names
    words |= {"count": itertools.count, "sleep": asyncio.sleep, "hang": partial(time.sleep, 3600)}
    return eval(compile(script, "trap", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), words)


async def handle(channel, handler, stream, request):
    if isinstance(request, Configure):
        traps.update(json.loads(request.settings.env.get("TRAPS", "{}")))
    honestly = partial(handler, stream, request)
    name = re.sub(r"\B([A-Z])", r"_\1", type(request).__name__).lower()
    if name not in traps:
        await honestly()
        return
    coroutine = run_trap(traps[name], channel, stream, request=request, honestly=honestly)
    if coroutine is not None:
        await coroutine


def trap_requests(start):
    def __init__(self, channel, **options):
        start(self, channel, **options)
        for request_type, handler in self._handlers.items():
            self._handlers[request_type] = partial(handle, channel, handler)

    return __init__


def trap_step(name, step):
    def trapped(channel, *arguments):
        honestly = partial(step, channel, *arguments)
        run_trap(traps.get(name, "honestly()"), channel, honestly=honestly)

    return trapped


Server.__init__ = trap_requests(Server.__init__)
GuestChannel._on_hello = trap_step("hello", GuestChannel._on_hello)
GuestChannel._on_quiesce = trap_step("quiesce", GuestChannel._on_quiesce)
runpy.run_module("agent_sandbox._guest", run_name="__main__")
