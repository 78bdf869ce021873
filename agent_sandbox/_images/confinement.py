"""Runs a command inside a system that is being built. `enter.py` says what confines it."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from agent_sandbox._errors import ImageError
from agent_sandbox._images import enter
from agent_sandbox._images.tree import Tree
from agent_sandbox._provision.tools import SYSTEM_PATH, ToolFailed, run_tool

_NOBODY = 65534
_OWN_PROGRAMS = Path("/usr/local/libexec/agent-sandbox")
_ENVIRONMENT = {"PATH": SYSTEM_PATH, "HOME": "/root", "LC_ALL": "C.UTF-8"}
_STREAMS = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}


def run_confined(
    root: Path,
    *argv: str,
    online: bool = False,
    env: Mapping[str, str] | None = None,
    output: IO[bytes] | None = None,
) -> bytes:
    """Run a command as root in `root`, which it may change at will, and return what it prints.

    With `online` it shares the host's network. `output` takes what it prints instead.
    """
    _add_mount_points(Tree(root, merged_usr=False))
    if os.geteuid() == 0:
        _give_to_nobody(root)
    network = "online" if online else "offline"
    command = (*_launcher(), sys.executable, "-I", "-S", enter.__file__, str(root), network, *argv)
    # Python itself may need this variable to start.
    libraries = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
    try:
        return run_tool(*command, env=_ENVIRONMENT | libraries | dict(env or {}), output=output)
    except ToolFailed as error:
        if error.exit_code == enter.REFUSED:
            raise ImageError(
                "its packages are installed in a user namespace, which this host refuses "
                f"({error.stderr.strip()}). gVisor needs one too, so `agent-sandbox doctor` gives "
                "the cause and its remedy. Image.from_oci needs none."
            ) from None
        raise


def _add_mount_points(tree: Tree) -> None:
    for name in ("dev", "proc"):
        tree.remove(name)
        (tree.root / name).mkdir()
    for name in enter.DEVICES:
        tree.write(f"/dev/{name}", b"")
    for name, number in _STREAMS.items():
        tree.link(f"/dev/{name}", f"/proc/self/fd{number}")


def _give_to_nobody(root: Path) -> None:
    """Keep the command from being the host's root, who owns the kernel's own files."""
    with suppress(OSError):  # The root of a namespace may have no other user.
        os.chown(root, _NOBODY, _NOBODY)
    if root.stat().st_uid == _NOBODY:
        for folder, folders, files in os.walk(root):
            for name in (*folders, *files):
                os.lchown(os.path.join(folder, name), _NOBODY, _NOBODY)


def _launcher() -> list[str]:
    """Where AppArmor blocks namespaces, it allows them to what this copy of `unshare` starts."""
    own_unshare = _OWN_PROGRAMS / f"unshare-{os.geteuid()}"
    return [str(own_unshare)] if os.access(own_unshare, os.X_OK) else []
