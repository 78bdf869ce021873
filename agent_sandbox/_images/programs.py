"""The layers of the programs that are taken from the host."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from agent_sandbox._cache.cache import cached, digest, progress
from agent_sandbox._errors import ImageError
from agent_sandbox._images.host_tools import find_tools
from agent_sandbox._images.recipes import Node, Program, R
from agent_sandbox._images.runtime import recipes_digest
from agent_sandbox._images.scripts import missing_interpreter, program_behind, shebang
from agent_sandbox._images.tree import Tree, is_elf

_RECIPES: dict[str, type[Program]] = {"node": Node, "Rscript": R}


def program_layers(programs: Sequence[str]) -> list[Path]:
    """Return a cache entry for each program, copying it from the host if necessary."""
    sources = {Path(program).name: _find(program) for program in programs}
    for name, source in sources.items():
        if not is_elf(source):
            _check_script(name, source, other_programs=list(sources))
    return [_layer(name, source) for name, source in sources.items()]


def _find(program: str) -> Path:
    found = shutil.which(program)
    if found is None:
        raise ImageError(
            f"The image names the program {program!r}, which is not on this host's PATH. "
            "Install it, or give its full path."
        )
    if not os.access(found, os.R_OK):
        raise ImageError(f"The image names the program {found}, which this user cannot read.")
    return program_behind(Path(found))


def _check_script(name: str, source: Path, other_programs: list[str]) -> None:
    """Check that the image has the script's interpreter, since only the script is copied."""
    if name in _RECIPES:
        raise ImageError(
            f"{source} is a script, such as a version manager's shim, and not {name} itself. "
            f"Give the full path of the real {name} in the image's programs."
        )
    if not shebang(source):
        raise ImageError(
            f"{source} is neither a Linux program nor a script that starts with '#!'. "
            "Add such a line, or put the file in the image's files."
        )
    interpreter = missing_interpreter(source, [*find_tools(), *other_programs])
    if interpreter:
        raise ImageError(
            f"{source} is a script for {interpreter}, which the image lacks. Add that to the "
            "image's programs, which go to /usr/bin; for a Python tool, name it in packages."
        )


def _layer(name: str, source: Path) -> Path:
    recipe_class = _RECIPES.get(name) or _RECIPES.get(source.name) or Program
    recipe = recipe_class(source)

    def build(entry: Path) -> None:
        progress(f"Copying {name} into an image")
        tree = Tree(entry)
        recipe.add_to(tree, f"/usr/bin/{name}")
        tree.make_world_readable()

    return cached(
        "layers", digest(recipes_digest("programs", "recipes"), name, recipe.identity()), build
    )
