"""Runs in a guest in place of its program, and is that program until it meets a trap.

A trap is a script for one of the host's requests, or for `hello` or `quiesce`. Traps come in the
variable TRAPS of the claim, so one image and one boot serve every misbehaviour.
"""

import ast
import asyncio
import itertools
import json
import runpy
import sys
import time
from functools import partial

sys.path.insert(0, "/usr/local/lib/sandbox")

from agent_sandbox._guest.server import Server

from agent_sandbox._protocol import frames
from agent_sandbox._protocol.channel import GuestChannel
from agent_sandbox._protocol.frames import Kind

FLAGS = ("timed_out", "died", "state_lost", "killed_for_memory", "memory_ran_out")
traps = {}


def spring(script, channel, stream=None, **names):
    """Runs a script, with these functions as its words. One that awaits gives a coroutine."""

    def raw(data):
        """Past all checks. It stops listening too, since the answers would make no sense to it."""
        connection = channel._connection
        asyncio.get_running_loop().remove_reader(connection._peer.fileno())
        connection.write(data)
        connection.flush_and_block()

    def frame(kind, payload=b"", on=None):
        raw(frames.encode(kind, stream.id if on is None else on, payload))

    def note(**fields):
        stream.write_note(fields)

    def text(name, content):
        stream.write(Kind.BLOB, content)
        note(text=name)

    def end(**changes):
        note(ended=dict.fromkeys(FLAGS, False) | {"exit_code": 0} | changes)

    words = vars(frames) | Kind.__members__ | locals() | names
    words |= {"count": itertools.count, "sleep": asyncio.sleep, "hang": partial(time.sleep, 3600)}
    return eval(compile(script, "trap", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), words)


async def handle(channel, handler, stream, request):
    if request["op"] == "claim":
        traps.update(json.loads(request["env"].get("TRAPS", "{}")))
    honestly = partial(handler, stream, request)
    if (script := traps.get(request["op"])) is None:
        await honestly()
    elif rest := spring(script, channel, stream, request=request, honestly=honestly):
        await rest


def trap_requests(start):
    def __init__(self, channel, **options):
        start(self, channel, **options)
        for op, handler in self._handlers.items():
            self._handlers[op] = partial(handle, channel, handler)

    return __init__


def trap_step(name, step):
    def trapped(channel, *session):
        honestly = partial(step, channel, *session)
        spring(traps.get(name, "honestly()"), channel, honestly=honestly)

    return trapped


Server.__init__ = trap_requests(Server.__init__)
GuestChannel._greeted = trap_step("hello", GuestChannel._greeted)
GuestChannel._peer_fell_silent = trap_step("quiesce", GuestChannel._peer_fell_silent)
runpy.run_module("agent_sandbox._guest", run_name="__main__")
