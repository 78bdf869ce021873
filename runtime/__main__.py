"""Entry point: `sandbox-init vsock|stdio|pipes|pod|link [OPTION...]`.

The options are `root`, `landlock`, `cpus=N`, and in a pod `memory_mb=N` and `unclaimed_seconds=N`.
"""

import socket
import sys


def _run_guest(kind: str, options: dict[str, str]) -> None:
    from agent_sandbox._protocol.event_loop import new_event_loop

    from . import disk, system
    from .confinement import landlock
    from .host_link import Pipes, StdioLink, VsockLink
    from .layout import PRIVILEGED
    from .server import serve

    own_kernel = kind == "vsock"
    system.boot(own_kernel=own_kernel)
    if PRIVILEGED:
        disk.mount(is_drive=own_kernel)
    if "landlock" in options:
        landlock.restrict()
    if "cpus" in options:
        system.restrict_to_cpus(int(options["cpus"]))
    if kind == "pod":
        from .pod.guest import serve_in_pod

        serving = serve_in_pod(int(options["memory_mb"]))
    elif own_kernel:
        serving = serve(VsockLink(), own_kernel=True)
    else:
        host = Pipes() if kind == "pipes" else socket.socket(fileno=0)
        serving = serve(StdioLink(host), own_kernel=False)
    new_event_loop().run_until_complete(serving)


def main() -> None:
    # shutil would load these and their C libraries into the memory of every guest.
    for unused in ("bz2", "lzma"):
        sys.modules[unused] = None  # type: ignore[assignment]
    kind = sys.argv[1]
    options = dict(option.partition("=")[::2] for option in sys.argv[2:])
    if kind == "link":
        # The link is small, and starts sooner without the guest program's imports.
        from .pod import link

        link.main(float(options["unclaimed_seconds"]))
    else:
        _run_guest(kind, options)


if __name__ == "__main__":
    main()
