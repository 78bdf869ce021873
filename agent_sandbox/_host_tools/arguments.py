"""Reads the arguments that a guest sent, which are hostile, and gives each its parameter's name."""

import base64
import binascii
import copy
import dataclasses
from typing import Any

import pydantic_core
from pydantic import BaseModel, RootModel

from agent_sandbox._errors import ToolError
from agent_sandbox._host_tools.definition import Arguments, HostTool, python_name

# A value takes some 30 times its JSON's size in memory, so its size alone is no bound.
MAX_VALUES = 200_000
MAX_NESTING = 32
_BYTES_TAG = "\0bytes"


def parse(tool: HostTool, encoded: bytes) -> Arguments:
    """Raises ToolError."""
    if len(encoded) > MAX_VALUES and _has_too_many_values(encoded):
        raise ToolError(f"it takes at most {MAX_VALUES:,} values at once. Send them in parts")
    try:
        decoded = _with_bytes(pydantic_core.from_json(encoded, cache_strings=False), 0)
    except ValueError as error:
        raise ToolError(f"its arguments are not valid JSON: {error}") from None
    match decoded:
        case [list(positional), dict(keywords)]:
            return _bind(tool, positional, keywords)
    raise ToolError("its arguments are not a list and an object")


def as_data(value: Any) -> Any:
    """A copy with each record as a dict. A model's own dump may leave out or rewrite fields."""
    if isinstance(value, RootModel):
        return as_data(value.root)
    if isinstance(value, BaseModel):
        return {name: as_data(item) for name, item in value}
    if isinstance(value, dict):
        return {name: as_data(item) for name, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: as_data(getattr(value, f.name, None)) for f in dataclasses.fields(value)}
    if isinstance(value, list):
        return list(map(as_data, value))
    if isinstance(value, tuple):
        return tuple(map(as_data, value))
    return copy.deepcopy(value)


def _has_too_many_values(encoded: bytes) -> bool:
    without_escapes = encoded.replace(b"\\\\", b"").replace(b'\\"', b"")
    # A value in an object has up to four quotes.
    if without_escapes.count(b'"') > 4 * MAX_VALUES:
        return True
    outside_strings = b"".join(without_escapes.split(b'"')[::2])
    return sum(map(outside_strings.count, (b",", b"[", b"{"))) > MAX_VALUES


def _with_bytes(value: Any, depth: int) -> Any:
    if depth > MAX_NESTING:
        raise ToolError("its arguments are nested too deeply")
    if isinstance(value, list):
        return [_with_bytes(item, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {_BYTES_TAG} and isinstance(value[_BYTES_TAG], str):
        try:
            return base64.b64decode(value[_BYTES_TAG], validate=True)
        except binascii.Error:
            raise ToolError("its arguments have bytes that are not valid") from None
    return {key: _with_bytes(item, depth + 1) for key, item in value.items()}


def _bind(tool: HostTool, positional: list[Any], keywords: dict[str, Any]) -> Arguments:
    arguments: Arguments = {}
    rest = positional[::-1]
    for parameter in tool.parameters:
        if rest and parameter.is_variadic:
            arguments[parameter.name] = rest[::-1]
            rest = []
        elif rest:
            arguments[parameter.name] = rest.pop()
    if rest:
        raise ToolError(f"it takes at most {len(tool.parameters)} positional arguments")
    for keyword, value in keywords.items():
        name = _parameter_named(tool, keyword)
        if name in arguments:
            raise ToolError(f"it got two values for {name[:100]!r}")
        arguments[name] = value
    missing = [p.name for p in tool.parameters if p.is_required and p.name not in arguments]
    if missing:
        raise ToolError(f"it needs {', '.join(map(python_name, missing))}")
    return arguments


def _parameter_named(tool: HostTool, keyword: str) -> str:
    names = [parameter.name for parameter in tool.parameters]
    if keyword in names:
        return keyword
    for name in names:
        if python_name(name) == keyword:
            return name
    if not tool.takes_other_keywords:
        raise ToolError(f"it takes no argument {keyword[:100]!r}")
    return keyword
