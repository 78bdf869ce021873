"""The layer of one program that is taken from the host."""

import shutil
from pathlib import Path

from agent_sandbox._errors import ImageError
from agent_sandbox._images.tree import Tree
from agent_sandbox._provision.cache import cached, digest, progress, stamps


def program_layer(program: str) -> Path:
    if (found := shutil.which(program)) is None:
        raise ImageError(
            f"The image names the program {program!r}, which is not on this host's PATH. "
            "Install it, or give its full path."
        )
    name, source = Path(program).name, Path(found).resolve()

    def build(entry: Path) -> None:
        progress(f"Copying {name} into an image")
        tree = Tree(entry)
        tree.copy(source, f"/usr/bin/{name}")
        tree.copy_libraries([source])
        tree.open_to_all()

    return cached("layers", digest("program", name, stamps([source])), build)
