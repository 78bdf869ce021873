"""Finds out what a foreign system has by reading its files, since none of them may run here."""

import platform
import posixpath
import re
from dataclasses import dataclass

from agent_sandbox._images.python import wheel_platform
from agent_sandbox._images.tree import Tree

OLDEST_MINOR = 9


@dataclass(frozen=True)
class FoundPython:
    command: str
    minor: int
    platform: str
    site: str
    has_pip: bool
    venv_settings: str | None
    """The path of its pyvenv.cfg, if it is a virtual environment's."""


def which(tree: Tree, name: str, search_path: str) -> str | None:
    for folder in search_path.split(":"):
        path = posixpath.join(folder, name)
        if path.startswith("/") and tree.runs(path):
            return path
    return None


def examine_python(tree: Tree, command: str) -> FoundPython | None:
    """None unless it is a whole CPython that the driver supports."""
    environment = posixpath.dirname(posixpath.dirname(command))
    settings = f"{environment}/pyvenv.cfg"
    real = tree.real_path(command)
    home = re.search(r"(?m)^home *= *(/[^\0\n]*)", tree.read(settings).decode(errors="replace"))
    prefix = posixpath.dirname(home[1] if home else posixpath.dirname(real))
    libraries = [
        (int(match[1]), f"{prefix}/{folder}/{name}")
        for folder in ("lib", "lib64")
        for name in tree.names_in(f"{prefix}/{folder}")
        if (match := re.fullmatch(r"python3\.(\d\d?)", name))
        and posixpath.basename(real) in (name, "python3", "python")
        and tree.has_folder(f"{prefix}/{folder}/{name}/asyncio")
    ]
    head = tree.read(real, 4096)
    if len(dict(libraries)) != 1 or not head.startswith(b"\x7fELF"):
        return None
    minor, stdlib = libraries[0]
    if minor < OLDEST_MINOR:
        return None
    if home:
        sites = [f"{environment}/lib/python3.{minor}/site-packages"]
    elif b"dist-packages" in tree.read(f"{stdlib}/site.py"):  # Debian's and Ubuntu's
        sites = [f"/usr/local/lib/python3.{minor}/dist-packages", "/usr/lib/python3/dist-packages"]
    else:
        sites = [f"{stdlib}/site-packages", f"{prefix}/lib/python3.{minor}/site-packages"]
    has_pip = any(tree.has_folder(f"{site}/pip") for site in sites)
    wheels = _wheel_platform(tree, head)
    return FoundPython(command, minor, wheels, sites[0], has_pip, settings if home else None)


def _wheel_platform(tree: Tree, program_head: bytes) -> str:
    machine = platform.machine()
    if b"ld-musl" in program_head:
        return wheel_platform(machine, None)
    folders = (f"lib/{machine}-linux-gnu", "lib64", "lib")
    paths = (f"{top}/{folder}/libc.so.6" for top in ("", "/usr") for folder in folders)
    libc = next(filter(None, map(tree.read, paths)), b"")
    newest = max(map(int, re.findall(rb"\0GLIBC_2\.(\d\d?)(?=\0)", libc)), default=0)
    return wheel_platform(machine, newest)
