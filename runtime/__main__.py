"""Entry point: `python -m agent_sandbox._guest vsock|stdio|pipes [landlock] [cpus=N]`."""

import socket
import sys

from agent_sandbox._protocol.event_loop import new_event_loop

from . import landlock, system
from .links import Link, Pipes, StdioLink, VsockLink
from .server import serve


def _link(kind: str) -> Link:
    if kind == "vsock":
        return VsockLink()
    return StdioLink(Pipes() if kind == "pipes" else socket.socket(fileno=0))


if __name__ == "__main__":
    own_kernel = sys.argv[1] == "vsock"
    system.boot(own_kernel=own_kernel)
    for option in sys.argv[2:]:
        if option == "landlock":
            landlock.restrict()
        elif option.startswith("cpus="):
            system.keep_to_cpus(int(option.removeprefix("cpus=")))
    new_event_loop().run_until_complete(serve(_link(sys.argv[1]), own_kernel=own_kernel))
