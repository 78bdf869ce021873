"""Writes types as a model reads them best: in Python, with each record as a dict of its fields."""

import dataclasses
import enum
import json
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterable, Iterator, Mapping
from pathlib import PurePath
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)
from uuid import UUID

from pydantic import BaseModel, RootModel

from agent_sandbox._host_tools.definition import Parameter

# This also ends a type that contains itself.
_MAX_DEPTH = 4
_MAX_DEFAULT_LENGTH = 40
_JSON_TYPES = {
    "string": "str",
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "null": "None",
    "array": "list",
    "object": "dict",
}


def name_of_annotation(annotation: Any, depth: int = 0) -> str:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return name_of_annotation(arguments[0], depth)
    if origin is Literal:
        return _one_of(map(repr, arguments))
    if origin in (Union, UnionType):
        return _one_of(name_of_annotation(argument, depth) for argument in arguments)
    if origin in (Iterator, Generator, AsyncIterator, AsyncGenerator):
        return f"list[{name_of_annotation(arguments[0], depth + 1)}]" if arguments else "list"
    if origin is not None:
        inside = ", ".join(name_of_annotation(argument, depth + 1) for argument in arguments)
        return f"{name_of_annotation(origin)}[{inside}]" if inside else name_of_annotation(origin)
    if annotation in (None, NoneType, ...):
        return "..." if annotation is ... else "None"
    if isinstance(annotation, type):
        return _name_of_class(annotation, depth)
    return getattr(annotation, "__name__", "Any")


def parameters_of(schema: Mapping[str, Any]) -> tuple[Parameter, ...]:
    """Those of an object's JSON Schema, with the required ones first."""
    required = schema.get("required", ())
    parameters = []
    for name, given in schema.get("properties", {}).items():
        field = given if isinstance(given, Mapping) else {}
        kind = name_of_schema(field, schema)
        parameters.append(
            Parameter(
                name,
                type="" if kind == "Any" else kind,
                is_required=name in required,
                default=default_text(field["default"]) if "default" in field else "",
                description=field.get("description", ""),
            )
        )
    return tuple(sorted(parameters, key=lambda parameter: not parameter.is_required))


def name_of_schema(schema: object, root: Mapping[str, Any], depth: int = 0) -> str:
    if not isinstance(schema, Mapping) or depth > 3 * _MAX_DEPTH:
        return "Any"
    if "$ref" in schema:
        return name_of_schema(_referred(schema["$ref"], root), root, depth + 1)
    if "const" in schema or "enum" in schema:
        return _one_of(map(repr, schema.get("enum") or [schema.get("const")]))
    if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return _one_of(name_of_schema(choice, root, depth + 1) for choice in choices)
    kind = schema.get("type")
    if isinstance(kind, list):
        return _one_of(name_of_schema({**schema, "type": each}, root, depth) for each in kind)
    if kind == "array" and "items" in schema and depth < _MAX_DEPTH:
        return f"list[{name_of_schema(schema['items'], root, depth + 1)}]"
    if schema.get("properties") and depth < _MAX_DEPTH:
        fields = schema["properties"].items()
        return _record({name: name_of_schema(field, root, depth + 1) for name, field in fields})
    if schema.get("format") == "binary":
        return "bytes"
    return _JSON_TYPES.get(str(kind), "Any")


def default_text(value: object) -> str:
    """Any but a short and plain value is left out, since its repr may show the host's objects."""
    if isinstance(value, enum.Enum):
        value = value.value
    is_plain = value is None or type(value) in (bool, int, float, str)
    return repr(value) if is_plain and len(repr(value)) <= _MAX_DEFAULT_LENGTH else ""


def _name_of_class(kind: type, depth: int) -> str:
    if issubclass(kind, enum.Enum):
        return _one_of(repr(member.value) for member in kind)
    if issubclass(kind, PurePath | UUID):
        return "str"
    if issubclass(kind, RootModel):
        root = kind.model_fields["root"].annotation
        return name_of_annotation(root, depth + 1) if depth < _MAX_DEPTH else "Any"
    if issubclass(kind, BaseModel):
        fields = {name: field.annotation for name, field in kind.model_fields.items()}
    elif dataclasses.is_dataclass(kind) or issubclass(kind, dict):
        try:
            fields = get_type_hints(kind)
        except NameError:
            fields = {}
    else:
        return "tuple" if issubclass(kind, tuple) else kind.__name__
    if not fields or depth >= _MAX_DEPTH:
        return "dict"
    return _record({name: name_of_annotation(field, depth + 1) for name, field in fields.items()})


def _referred(reference: object, root: Mapping[str, Any]) -> object:
    place: object = root
    for name in str(reference).split("/")[1:]:
        place = place.get(name) if isinstance(place, Mapping) else None
    return place


def _record(fields: Mapping[str, str]) -> str:
    pairs = (f"{json.dumps(name, ensure_ascii=False)}: {kind}" for name, kind in fields.items())
    return f"{{{', '.join(pairs)}}}"


def _one_of(names: Iterable[str]) -> str:
    return " | ".join(dict.fromkeys(names))
