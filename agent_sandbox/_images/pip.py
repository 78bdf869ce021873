"""The layer of pip, copied from this library's own environment so that it needs no network."""

import os
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING

from agent_sandbox._cache.cache import cached, digest, file_fingerprints
from agent_sandbox._errors import ImageError
from agent_sandbox._images.python import Python
from agent_sandbox._images.runtime import recipes_digest
from agent_sandbox._images.tree import Tree

if TYPE_CHECKING:
    from importlib.metadata import Distribution

_COMMAND = """#!{python}
import sys
from pip._internal.cli.main import main
sys.exit(main())
"""


def pip_layer(python: Python) -> Path:
    pip = _installed()
    package = Path(str(pip.locate_file("pip")))

    def build(entry: Path) -> None:
        tree = Tree(entry)
        tree.copy_folder(package, f"{python.packages}/pip", skip=("__pycache__", "*.exe"))
        # The other metadata files reveal the host's paths and its package index.
        for name in ("METADATA", "WHEEL", "entry_points.txt", "LICENSE.txt"):
            if text := pip.read_text(name):
                tree.write(f"{python.packages}/pip-{pip.version}.dist-info/{name}", text)
        add_pip_commands(tree, python)
        if python.accepts_host_bytecode:
            tree.compile(python.packages)
        tree.make_world_readable()

    source = (file_fingerprints([package / "__init__.py"]), pip.version)
    return cached("layers", digest(recipes_digest("pip"), source, astuple(python)), build)


def add_pip_commands(tree: Tree, python: Python) -> None:
    script = os.fsencode(_COMMAND.format(python=python.command))
    for name in ("pip", "pip3", f"pip3.{python.minor}"):
        tree.write(f"{python.scripts}/{name}", script, executable=True)


def pip_runs_on(python: Python) -> bool:
    """Whether this environment's pip supports the image's version of Python."""
    from packaging.specifiers import SpecifierSet

    supported = _installed().metadata.get_all("Requires-Python") or []
    return SpecifierSet(",".join(supported)).contains(f"3.{python.minor}")


def _installed() -> "Distribution":
    from importlib import metadata

    try:
        return metadata.distribution("pip")
    except metadata.PackageNotFoundError:
        raise ImageError(
            "Images take their pip from this Python environment, which has none. "
            "Install agent-microvm again, with its dependencies."
        ) from None
