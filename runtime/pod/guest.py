"""The guest program in a pod. It preloads by itself, so that a warm pod is ready for a call."""

import asyncio
import json
import os
import socket
import sys

from agent_sandbox._protocol.pod_link import MAX_PROBLEM_LENGTH

from ..confinement.seccomp import forbid_signals_to_init
from ..host_link import StdioLink
from ..layout import PRIVATE, USER_ID
from ..server import Server, serve
from . import GUEST_ADDRESS, MANIFEST
from .memory import MemoryWatch


async def serve_in_pod(memory_mb: int) -> None:
    _keep_code_out_of_the_log()
    forbid_signals_to_init()
    with open(MANIFEST, "rb") as file:
        manifest = json.load(file)
    for name, accounts in manifest["accounts"].items():
        # The image's /etc/passwd and /etc/group lead here, since each pod has its own user id.
        with open(f"{PRIVATE}/{name}", "w", encoding="utf-8", errors="surrogateescape") as table:
            table.write(accounts.replace("{id}", str(USER_ID)))
    # Only one connection is accepted, and no code runs before it.
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(GUEST_ADDRESS)
        listener.listen()
        link, _ = listener.accept()

    async with asyncio.TaskGroup() as tasks:

        async def prepare(server: Server) -> None:
            tasks.create_task(MemoryWatch(memory_mb << 20, server.kill_largest).run())
            problem = await server.preload(manifest["preload"])
            link.sendall(json.dumps(problem and problem[:MAX_PROBLEM_LENGTH]).encode() + b"\n")

        await serve(StdioLink(link), own_kernel=False, prepare=prepare)
        os._exit(0)


def _keep_code_out_of_the_log() -> None:
    """The node stores a container's output. Only this program's own errors may go there."""
    sys.stderr = open(os.dup(2), "w", buffering=1)  # noqa: SIM115
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    os.close(nowhere)
