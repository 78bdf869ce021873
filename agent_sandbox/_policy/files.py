"""Reads a policy from TOML. Each mistake is reported with its key and its line."""

import codecs
import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from agent_sandbox._errors import InvalidArgumentError, host_files
from agent_sandbox._policy.secrets import Secret

Model = TypeVar("Model", bound=BaseModel)
Place = tuple[str | int, ...]

_VERSION = 1
_LARGEST = 256 * 1024
_MAX_MISTAKES = 10
_SECRET_KEYS = ("env", "value", "hosts", "header")
_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


class _Mistake(Exception):
    def __init__(self, place: Place, problem: str) -> None:
        self.place, self.problem = place, problem


def read_policy(kind: type[Model], path: object) -> Model:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InvalidArgumentError(f"A policy file must be a path, not {type(path).__name__}.")
    text = _text_of(Path(path).expanduser())
    fields = _parse(text, path)
    try:
        if (version := fields.pop("version", _VERSION)) != _VERSION or version is True:
            raise _Mistake(("version",), f"this release reads version {_VERSION}. Upgrade it")
        if isinstance(tables := fields.get("secrets"), dict):
            fields["secrets"] = {name: _secret(name, table) for name, table in tables.items()}
        return kind.model_validate(fields)
    except _Mistake as mistake:
        mistakes = [mistake]
    except ValidationError as error:
        mistakes = list(_mistakes_in(error, kind.model_fields))[:_MAX_MISTAKES]
    lines = text.split("\n")
    raise InvalidArgumentError(
        "\n".join(
            f"{path}, line {_line_of(m.place, lines)}: {_key(m.place)}: {m.problem.rstrip('.')}."
            for m in mistakes
        )
    )


def _text_of(path: Path) -> str:
    with host_files(f"read the policy file {path}"), path.open("rb") as file:
        data = file.read(_LARGEST + 1)
    if len(data) > _LARGEST:
        raise InvalidArgumentError(f"{path} is over {_LARGEST >> 10} KiB, too large for a policy.")
    try:
        text = data.decode(_ENCODINGS.get(data[:2], "utf-8-sig"))
    except UnicodeError as error:
        line = data[: getattr(error, "start", 0)].count(b"\n") + 1
        raise InvalidArgumentError(f"{path}, line {line}: not UTF-8. Save it as that.") from None
    return re.sub(r"\r\n?", "\n", text)


def _parse(text: str, path: object) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        problem, _, where = str(error).partition(" (at ")
    lines = text.rstrip("\n").split("\n")
    number = int(found[1]) if (found := re.match(r"line (\d+)", where)) else len(lines)
    # Only the key is quoted: the rest of the line may be a secret.
    keys = (re.match(r"\s*([\w.-]+)\s*[=:]|\s*\[([\w.-]+)", line) for line in lines[:number][::-1])
    key = next((f"{match[1] or match[2]}: " for match in keys if match), "")
    raise InvalidArgumentError(f"{path}, line {number}: {key}not valid TOML ({problem}).")


def _secret(name: str, table: object) -> Secret:
    place = ("secrets", name)
    if not isinstance(table, dict):
        raise _Mistake(place, f"must be a table, [secrets.{name}], with `env` and `hosts`")
    if unknown := [key for key in table if key not in _SECRET_KEYS]:
        raise _Mistake((*place, unknown[0]), _no_such_key(unknown[0], _SECRET_KEYS))
    if ("env" in table) == ("value" in table):
        raise _Mistake(place, "needs either `env`, the host's variable that holds it, or `value`")
    value = table["value"] if "value" in table else os.environ.get(str(table["env"]))
    if value is None:
        raise _Mistake((*place, "env"), "the host has no environment variable of that name")
    try:
        return Secret(value, table.get("hosts", ()), table.get("header", "Authorization"))
    except InvalidArgumentError as error:
        culprit = next((key for key in ("hosts", "header") if f"'s {key}" in str(error)), None)
        raise _Mistake((*place, culprit) if culprit else place, str(error)) from None


def _mistakes_in(error: ValidationError, known: Iterable[str]) -> Iterator[_Mistake]:
    for found in error.errors():
        problem = found["msg"].removeprefix("Value error, ").replace("valid tuple", "list")
        if found["type"] == "extra_forbidden":
            problem = _no_such_key(str(found["loc"][0]), known)
        # What concerns several keys starts with the name of one.
        yield _Mistake(found["loc"] or (problem.partition("=")[0],), problem)


def _no_such_key(key: str, known: Iterable[str]) -> str:
    if near := difflib.get_close_matches(key.lower(), list(known), 1):
        return f"there is no such key. Did you mean `{near[0]}`"
    return f"there is no such key here. There are {', '.join(known)}"


def _key(place: Place) -> str:
    return ".".join(part for part in place if isinstance(part, str))


def _line_of(place: Place, lines: list[str]) -> int:
    """tomllib gives no positions, so this finds the shortest start of the file that has it."""
    low, high = 1, len(lines)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if _has(place, lines[:middle]) else (middle + 1, high)
    return low if _has(place, lines) or len(place) == 1 else _line_of(place[:-1], lines)


def _has(place: Place, lines: list[str]) -> bool:
    for closing in ("", "\n]", "\n]}", "\n]]", '"""', "'''"):
        with suppress(ValueError, LookupError, TypeError):
            node: Any = tomllib.loads("\n".join(lines) + closing)
            for part in place:
                node = node[part]
            return True
    return False
