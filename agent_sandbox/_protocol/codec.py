"""Typed messages as JSON. A message is checked against its annotations as it is decoded.

Guests have only the standard library, which rules out pydantic and msgspec. Dataclasses check
nothing, and would add tens of milliseconds to the import.
"""

import json
import re
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    Self,
    TypeVar,
    Union,
    dataclass_transform,
    get_args,
    get_origin,
    is_typeddict,
)

# The parser recurses in C, and overflows the stack where the application has raised Python's limit.
MAX_NESTING = 32
# Each list or object is work for the garbage collector, while every other sandbox waits.
MAX_CONTAINERS = 8192
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))

M = TypeVar("M", bound="Message")
_Checker = Callable[[Any], Any]
_message_types: dict[str, type["Message"]] = {}


class ProtocolError(Exception):
    """The peer sent something that a correct peer never sends."""


class _WrongType(Exception):
    """A value is not of its field's type."""


class Bound:
    """A limit on a field's value, given in `Annotated`. `violation` describes a value past it."""

    def __init__(self, holds: Callable[[Any], object], violation: str) -> None:
        self.holds = holds
        self.violation = violation


def between(low: float, high: float, violation: str) -> Bound:
    return Bound(lambda number: low <= number <= high, violation)


def max_length(length: int, violation: str) -> Bound:
    return Bound(lambda value: len(value) <= length, violation)


def matching(pattern: str, violation: str) -> Bound:
    return Bound(re.compile(pattern, re.ASCII).fullmatch, violation)


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Message:
    """Subclasses declare their fields as a dataclass does. The class's name goes on the wire."""

    _checkers: ClassVar[dict[str, _Checker]] = {}
    _defaults: ClassVar[dict[str, object]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if _message_types.setdefault(cls.__name__, cls) is not cls:
            raise TypeError(f"Two messages are named {cls.__name__}.")
        cls._checkers = dict(cls._checkers)
        for name, annotation in cls.__annotations__.items():
            origin: object = get_origin(annotation)
            if origin is not ClassVar:
                cls._checkers[name] = _checker_for(annotation)
        cls._defaults = {name: getattr(cls, name) for name in cls._checkers if hasattr(cls, name)}

    def __init__(self, **fields: object) -> None:
        self.__dict__.update(fields)

    def replace(self, **changes: object) -> Self:
        return type(self)(**self.__dict__ | changes)

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return False
        return all(getattr(self, name) == getattr(other, name) for name in self._checkers)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._checkers)
        return f"{type(self).__name__}({fields})"


def _as_json_object(message: Message) -> dict[str, object]:
    """A field that has its default value is not sent."""
    fields = {"type": type(message).__name__, **message.__dict__}
    for name, default in message._defaults.items():
        if name in fields and fields[name] is default:
            del fields[name]
    return fields


_encoder = json.JSONEncoder(default=_as_json_object, separators=(",", ":"), check_circular=False)


def encode_message(message: Message) -> bytes:
    return _encoder.encode(_as_json_object(message)).encode()


def decode_message(payload: bytes, expected: type[M]) -> M:
    """Decode a message of the `expected` class or of a subclass, or raise ProtocolError."""
    if payload.count(b"[") + payload.count(b"{") > MAX_NESTING:
        _check_structure(payload)
    try:
        fields = json.loads(payload.decode())
    except ValueError:
        raise ProtocolError("a message that is not JSON") from None
    if not isinstance(fields, dict):
        raise ProtocolError("a message that is not a JSON object")
    return _build(fields, expected)


def validator_for(annotation: Any) -> Callable[[object], Any]:
    """Make a function that returns a parsed JSON value as that type, or raises ProtocolError."""
    check = _checker_for(annotation)

    def validate(value: object) -> Any:
        try:
            return check(value)
        except _WrongType:
            raise ProtocolError("a message of an unexpected type") from None

    return validate


def _build(fields: dict[str, object], expected: type[M]) -> M:
    type_name = fields.pop("type", None)
    message_type = _message_types.get(type_name) if isinstance(type_name, str) else None
    if message_type is None or not issubclass(message_type, expected):
        raise ProtocolError("a message of an unexpected type")
    if not fields.keys() <= message_type._checkers.keys():
        raise ProtocolError("a message with an unknown field")
    for name, check in message_type._checkers.items():
        try:
            if name in fields:
                fields[name] = check(fields[name])
            elif name not in message_type._defaults:
                raise _WrongType
        except _WrongType:
            raise ProtocolError(f"a message without a proper {name!r}") from None
    return message_type(**fields)


def _check_structure(text: bytes) -> None:
    without_escapes = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = b"".join(without_escapes.split(b'"')[::2])
    brackets = outside_strings.translate(None, _NOT_BRACKETS)
    steps = (1 if bracket in b"[{" else -1 for bracket in brackets[: 2 * MAX_CONTAINERS])
    if max(accumulate(steps), default=0) > MAX_NESTING:
        raise ProtocolError("a message that is nested too deeply")
    if len(brackets) > 2 * MAX_CONTAINERS:
        raise ProtocolError("a message with too many lists and objects")


def _checker_for(annotation: Any) -> _Checker:
    """A function that returns a JSON value as that type, or raises."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return _bounded(_checker_for(arguments[0]), arguments[1:])
    if origin in (Union, UnionType):
        return _one_of([_checker_for(argument) for argument in arguments])
    if origin is Literal:
        return _literal(arguments)
    if origin is list:
        return _list_of(_checker_for(arguments[0]))
    if origin is tuple:
        return _tuple_of([_checker_for(argument) for argument in arguments])
    if origin is dict:
        return _dict_of(_checker_for(arguments[1]))
    if annotation is float:
        return _exactly(int, float)
    if annotation in (NoneType, bool, int, str):
        return _exactly(annotation)
    if is_typeddict(annotation):
        return _typed_dict(annotation)
    if issubclass(annotation, Message):
        return lambda value: _build(_check_dict(value), annotation)
    raise TypeError(f"A message cannot hold {annotation}.")


@cache
def _exactly(*types: type) -> _Checker:
    """Unlike `isinstance`, this does not take True for an int."""

    def check(value: object) -> object:
        if type(value) not in types:
            raise _WrongType
        return value

    return check


_check_list = _exactly(list)
_check_dict = _exactly(dict)


def _bounded(check_type: _Checker, bounds: tuple[Bound, ...]) -> _Checker:
    def check(value: object) -> object:
        value = check_type(value)
        for bound in bounds:
            if not bound.holds(value):
                raise ProtocolError(bound.violation)
        return value

    return check


def _one_of(alternatives: list[_Checker]) -> _Checker:
    def check(value: object) -> object:
        for alternative in alternatives:
            try:
                return alternative(value)
            except _WrongType:
                continue
        raise _WrongType

    return check


def _literal(choices: tuple[str, ...]) -> _Checker:
    def check(value: object) -> object:
        if value not in choices:
            raise _WrongType
        return value

    return check


def _list_of(check_item: _Checker) -> _Checker:
    return lambda value: [check_item(item) for item in _check_list(value)]


def _dict_of(check_item: _Checker) -> _Checker:
    return lambda value: {key: check_item(item) for key, item in _check_dict(value).items()}


def _typed_dict(annotation: Any) -> _Checker:
    checkers = {name: _checker_for(hint) for name, hint in annotation.__annotations__.items()}
    required = annotation.__required_keys__

    def check(value: object) -> object:
        fields = _check_dict(value)
        if not required <= fields.keys() <= checkers.keys():
            raise _WrongType
        return {name: checkers[name](item) for name, item in fields.items()}

    return check


def _tuple_of(item_checkers: list[_Checker]) -> _Checker:
    def check(value: object) -> tuple[object, ...]:
        items = _check_list(value)
        if len(items) != len(item_checkers):
            raise _WrongType
        pairs = zip(item_checkers, items, strict=True)
        return tuple([check_item(item) for check_item, item in pairs])

    return check
