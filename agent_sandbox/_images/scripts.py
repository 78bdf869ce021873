"""Reads the `#!` line of a host's program, to learn what else an image needs to run it."""

from collections.abc import Iterable
from pathlib import Path

_PYTHONS = ("/usr/bin/python3", "/usr/local/bin/python", "/usr/local/bin/python3")


def shebang(path: Path) -> list[str]:
    """Return a script's interpreter and its arguments, or nothing for any other file."""
    with path.open("rb") as file:
        line = file.readline(256).decode(errors="replace")
    return line[2:].split() if line.startswith("#!") else []


def program_behind(path: Path) -> Path:
    """Return the file that does a command's work, when it is started under the command's name.

    On Amazon Linux and UBI, `ls` and the like are one-line scripts for a single `coreutils`. That
    also picks its tool by the name it is given, so the image needs no further program.
    """
    match shebang(path):
        case [program, option] if option.startswith("--coreutils-prog-shebang="):
            return Path(program).resolve()
    return path.resolve()


def missing_interpreter(path: Path, programs: Iterable[str]) -> str | None:
    """Name the interpreter that a script needs, unless it is Python or one of `programs`."""
    words = shebang(path)
    if not words:
        return None
    available = {f"{folder}/{name}" for name in programs for folder in ("/bin", "/usr/bin")}
    available.update(_PYTHONS)
    interpreter = words[0]
    if interpreter in ("/usr/bin/env", "/bin/env"):
        available |= {Path(place).name for place in available}
        commands = (word for word in words[1:] if not word.startswith("-") and "=" not in word)
        interpreter = next(commands, interpreter)
    return None if interpreter in available else interpreter
