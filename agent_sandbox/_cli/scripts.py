"""A script on the host: its language, what it needs, and where a guest finds it."""

import re
import tomllib
from pathlib import Path

from agent_sandbox._config.inputs import visible
from agent_sandbox._config.source import language_named
from agent_sandbox._errors import InvalidArgumentError, host_files
from agent_sandbox._policy import MIB, Policy

INTERPRETERS = {"python": "python", "bash": "bash", "javascript": "node", "r": "Rscript"}
_SUFFIXES = {
    ".py": "python",
    **dict.fromkeys((".sh", ".bash"), "bash"),
    **dict.fromkeys((".js", ".mjs", ".cjs"), "javascript"),
    ".r": "r",
}
_SHEBANG = re.compile(r"#!.*?\b(python|bash|sh|node|Rscript)[0-9.]*(\s|$)")
_METADATA = re.compile(r"^# /// script\n((?:#(?: .*)?\n)*?)# ///$", re.MULTILINE)


def language_of(script: Path | None, named: str | None = None) -> str:
    name = named or ("python" if script is None else detect_language(script))
    if name is None:
        raise InvalidArgumentError(
            f"Neither a suffix nor a #! line tells the language of {script}. "
            f"Pass --language with one of {', '.join(INTERPRETERS)}."
        )
    return language_named(name, tuple(INTERPRETERS))


def detect_language(script: Path) -> str | None:
    """Detect a script's language from its suffix or its #! line."""
    language = _SUFFIXES.get(script.suffix.lower())
    if language:
        return language
    shebang = _SHEBANG.match(_head(script)[:256])
    return language_named(shebang[1], tuple(INTERPRETERS)) if shebang else None


def programs_for(language: str) -> list[str]:
    return [] if language in ("python", "bash") else [INTERPRETERS[language]]


def dependencies_of(script: Path) -> list[str]:
    """Return the dependencies in a script's inline metadata (PEP 723), as `uv run` reads them."""
    block = _METADATA.search(_head(script))
    if block is None:
        return []
    try:
        listed = tomllib.loads(re.sub(r"(?m)^# ?", "", block[1])).get("dependencies", [])
    except (ValueError, RecursionError):
        listed = None
    if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
        raise InvalidArgumentError(
            f"The `# /// script` block of {script} must be TOML, with `dependencies` a list of "
            "strings. Correct it, or remove it and pass --package."
        )
    return listed


def guest_path_among(path: Path, inputs: list[Path]) -> str | None:
    """Return the guest's path for a host path that is one of the inputs, or is inside one."""
    for given in inputs:
        if path.resolve().is_relative_to(given.resolve()):
            inside = path.resolve().relative_to(given.resolve())
            return Path("/inputs", given.name, inside).as_posix()
    return None


def add_as_input(script: Path, inputs: list[Path], policy: Policy) -> str:
    """Return the guest's path for a script, adding it to `inputs` if it is not among them.

    Only the script is added, since its folder may contain anything.
    """
    place = guest_path_among(script, inputs)
    if place is None:
        inputs.append(script.absolute())
        place = f"/inputs/{script.name}"
    name = Path(place).parts[2]
    if not visible({name: script}, policy.visible_inputs):
        raise InvalidArgumentError(f"The policy's visible_inputs hides {name!r}. Add it there.")
    return place


def _head(script: Path) -> str:
    with host_files(f"read {script}"), script.open(errors="replace", encoding="utf-8-sig") as file:
        return file.read(MIB // 16)
