"""Entry point: `python -m agent_sandbox._guest vsock|stdio`."""

import asyncio
import sys

from . import system
from .links import StdioLink, VsockLink
from .server import serve

if __name__ == "__main__":
    own_kernel = sys.argv[1] == "vsock"
    system.boot(own_kernel=own_kernel)
    asyncio.run(serve(VsockLink() if own_kernel else StdioLink(), own_kernel=own_kernel))
