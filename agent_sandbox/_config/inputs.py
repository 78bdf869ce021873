"""The files that a sandbox finds under /inputs: naming them, and taking the copy."""

import errno
import fnmatch
import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from agent_sandbox._errors import InvalidArgumentError, file_error, host_files

Inputs = Iterable[str | os.PathLike[str]] | Mapping[str, str | os.PathLike[str] | bytes]
NamedInputs = dict[str, Path | bytes]
# Copying and removing a tree recurse, so one that is much deeper could never be cleared away.
DEEPEST = 128


def named_inputs(inputs: object) -> NamedInputs:
    if inputs is None:
        return {}
    if isinstance(inputs, str | bytes | os.PathLike) or not isinstance(inputs, Iterable):
        raise InvalidArgumentError(
            "inputs must be a list of paths, or a mapping of name to path or bytes, "
            f"not {inputs!r:.200}."
        )
    if isinstance(inputs, Mapping):
        pairs = [(name, s if isinstance(s, bytes) else _source(s)) for name, s in inputs.items()]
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
        if clash := next((str(p) for p in Path(name).parents if str(p) in named), None):
            raise InvalidArgumentError(f"The input {name!r} would lie inside the input {clash!r}.")
    return named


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
    return {n: s for n, s in inputs.items() if any(fnmatch.fnmatchcase(n, p) for p in patterns)}


def keep_visible(folder: Path, patterns: Iterable[str], beneath: str = "") -> None:
    """Remove from staged inputs what no pattern names. Blocks."""
    for path in list(folder.iterdir()):
        if not visible({(name := beneath + path.name): path}, patterns):
            if path.is_dir():
                keep_visible(path, patterns, f"{name}/")
                with suppress(OSError):
                    path.rmdir()
            else:
                path.unlink()


def stage(inputs: NamedInputs, folder: Path) -> int:
    """Copy the inputs into a private folder, and return their size. Blocks."""
    with host_files("copy the inputs"):
        for name, source in inputs.items():
            _check_depth(Path(name))
            place = folder / name
            place.parent.mkdir(parents=True, exist_ok=True)
            if place.is_dir():
                shutil.rmtree(place)
            place.unlink(missing_ok=True)  # a running guest may hold a hard link to the old copy
            if isinstance(source, bytes):
                place.write_bytes(source)
                continue
            for relative, path in host_tree(source, skip=folder.parent):
                _check_depth(name / relative)
                if path.is_dir():
                    (place / relative).mkdir()
                else:
                    shutil.copyfile(path, place / relative)
                    (place / relative).chmod(0o755 if is_executable(path) else 0o644)
        staged = [(path, path.stat()) for path in (folder, *folder.rglob("*"))]
        for path, status in staged:
            path.chmod(0o755 if status.st_mode & 0o100 else 0o644)
    return sum(status.st_size for _, status in staged if stat.S_ISREG(status.st_mode))


def _check_depth(place: Path) -> None:
    if len(place.parts) > DEEPEST:
        raise file_error(
            errno.ENAMETOOLONG,
            f"The input {place.parts[0]!r} is more than {DEEPEST} folders deep. Pack it with tar.",
        )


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
            pending += [entry for entry in path.iterdir() if entry != skip and _kept(entry, top)]


def _kept(entry: Path, top: Path) -> bool:
    if entry.is_symlink():
        return os.path.isfile(entry) and entry.resolve().is_relative_to(top)
    return entry.is_file() or entry.is_dir()


def is_executable(path: Path) -> bool:
    return bool(path.stat().st_mode & 0o100)
