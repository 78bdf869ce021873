"""Checks what the application passes, so that a mistake is named before anything starts."""

import math
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._policy import Policy
from agent_sandbox._policy.secrets import looks_like_credential

T = TypeVar("T")
StrPath = str | os.PathLike[str]
Command = str | Sequence[StrPath]

# These are the lone surrogates, except those that Python uses for bytes that are not UTF-8.
_HALF_CHARACTER = re.compile("[\ud800-\udc7f\udd00-\udfff]")
_VARIABLE_NAME = re.compile(r"[^=\0]+")


def of_type(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise InvalidArgumentError(f"{name} must be {kind.__name__}, not {type(value).__name__}.")
    return value


def callback(name: str, value: T) -> T:
    if value is not None and not callable(value):
        raise InvalidArgumentError(f"{name} must be a function, not {type(value).__name__}.")
    return value


def seconds(value: object, default: float, name: str = "timeout") -> float:
    if value is None:
        return default
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InvalidArgumentError(f"{name} must be a positive number of seconds, not {value!r}.")
    return value


def path_text(name: str, value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise InvalidArgumentError(f"{name} must be a path, not {value!r}.")
    return _encodable(text)


def host_path(name: str, value: object) -> Path:
    return Path(path_text(name, value)).expanduser().absolute()


def guest_path(value: object) -> str:
    """Absolute and without `..`, so that the gate is shown the path that is used."""
    joined = posixpath.join("/workspace", path_text("path", value))
    return "/" + posixpath.normpath(joined).lstrip("/")


def content(name: str, value: object) -> bytes:
    if isinstance(value, str):
        return value.encode(errors="replace")
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    raise InvalidArgumentError(f"{name} must be str or bytes, not {type(value).__name__}.")


def environment(env: object, policy: Policy) -> dict[str, str]:
    if env is None:
        return {}
    if not isinstance(env, Mapping):
        raise InvalidArgumentError(f"env must map names to strings, not be {type(env).__name__}.")
    for name, value in env.items():
        if not isinstance(name, str) or not _VARIABLE_NAME.fullmatch(name):
            raise InvalidArgumentError(f"{name!r} cannot be the name of an environment variable.")
        if not isinstance(value, str) or "\0" in value:
            raise InvalidArgumentError(f"env[{name!r}] must be a string with no NUL in it.")
        if name in policy.secrets:
            raise InvalidArgumentError(f"{name} is set by both env and the policy's secrets.")
        if looks_like_credential(name, value, policy.secrets):
            raise InvalidArgumentError(
                f"env[{name!r}] looks like a credential, which the code could read and pass on. "
                f"Use Policy(secrets={{{name!r}: Secret(value, hosts=[...])}}), which keeps it out "
                "of the guest. If the code must really hold it, pass it as a file in `inputs`."
            )
    return {_encodable(name): _encodable(value) for name, value in env.items()}


def command(value: object) -> str | list[str]:
    words = value if isinstance(value, list | tuple) else [value]
    words = [os.fspath(word) if isinstance(word, os.PathLike) else word for word in words]
    if not words or not all(isinstance(word, str) and "\0" not in word for word in words):
        raise InvalidArgumentError(
            "command must be a string for bash, or a list of a program and its arguments, "
            f"with no NUL in it; not {value!r:.200}."
        )
    if isinstance(value, str):
        return _encodable(value)
    return [_encodable(str(word)) for word in words]


def _encodable(text: str) -> str:
    """A model's JSON may hold half of an emoji, which no byte string can."""
    return _HALF_CHARACTER.sub("\ufffd", text)


def port(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 < value < 65536:
        raise InvalidArgumentError(f"port must be a number from 1 to 65535, not {value!r}.")
    return value
