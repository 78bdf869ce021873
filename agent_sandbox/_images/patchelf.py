"""Changes where copies of the host's programs look for their libraries."""

from collections.abc import Iterable
from pathlib import Path

from agent_sandbox._errors import ImageError
from agent_sandbox._provision.tools import run_tool


def patchelf(*arguments: str | Path) -> None:
    run_tool(_program(), *arguments)


def use_libraries_in(guest_folder: str, program: Path, libraries: Iterable[Path]) -> None:
    """Make `program`, and the `libraries` that it loads, look in a folder before any other."""
    # A program's RPATH overrides LD_LIBRARY_PATH and applies to every library that it loads,
    # unless that library has a RUNPATH. So the libraries lose theirs.
    patchelf("--remove-rpath", program, *libraries)
    patchelf("--force-rpath", "--set-rpath", guest_folder, program)


def _program() -> Path:
    """Find the program of the patchelf wheel, whose folder need not be on the PATH."""
    from importlib import metadata

    for wheel in metadata.distributions(name="patchelf"):
        recorded = [str(file) for file in wheel.files or () if file.name == "patchelf"]
        # `pip install --target` moves the program without correcting the record.
        for place in (*recorded, "bin/patchelf"):
            path = Path(str(wheel.locate_file(place)))
            if path.is_file():
                return path
    raise ImageError(
        "This image needs the `patchelf` package, which this Python environment lacks. "
        "Install agent-microvm again, with its dependencies."
    )
