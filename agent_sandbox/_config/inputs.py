"""The files that a sandbox finds under /inputs: their names, and which of them it may see."""

import errno
import fnmatch
import os
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from agent_sandbox._errors import InvalidArgumentError, file_error

Inputs = Iterable[str | os.PathLike[str]] | Mapping[str, str | os.PathLike[str] | bytes]
InputsOfTurn = Inputs | Mapping[str, str | os.PathLike[str] | bytes | None]
NamedInputs = dict[str, Path | bytes]
InputChanges = Mapping[str, Path | bytes | None]
"""None removes the input of that name."""
# Copying and removing a tree recurse, so one that is much deeper could never be cleared away.
MAX_DEPTH = 128


def named_inputs(inputs: object) -> NamedInputs:
    if inputs is None:
        return {}
    if isinstance(inputs, str | bytes | os.PathLike) or not isinstance(inputs, Iterable):
        raise InvalidArgumentError(
            "inputs must be a list of paths, or a mapping of name to path or bytes, "
            f"not {inputs!r:.200}."
        )
    if isinstance(inputs, Mapping):
        pairs = [(name, _content_or_source(given)) for name, given in inputs.items()]
    else:
        pairs = [(path.name, path) for path in map(_source, inputs)]
    named: NamedInputs = {}
    for name, source in pairs:
        if not isinstance(name, str) or "\0" in name or {"", ".", ".."} & set(name.split("/")):
            raise InvalidArgumentError(f"{name!r} cannot be the name of a file under /inputs.")
        if named.setdefault(name, source) != source:
            raise InvalidArgumentError(
                f"Two inputs are both named {name!r}. Pass a mapping that gives each its own name."
            )
    for name in named:
        for parent in map(str, Path(name).parents):
            if parent in named:
                raise InvalidArgumentError(
                    f"The input {name!r} would lie inside the input {parent!r}."
                )
    return named


def split_removals(inputs: InputsOfTurn | None) -> tuple[Any, frozenset[str]]:
    """The inputs that a turn gives, and the names of those that it removes."""
    if not isinstance(inputs, Mapping):
        return inputs, frozenset()
    removed = named_inputs({name: b"" for name, source in inputs.items() if source is None})
    return {name: inputs[name] for name in inputs if name not in removed}, frozenset(removed)


def without(inputs: NamedInputs, names: Container[str]) -> NamedInputs:
    return {name: source for name, source in inputs.items() if name not in names}


def _content_or_source(given: object) -> Path | bytes:
    return given if isinstance(given, bytes) else _source(given)


def _source(given: object) -> Path:
    if not isinstance(given, str | os.PathLike) or "\0" in str(given):
        raise InvalidArgumentError(f"An input must be a path, not {given!r:.200}.")
    path = Path(os.path.abspath(os.path.expanduser(given)))
    if not os.path.exists(path):
        raise file_error(
            errno.ENOENT,
            f"The input {str(path)[:300]} does not exist. To pass content itself, pass bytes.",
        )
    if not (path.is_file() or path.is_dir()):
        raise InvalidArgumentError(f"The input {path} is neither a regular file nor a folder.")
    return path


def visible(inputs: NamedInputs, patterns: Iterable[str]) -> NamedInputs:
    return {name: source for name, source in inputs.items() if matches(name, patterns)}


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def keep_visible(folder: Path, patterns: Iterable[str], beneath: str = "") -> None:
    """Remove from staged inputs what no pattern names. Blocks."""
    for path in list(folder.iterdir()):
        name = beneath + path.name
        if not matches(name, patterns):
            if path.is_dir():
                keep_visible(path, patterns, f"{name}/")
                with suppress(OSError):
                    path.rmdir()
            else:
                path.unlink()


def host_tree(source: Path, *, skip: Path | None = None) -> Iterator[tuple[Path, Path]]:
    """The file, or the folder and the regular files and folders in it, with their relative paths.

    A link is followed only to a file within the folder.
    """
    top = source.resolve(strict=True)
    pending = [top]
    while pending:
        path = pending.pop()
        yield path.relative_to(top), path
        if path.is_dir():
            pending += [
                entry for entry in path.iterdir() if entry != skip and _is_copied(entry, top)
            ]


def _is_copied(entry: Path, top: Path) -> bool:
    if entry.is_symlink():
        return os.path.isfile(entry) and entry.resolve().is_relative_to(top)
    return entry.is_file() or entry.is_dir()


def is_executable(path: Path) -> bool:
    return bool(path.stat().st_mode & 0o100)
