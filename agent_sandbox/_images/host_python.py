"""Copies the host's Python into an image."""

import sys
import sysconfig
from pathlib import Path

from agent_sandbox._images.patchelf import use_libraries_in
from agent_sandbox._images.tree import (
    PYTHON_NAME,
    STDLIB,
    Tree,
    is_loader,
    shared_libraries,
    system_library_folder,
)

_COMMAND = f"/usr/local/bin/{PYTHON_NAME}"
_OWN_LIBRARIES = "/usr/local/lib"
_SYSTEM_FOLDERS = ("/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/")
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


def host_interpreter() -> Path:
    return Path(getattr(sys, "_base_executable", sys.executable)).resolve()


def host_stdlib() -> Path:
    return Path(sysconfig.get_path("stdlib"))


def python_libraries() -> dict[str, Path]:
    """Map the name of each library that Python or its standard library needs to its file."""
    modules = host_stdlib().glob("lib-dynload/*.so")
    kept = [path for path in modules if not any(map(path.match, _STDLIB_EXCLUDES))]
    return shared_libraries([host_interpreter(), *kept])


def add_python(tree: Tree) -> None:
    """Install Python in /usr/local, so that the guest cannot see where it lives on the host."""
    tree.copy(host_interpreter(), _COMMAND)
    for alias in ("/usr/local/bin/python", "/usr/local/bin/python3", "/usr/bin/python3"):
        tree.link(alias, _COMMAND)
    tree.copy_folder(host_stdlib(), STDLIB, skip=_STDLIB_EXCLUDES)
    _add_libraries(tree)


def _add_libraries(tree: Tree) -> None:
    """Keep the libraries that Python brings, as conda's does, from the system's programs.

    Those programs may need the system's own build of a library that has the same name.
    """
    system_folder = system_library_folder()
    own = []
    for name, source in python_libraries().items():
        file_name = Path(name).name
        private = f"{_OWN_LIBRARIES}/{file_name}"
        if is_loader(name):
            tree.copy(source, name)
        elif file_name.startswith("libpython"):
            # Some builds look for it only relative to the interpreter, and others never do.
            tree.copy(source, private)
            tree.copy(source, system_folder / file_name)
        elif str(source.resolve()).startswith(_SYSTEM_FOLDERS):
            tree.copy(source, system_folder / file_name)
        else:
            tree.copy(source, private)
            own.append(tree.resolve(private))
    if own:
        modules = tree.resolve(STDLIB).glob("lib-dynload/*.so")
        use_libraries_in(_OWN_LIBRARIES, tree.resolve(_COMMAND), [*own, *modules])
