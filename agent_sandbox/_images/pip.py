"""The layer of pip, copied from this library's own environment so that it needs no network."""

from pathlib import Path

from agent_sandbox._errors import ImageError
from agent_sandbox._images.runtime import recipes_digest
from agent_sandbox._images.tree import PYTHON_NAME, SITE_PACKAGES, Tree
from agent_sandbox._provision.cache import cached, digest, stamps

_COMMAND = """#!/usr/local/bin/python
import sys
from pip._internal.cli.main import main
sys.exit(main())
"""


def pip_layer() -> Path:
    from importlib import metadata

    try:
        pip = metadata.distribution("pip")
    except metadata.PackageNotFoundError:
        raise ImageError(
            "Images take their pip from this Python environment, which has none. "
            "Install agent-microvm again, with its dependencies."
        ) from None
    package = Path(str(pip.locate_file("pip")))

    def build(entry: Path) -> None:
        tree = Tree(entry)
        tree.copy_folder(package, f"{SITE_PACKAGES}/pip", skip=("__pycache__", "*.exe"))
        # The other records say where on the host it was installed, and from which index.
        for name in ("METADATA", "WHEEL", "entry_points.txt", "LICENSE.txt"):
            if text := pip.read_text(name):
                tree.write(f"{SITE_PACKAGES}/pip-{pip.version}.dist-info/{name}", text)
        for name in ("pip", "pip3", PYTHON_NAME.replace("python", "pip")):
            tree.write(f"/usr/local/bin/{name}", _COMMAND, executable=True)
        tree.compile(SITE_PACKAGES)
        tree.open_to_all()

    source = stamps([package / "__init__.py"])
    return cached(
        "layers", digest(recipes_digest("pip"), source, pip.version, SITE_PACKAGES), build
    )
