"""Entry point: `python -m agent_sandbox._guest vsock|stdio|pipes [root] [landlock] [cpus=N]`."""

import socket
import sys

from agent_sandbox._protocol.event_loop import new_event_loop

from . import disk, system
from .confinement import landlock
from .host_link import HostLink, Pipes, StdioLink, VsockLink
from .layout import PRIVILEGED


def _link_to_host(kind: str) -> HostLink:
    if kind == "vsock":
        return VsockLink()
    return StdioLink(Pipes() if kind == "pipes" else socket.socket(fileno=0))


def main() -> None:
    # shutil would load these and their C libraries into the memory of every guest.
    for unused in ("bz2", "lzma"):
        sys.modules[unused] = None  # type: ignore[assignment]
    from .server import serve

    own_kernel = sys.argv[1] == "vsock"
    system.boot(own_kernel=own_kernel)
    if PRIVILEGED:
        disk.mount(is_drive=own_kernel)
    for option in sys.argv[2:]:
        if option == "landlock":
            landlock.restrict()
        elif option.startswith("cpus="):
            system.restrict_to_cpus(int(option.removeprefix("cpus=")))
    link = _link_to_host(sys.argv[1])
    new_event_loop().run_until_complete(serve(link, own_kernel=own_kernel))


if __name__ == "__main__":
    main()
