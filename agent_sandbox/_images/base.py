"""The layer under every image: the host's Python and its usual tools, copied by allow-list."""

import json
import os
import sys
import sysconfig
from pathlib import Path

from agent_sandbox._cache.cache import cached, digest, file_fingerprints, progress
from agent_sandbox._images.runtime import recipes_digest, runtime_folder
from agent_sandbox._images.tree import (
    PYTHON_NAME,
    STDLIB,
    Tree,
    shared_libraries,
    system_library_folder,
)
from agent_sandbox._provision.tools import system_tool

_STDLIB_EXCLUDES = (
    "*-packages",
    "sitecustomize.py",
    "usercustomize.py",
    "EXTERNALLY-MANAGED",
    "__pycache__",
    "test",
    "tests",
    "config-*",
    "idlelib",
    "tkinter",
    "turtle*",
    "_tkinter*",
    "_test*",
    "*.a",
)
# Wheels may link against these libraries without bundling them.
_WHEEL_LIBRARIES = (
    "libstdc++.so.6",
    "libgcc_s.so.1",
    "libgomp.so.1",
    "libz.so.1",
    "libexpat.so.1",
    "libm.so.6",
    "libdl.so.2",
    "libpthread.so.0",
    "librt.so.1",
    "libutil.so.1",
    "libresolv.so.2",
)
_DATA_FOLDERS = ("/usr/share/zoneinfo", "/usr/lib/locale/C.utf8", "/usr/share/git-core/templates")
_GIT_HELPERS = ("/usr/lib/git-core", "/usr/libexec/git-core")


def base_layer() -> Path:
    """Return the cache entry of the base layer, building it if necessary."""
    interpreter = host_interpreter()
    stdlib = Path(sysconfig.get_path("stdlib"))
    names = (runtime_folder() / "recipes/tools.txt").read_text().split()
    tools = {}
    for name in names:
        path = system_tool(name)
        if path is not None:
            tools[name] = path
    sources = [
        recipes_digest("base"),
        file_fingerprints([interpreter, stdlib / "os.py", *tools.values()]),
    ]

    def list_libraries(entry: Path) -> None:
        found = shared_libraries(_binaries(tools))
        (entry / "list.json").write_text(json.dumps(sorted(map(str, found.values()))))

    def build(entry: Path) -> None:
        progress("Copying this host's Python and tools into an image")
        tree = Tree(entry)
        _add_python(tree, interpreter, stdlib)
        _add_tools(tree, tools)
        tree.copy_libraries(_binaries(tools))
        for library in wheel_libraries():
            tree.copy(library)
        tree.make_world_readable()

    # The libraries are part of the key too, so that a security update to one rebuilds the layer.
    listing = cached("libraries", digest(sources), list_libraries) / "list.json"
    libraries = file_fingerprints(map(Path, json.loads(listing.read_text())))
    return cached("layers", digest("base", sources, libraries), build)


def host_interpreter() -> Path:
    return Path(getattr(sys, "_base_executable", sys.executable)).resolve()


def extension_modules() -> list[Path]:
    modules = Path(sysconfig.get_path("stdlib")).glob("lib-dynload/*.so")
    return [path for path in modules if not any(map(path.match, _STDLIB_EXCLUDES))]


def _binaries(tools: dict[str, Path]) -> list[Path]:
    python = [host_interpreter(), *extension_modules()]
    return [*python, *tools.values(), *_git_helpers(), *wheel_libraries()]


def wheel_libraries() -> list[Path]:
    folder = system_library_folder()
    return [folder / name for name in _WHEEL_LIBRARIES if (folder / name).exists()]


def _git_helpers() -> list[Path]:
    """List Git's shell scripts and HTTP transport. Most other commands are built into `git`."""
    helpers = [path for folder in _GIT_HELPERS for path in Path(folder).glob("git*")]
    return [p for p in helpers if p.name.startswith("git-remote-http") or _is_shell_script(p)]


def _is_shell_script(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(9).startswith((b"#!/bin/sh", b"# "))


def _add_python(tree: Tree, interpreter: Path, stdlib: Path) -> None:
    """Install Python in /usr/local, so that the guest cannot see where it lives on the host."""
    tree.copy(interpreter, f"/usr/local/bin/{PYTHON_NAME}")
    for alias in ("/usr/local/bin/python", "/usr/local/bin/python3", "/usr/bin/python3"):
        tree.link(alias, f"/usr/local/bin/{PYTHON_NAME}")
    for library in shared_libraries([interpreter]).values():
        # Some builds look for libpython only at a path relative to the interpreter.
        if library.name.startswith("libpython"):
            tree.copy(library, f"/usr/local/lib/{library.name}")
    tree.copy_folder(stdlib, STDLIB, skip=_STDLIB_EXCLUDES)
    tree.compile(STDLIB)


def _add_tools(tree: Tree, tools: dict[str, Path]) -> None:
    for name, path in tools.items():
        tree.copy(path, f"/usr/bin/{name}")
    for helper in _git_helpers():
        if helper.is_symlink():
            tree.link(helper, os.path.basename(helper.resolve()))
        else:
            tree.copy(helper)
    if "git" in tools:
        for command in ("git-upload-pack", "git-receive-pack", "git-upload-archive"):
            tree.link(f"/usr/bin/{command}", "git")
    for folder in map(Path, _DATA_FOLDERS):
        tree.copy_folder(folder, skip=("right", "posix", "localtime", "*.sample"))
