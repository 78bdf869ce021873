"""Who runs the code in a guest, and where."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# Without privileges the guest program is the code's user too, and the backend has made every mount.
PRIVILEGED = os.getuid() == 0
USER_ID = 1000 if PRIVILEGED else os.getuid()
HAS_ROOT = "root" in sys.argv[2:]
"""Whether the code may become root."""
WORKSPACE = "/workspace"
OUTPUTS = "/outputs"
INPUTS = "/inputs"
WRITABLE = (WORKSPACE, OUTPUTS, "/tmp", "/dev/shm")
# The guest program's own tmpfs, so that a full /workspace cannot stop a call.
PRIVATE = "/run/sandbox"

ENVIRONMENT = {
    "HOME": WORKSPACE,
    "USER": "agent",
    "LOGNAME": "agent",
    "SHELL": "/bin/bash",
    "PATH": f"/usr/local/bin:/usr/bin:/bin:{WORKSPACE}/.local/bin",
    "LANG": "C.UTF-8",
    "TERM": "dumb",
    "PAGER": "cat",
    "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
    "PYTHONUNBUFFERED": "1",
    # Bytecode caches would litter the workspace, and hide an edit made within the same second.
    "PYTHONDONTWRITEBYTECODE": "1",
    "XDG_CACHE_HOME": "/tmp/.cache",
    "XDG_CONFIG_HOME": "/tmp/.config",
}
PROGRAMS = {
    "python": "/usr/local/bin/python",
    "node": "/usr/bin/node",
    "Rscript": "/usr/bin/Rscript",
}

# A Debian or OCI image has its own variables and programs, recorded here when it was built.
with suppress(FileNotFoundError), open(f"{os.path.dirname(__file__)}/image.json", "rb") as _file:
    _image = json.load(_file)
    ENVIRONMENT |= _image["environment"]
    PROGRAMS |= _image["programs"]


@contextmanager
def as_user() -> Iterator[None]:
    """Act with the code's own permissions. The block must not await: the whole process switches."""
    if not PRIVILEGED:
        yield
        return
    os.setegid(USER_ID)
    os.seteuid(USER_ID)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)
