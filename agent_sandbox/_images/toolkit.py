"""A copy of the host's Python and bash, with their own libc, that runs inside any system."""

import sys
from pathlib import Path

from agent_sandbox._cache.cache import cached, digest
from agent_sandbox._images.base import base_layer, wheel_libraries
from agent_sandbox._images.host_python import host_interpreter, python_libraries
from agent_sandbox._images.patchelf import patchelf, use_libraries_in
from agent_sandbox._images.runtime import recipes_digest, runtime_folder
from agent_sandbox._images.tree import PYTHON_NAME, STDLIB, Tree, is_loader, system_libraries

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
        tree = Tree(entry)
        _add_python(tree, base / STDLIB.lstrip("/"))
        tree.write(f"{_STDLIB}/sitecustomize.py", customize)
        # bash has a folder of its own, since Python may bring other builds of the same libraries.
        bash = base / "usr/bin/bash"
        tree.copy(bash, BASH)
        _bundle(tree, BASH, f"{_PREFIX}/lib/bash", system_libraries([bash]), modules=[])
        tree.make_world_readable()

    return cached("layers", digest(recipes_digest("toolkit"), base.name, customize), build)


def _add_python(tree: Tree, stdlib: Path) -> None:
    Tree(tree.place(_STDLIB)).merge(stdlib)
    modules = {f"{_STDLIB}/lib-dynload/{p.name}": p for p in stdlib.glob("lib-dynload/*.so")}
    # The merged files are the base layer's own, so those that are to change are copied.
    for place, source in modules.items():
        tree.copy(source, place)
    tree.copy(host_interpreter(), PYTHON)

    # The libraries that a wheel might need are loaded when Python starts. OpenMP is left out: it
    # reads its settings when it loads, and the code may set them first.
    for_wheels = {path.name: path for path in wheel_libraries()}
    early = [name for name in for_wheels if not name.startswith("libgomp")]
    patchelf(*(word for name in early for word in ("--add-needed", name)), tree.resolve(PYTHON))
    libraries = for_wheels | system_libraries(for_wheels.values()) | python_libraries()
    _bundle(tree, PYTHON, f"{_PREFIX}/lib", libraries, modules=list(modules))


def _bundle(
    tree: Tree, program: str, folder: str, libraries: dict[str, Path], modules: list[str]
) -> None:
    """Copy a program's libraries and loader to `folder`, and make it use those alone."""
    loaded = list(modules)
    for name, source in libraries.items():
        place = f"{folder}/{Path(name).name}"
        tree.copy(source, place)
        if is_loader(name):
            patchelf("--set-interpreter", place, tree.resolve(program))
        else:
            loaded.append(place)
    use_libraries_in(folder, tree.resolve(program), map(tree.resolve, loaded))
