"""Entry point: `python -m agent_sandbox._guest vsock|stdio`."""

import sys

from . import system
from .event_loop import new_event_loop
from .links import StdioLink, VsockLink
from .server import serve

if __name__ == "__main__":
    own_kernel = sys.argv[1] == "vsock"
    system.boot(own_kernel=own_kernel)
    link = VsockLink() if own_kernel else StdioLink()
    new_event_loop().run_until_complete(serve(link, own_kernel=own_kernel))
