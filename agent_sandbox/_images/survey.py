"""Inspects a Debian or OCI system by reading its files, since none of them may run on the host."""

import platform
import posixpath
import re
from dataclasses import dataclass

from agent_sandbox._images.python import wheel_platform
from agent_sandbox._images.tree import Tree

MIN_PYTHON_MINOR = 9


@dataclass(frozen=True)
class FoundPython:
    """A supported Python that an image already has."""

    command: str
    minor: int
    platform: str
    free_threaded: bool
    site: str
    has_pip: bool
    venv_settings: str | None
    """The path of its pyvenv.cfg, if it is a virtual environment's."""


def which(tree: Tree, name: str, search_path: str) -> str | None:
    for folder in search_path.split(":"):
        path = posixpath.join(folder, name)
        if path.startswith("/") and tree.is_executable(path):
            return path
    return None


def examine_python(tree: Tree, command: str) -> FoundPython | None:
    """Describe the Python at `command`, or return None if it is not a whole, supported CPython."""
    environment = posixpath.dirname(posixpath.dirname(command))
    settings = f"{environment}/pyvenv.cfg"
    real = tree.real_path(command)
    home = re.search(r"(?m)^home *= *(/[^\0\n]*)", tree.read(settings).decode(errors="replace"))
    prefix = posixpath.dirname(home[1] if home else posixpath.dirname(real))
    libraries = []
    for folder in ("lib", "lib64"):
        for name in tree.names_in(f"{prefix}/{folder}"):
            match = re.fullmatch(r"python3\.(\d\d?)t?", name)
            # conda's free-threaded program has no "t" in its name, though its folder has.
            names = (name, name.removesuffix("t"), "python3", "python")
            if not match or posixpath.basename(real) not in names:
                continue
            library = f"{prefix}/{folder}/{name}"
            if tree.has_folder(f"{library}/asyncio"):
                libraries.append((int(match[1]), library))
    minors = {minor for minor, _ in libraries}
    head = tree.read(real, 4096)
    if len(minors) != 1 or not head.startswith(b"\x7fELF"):
        return None
    minor, stdlib = libraries[0]
    versioned = posixpath.basename(stdlib)
    if minor < MIN_PYTHON_MINOR:
        return None
    if home:
        sites = [f"{environment}/lib/{versioned}/site-packages"]
    elif b"dist-packages" in tree.read(f"{stdlib}/site.py"):  # Debian and Ubuntu patch site.py.
        sites = [f"/usr/local/lib/{versioned}/dist-packages", "/usr/lib/python3/dist-packages"]
    else:
        sites = [f"{stdlib}/site-packages", f"{prefix}/lib/{versioned}/site-packages"]
    has_pip = any(tree.has_folder(f"{site}/pip") for site in sites)
    wheels = _wheel_platform(tree, head)
    free_threaded = versioned.endswith("t")
    venv_settings = settings if home else None
    return FoundPython(command, minor, wheels, free_threaded, sites[0], has_pip, venv_settings)


def _wheel_platform(tree: Tree, program_head: bytes) -> str:
    machine = platform.machine()
    if b"ld-musl" in program_head:
        return wheel_platform(machine, None)
    folders = (f"lib/{machine}-linux-gnu", "lib64", "lib")
    paths = (f"{top}/{folder}/libc.so.6" for top in ("", "/usr") for folder in folders)
    libc = next(filter(None, map(tree.read, paths)), b"")
    newest = max(map(int, re.findall(rb"\0GLIBC_2\.(\d\d?)(?=\0)", libc)), default=0)
    return wheel_platform(machine, newest)
