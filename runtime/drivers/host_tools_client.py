"""Makes the functions of `host_tools`, and passes their calls to the guest program.

Both files are copied to a folder on PYTHONPATH, where any Python from 3.9 on may import them.
"""

from __future__ import annotations

import base64
import datetime
import decimal
import inspect
import json
import os
import pickle
import resource
import socket
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .host_tools_socket import DEFINITIONS, REPLY, REQUEST, SOCKET
else:
    from host_tools_socket import DEFINITIONS, REPLY, REQUEST, SOCKET

_BYTES_TAG = "\0bytes"
_HOST_MODULE = "agent_sandbox._host_tools.results"

_functions: dict[str, Callable[..., Any]] = {}
_idle_connections: list[_Connection] = []


class ToolError(Exception):
    """A tool's call failed: for its arguments, its own exception, a denial or a time-out."""

    __module__ = "host_tools"


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return ["ToolError", *_functions]
    if name not in _functions:
        raise AttributeError(f"There is no tool {name!r}.")
    return _functions[name]


def __dir__() -> list[str]:
    return ["ToolError", *_functions]


def _load(namespace: dict[str, Any]) -> None:
    """Define the tools here and in `namespace`. A name that the code has taken stays the code's."""
    with open(DEFINITIONS, "rb") as file:
        definitions = json.load(file)
    for name, function in _functions.items():
        if namespace.get(name) is function:
            del namespace[name]
    _functions.clear()
    for name, parameters, doc in definitions:
        _functions[name] = _function(name, parameters, doc)
        namespace.setdefault(name, _functions[name])
    namespace.setdefault("ToolError", ToolError)


def _function(name: str, parameters: list[str], doc: str) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        return _call(name, args, kwargs)

    function.__name__ = function.__qualname__ = name
    function.__module__ = "host_tools"
    function.__doc__ = doc
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(each, kind) for each in parameters])
    vars(function)["__signature__"] = signature
    return function


def _call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        arguments = _encode_json([args, kwargs]).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise ToolError(f"{name}: its arguments must be JSON values or bytes: {error}") from None
    connection = _take_connection()
    try:
        has_failed, reply = _exchange(connection, name.encode(), arguments)
    except BaseException:
        # Its reply may yet arrive, and must not be taken for the next one.
        connection.close()
        raise
    _idle_connections.append(connection)
    if has_failed:
        raise ToolError(reply)
    return reply


def _exchange(connection: _Connection, name: bytes, arguments: bytes) -> tuple[bool, Any]:
    mark = max(resource.getrlimit(resource.RLIMIT_RSS)[0], 0)
    connection.socket.sendall(REQUEST.pack(mark, len(name), len(arguments)) + name + arguments)
    replies = connection.replies
    has_failed, size = REPLY.unpack(replies.read(REPLY.size))
    if has_failed:
        return True, replies.read(size).decode()
    try:
        return False, _Unpickler(replies).load()
    except (EOFError, pickle.UnpicklingError):
        raise ToolError("The call ended before the tool's result had arrived.") from None


def _take_connection() -> _Connection:
    """Each call under way has a connection to itself, so threads call in parallel."""
    try:
        return _idle_connections.pop()
    except IndexError:
        return _Connection()


class _Connection:
    def __init__(self) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(None)
        self.socket.connect(SOCKET)
        self.replies = self.socket.makefile("rb")

    def close(self) -> None:
        self.replies.close()
        self.socket.close()


def _as_json(value: Any) -> object:
    if isinstance(value, (bytes, bytearray, memoryview)):
        return {_BYTES_TAG: base64.b64encode(value).decode()}
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, (decimal.Decimal, os.PathLike)):
        return str(value)
    if isinstance(value, (set, frozenset, range)):
        return list(value)
    if hasattr(value, "tolist"):  # These are numpy's numbers and arrays, and pandas' series.
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is neither")


_encode_json = json.JSONEncoder(default=_as_json, separators=(",", ":")).encode


class _Unpickler(pickle.Unpickler):
    """The host names its own stand-ins for numpy and pandas, whose releases may differ here."""

    def find_class(self, module: str, name: str) -> Any:
        return _BUILDERS[name] if module == _HOST_MODULE else super().find_class(module, name)


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise ToolError(f"The tool ran, but its result needs {name}, which is not here.") from None


def _array(dtype: str, shape: tuple[int, ...], content: Any) -> Any:
    numpy = _library("numpy")
    if isinstance(content, list):
        return numpy.fromiter(content, object, len(content)).reshape(shape)
    array = numpy.frombuffer(content, dtype).reshape(shape)
    return array if array.flags.writeable else array.copy()


def _column(dtype: str, values: Any) -> Any:
    pandas = _library("pandas")
    try:
        return pandas.array(values, dtype=dtype)
    except (TypeError, ValueError, ImportError):
        return _array("object", (len(values),), values)


def _zoned_column(in_utc: Any, zone: str) -> Any:
    column = _library("pandas").DatetimeIndex(in_utc, tz="UTC")
    try:
        return column.tz_convert(zone).array
    except (KeyError, ImportError):  # An image may lack the database of time zones.
        return column.array


def _categorical(codes: Any, categories: Any, ordered: bool) -> Any:
    return _library("pandas").Categorical.from_codes(codes, categories, ordered)


def _index(levels: list[Any], names: list[Any]) -> Any:
    pandas = _library("pandas")
    if len(levels) > 1:
        return pandas.MultiIndex.from_arrays(levels, names=names)
    return pandas.Index(levels[0], name=names[0], tupleize_cols=False)


def _series(values: Any, index: Any, name: Any) -> Any:
    return _library("pandas").Series(values, index, name=name, copy=False)


def _frame(columns: list[Any], labels: Any, index: Any) -> Any:
    frame = _library("pandas").DataFrame(dict(enumerate(columns)), index, copy=False)
    frame.columns = labels
    return frame


_BUILDERS: dict[str, Callable[..., Any]] = {
    "same": lambda value: value,
    "array": _array,
    "column": _column,
    "zoned_column": _zoned_column,
    "categorical": _categorical,
    "index": _index,
    "series": _series,
    "frame": _frame,
}

# A child must not read the replies to its parent's calls.
os.register_at_fork(after_in_child=_idle_connections.clear)
_load({})
