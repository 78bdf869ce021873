"""Reads a policy from TOML. Each mistake is reported with its key and its line."""

import codecs
import difflib
import os
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from agent_sandbox._errors import InvalidArgumentError, host_files
from agent_sandbox._policy.errors import FieldConflictError, InvalidSecretError
from agent_sandbox._policy.secrets import Secret

Model = TypeVar("Model", bound=BaseModel)
KeyPath = tuple[str | int, ...]
"""The keys and list indexes that lead to a value in the file."""

_VERSION = 1
_MAX_FILE_BYTES = 256 * 1024
_MAX_MISTAKES = 10
_SECRET_KEYS = ("env", "value", "hosts", "header")
_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_KEY_OR_TABLE = re.compile(r"\s*([\w.-]+)\s*[=:]|\s*\[([\w.-]+)")
# Text that is pasted from a page or a chat has these, and they look like spaces and quotes.
_LOOKALIKES = re.compile("[\u00a0\u2000-\u200b\u202f\u3000\u2018\u2019\u201c\u201d]")
# One of these usually completes a file that was cut in the middle of a list or a string.
_CLOSERS = ("", "\n]", "\n]}", "\n]]", '"""', "'''")


class _Mistake(Exception):
    def __init__(self, key_path: KeyPath, problem: str) -> None:
        self.key_path = key_path
        self.problem = problem

    def describe(self, lines: list[str]) -> str:
        number = _line_of(self.key_path, lines)
        key = ".".join(part for part in self.key_path if isinstance(part, str))
        return f"line {number}: {key}: {self.problem.rstrip('.')}."


def read_policy(model: type[Model], path: object) -> Model:
    """Read the file at `path` into an instance of `model`, which is `Policy` or a subclass."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InvalidArgumentError(f"A policy file must be a path, not {type(path).__name__}.")
    text = _read_text(Path(path).expanduser())
    fields = _parse(text, path)
    try:
        version = fields.pop("version", _VERSION)
        if type(version) not in (int, float):
            raise _Mistake(("version",), "must be a number, without quotes")
        if version != _VERSION:
            raise _Mistake(("version",), f"this release reads version {_VERSION}. Upgrade it")
        tables = fields.get("secrets")
        if isinstance(tables, dict):
            fields["secrets"] = {name: _secret(name, table) for name, table in tables.items()}
        return model.model_validate(fields)
    except _Mistake as mistake:
        mistakes = [mistake]
    except ValidationError as error:
        mistakes = list(_mistakes_in(error, model.model_fields))[:_MAX_MISTAKES]
    lines = text.split("\n")
    messages = [f"{path}, {mistake.describe(lines)}" for mistake in mistakes]
    raise InvalidArgumentError("\n".join(messages))


def _read_text(path: Path) -> str:
    with host_files(f"read the policy file {path}"), path.open("rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        max_kib = _MAX_FILE_BYTES // 1024
        raise InvalidArgumentError(f"{path} is over {max_kib} KiB, too large for a policy.")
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
        # Before Python 3.14, tomllib gives the position only in its message.
        problem, _, position = str(error).partition(" (at ")
    lines = text.rstrip("\n").split("\n")
    match = re.match(r"line (\d+), column (\d+)", position)
    number = int(match[1]) if match else len(lines)
    lookalike = match and _LOOKALIKES.match(text.split("\n")[number - 1], int(match[2]) - 1)
    if lookalike:
        problem = f"it has a {unicodedata.name(lookalike[0]).lower()}, in place of a plain one"
    # Only the key is quoted: the rest of the line may be a secret.
    key = _last_key(lines[:number])
    prefix = f"{key}: " if key else ""
    raise InvalidArgumentError(f"{path}, line {number}: {prefix}not valid TOML ({problem}).")


def _last_key(lines: list[str]) -> str | None:
    for line in reversed(lines):
        if match := _KEY_OR_TABLE.match(line):
            return match[1] or match[2]
    return None


def _secret(name: str, table: object) -> Secret:
    key_path = ("secrets", name)
    if not isinstance(table, dict):
        raise _Mistake(key_path, f"must be a table, [secrets.{name}], with `env` and `hosts`")
    for key in table:
        if key not in _SECRET_KEYS:
            raise _Mistake((*key_path, key), _no_such_key(key, _SECRET_KEYS))
    if ("env" in table) == ("value" in table):
        problem = "needs either `env`, the host's variable that holds it, or `value`"
        raise _Mistake(key_path, problem)
    value = table["value"] if "value" in table else os.environ.get(str(table["env"]))
    if value is None:
        raise _Mistake((*key_path, "env"), "the host has no environment variable of that name")
    try:
        return Secret(value, table.get("hosts", ()), table.get("header", "Authorization"))
    except InvalidSecretError as error:
        if error.argument == "value":  # It may have come from `env`, so the table is named.
            raise _Mistake(key_path, str(error)) from None
        raise _Mistake((*key_path, error.argument), str(error)) from None


def _mistakes_in(error: ValidationError, known: Iterable[str]) -> Iterator[_Mistake]:
    for detail in error.errors():
        key_path = detail["loc"]
        cause = detail.get("ctx", {}).get("error")
        if isinstance(cause, FieldConflictError):
            yield _Mistake((cause.field,), str(cause))
        elif isinstance(cause, ValueError):
            yield _Mistake(key_path, str(cause))
        elif detail["type"] == "extra_forbidden":
            yield _Mistake(key_path, _no_such_key(str(key_path[0]), known))
        elif detail["type"] == "tuple_type":  # TOML has no tuples.
            yield _Mistake(key_path, "Input should be a list")
        else:
            yield _Mistake(key_path, detail["msg"])


def _no_such_key(key: str, known: Iterable[str]) -> str:
    similar = difflib.get_close_matches(key.lower(), list(known), 1)
    if similar:
        return f"there is no such key. Did you mean `{similar[0]}`"
    return f"there is no such key here. There are {', '.join(known)}"


def _line_of(key_path: KeyPath, lines: list[str]) -> int:
    """Bisect for the shortest prefix of the file that has the key: tomllib gives no positions."""
    if len(key_path) > 1 and not _has_key(key_path, lines):
        return _line_of(key_path[:-1], lines)
    low = 1
    high = len(lines)
    while low < high:
        middle = (low + high) // 2
        if _has_key(key_path, lines[:middle]):
            high = middle
        else:
            low = middle + 1
    return low


def _has_key(key_path: KeyPath, lines: list[str]) -> bool:
    for closer in _CLOSERS:
        with suppress(ValueError, LookupError, TypeError):
            node: Any = tomllib.loads("\n".join(lines) + closer)
            for part in key_path:
                node = node[part]
            return True
    return False
