"""A copy of the host's Python and bash, with their own libc, that runs inside any system."""

import sys
from pathlib import Path

from agent_sandbox._cache.cache import cached, digest
from agent_sandbox._errors import ImageError
from agent_sandbox._images.base import (
    base_layer,
    extension_modules,
    host_interpreter,
    wheel_libraries,
)
from agent_sandbox._images.runtime import recipes_digest, runtime_folder
from agent_sandbox._images.tree import PYTHON_NAME, STDLIB, Tree, shared_libraries
from agent_sandbox._provision import debian
from agent_sandbox._provision.tools import ToolFailed, run_tool, system_tool

PRIVATE = "/.sandbox"
_PREFIX = f"{PRIVATE}/host"
PYTHON = f"{_PREFIX}/bin/{PYTHON_NAME}"
BASH = f"{_PREFIX}/bin/bash"
_STDLIB = f"{_PREFIX}/{sys.platlibdir}/{PYTHON_NAME}"
SITE = f"{_STDLIB}/site-packages"


def toolkit_layer() -> Path:
    base = base_layer()
    customize = (runtime_folder() / "recipes/sitecustomize.py").read_text()

    def build(entry: Path) -> None:
        patchelf = _patchelf()
        tree = Tree(entry)
        stdlib = base / STDLIB.lstrip("/")
        programs = {PYTHON: host_interpreter(), BASH: base / "usr/bin/bash"}
        modules = {f"{_STDLIB}/lib-dynload/{p.name}": p for p in stdlib.glob("lib-dynload/*.so")}
        found = {path.name: path for path in wheel_libraries()}
        found |= shared_libraries([*programs.values(), *extension_modules(), *found.values()])
        libraries = {f"{_PREFIX}/lib/{Path(name).name}": path for name, path in found.items()}
        loader = next(place for place in libraries if Path(place).name.startswith("ld-"))
        Tree(tree.place(_STDLIB)).merge(stdlib)
        tree.write(f"{_STDLIB}/sitecustomize.py", customize)
        for place, source in (programs | modules | libraries).items():
            tree.copy(source, place)

        # A program's RPATH overrides LD_LIBRARY_PATH and applies to every library that it loads,
        # unless that library has a RUNPATH. So our libraries lose theirs, and the libraries that a
        # wheel might need are loaded when Python starts.
        others = [place for place in modules | libraries if place != loader]
        run_tool(patchelf, "--remove-rpath", *map(tree.resolve, [*others, *programs]))
        # OpenMP is left out: it reads its settings when it loads, and the code may set them first.
        ahead = [p.name for p in wheel_libraries() if not p.name.startswith("libgomp")]
        needed = [word for name in ahead for word in ("--add-needed", name)]
        run_tool(patchelf, *needed, tree.resolve(PYTHON))
        for program in map(tree.resolve, programs):
            run_tool(patchelf, "--force-rpath", "--set-rpath", f"{_PREFIX}/lib", program)
            run_tool(patchelf, "--set-interpreter", loader, program)
        tree.make_world_readable()

    return cached("layers", digest(recipes_digest("toolkit"), base.name, customize), build)


def _patchelf() -> Path:
    def unpack(entry: Path) -> None:
        with debian.archive() as archive:
            archive.unpack("patchelf", entry)

    try:
        installed = system_tool("patchelf")
        return installed or cached("programs", digest("patchelf"), unpack) / "usr/bin/patchelf"
    except ToolFailed as error:
        raise ImageError(
            f"`patchelf` is missing and cannot be fetched: {error}. Install it."
        ) from None
