"""A WSGI application that uses sandboxes and asyncio, for `gunicorn -k gevent`."""

import asyncio
import os

from agent_sandbox import Allow, Image, Policy, Sandbox

SMALL = {"policy": Policy(memory_mb=256), "image": Image.minimal(), "backend": "gvisor"}
# With --preload this runs in the master, before the fork.
at_import = Sandbox(**SMALL)
if os.environ["SANDBOX_AT_IMPORT"]:
    at_import.run_code("1")


async def allow(_):
    await asyncio.sleep(0.01)
    return Allow()


async def in_own_loop(sandbox):
    blocking = sandbox.run_code("x").text
    return blocking, (await sandbox.arun_code("x + 1")).text


def application(environ, start_response):
    path = environ["PATH_INFO"]
    with Sandbox(**SMALL, gate=allow, audit=allow) as sandbox:
        answer = sandbox.run_code("x = 41; x").text
        # gevent lets only one of the application's greenlets run a loop at a time.
        if path == "/asyncio":
            answer = " ".join(asyncio.run(in_own_loop(sandbox)))
    start_response("200 OK", [])
    return [answer.encode()]
