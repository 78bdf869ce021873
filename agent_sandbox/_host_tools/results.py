"""Writes a tool's result for the guest, as a pickle of plain data.

Only the guest ever unpickles. None of the application's classes is named, and no attribute of
theirs is sent that is not a declared field.
"""

import dataclasses
import datetime
import decimal
import enum
import io
import pickle
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from typing import Any

import pydantic_core
from pydantic import BaseModel

from agent_sandbox._errors import ToolError
from agent_sandbox._protocol.messages import MIB

_PROTOCOL = 5
_Reduced = tuple[Callable[..., object], tuple[object, ...]]


def _stand_in(name: str) -> Callable[..., object]:
    """A pickle refers to this by its name. The guest's client has the real function."""

    def function(*_: object) -> object:
        raise AssertionError("The host never unpickles.")

    function.__name__ = function.__qualname__ = name
    return function


same = _stand_in("same")
array = _stand_in("array")
column = _stand_in("column")
zoned_column = _stand_in("zoned_column")
categorical = _stand_in("categorical")
index = _stand_in("index")
series = _stand_in("series")
frame = _stand_in("frame")

_PLAIN_CLASSES = (
    datetime.date,
    datetime.datetime,
    datetime.time,
    datetime.timedelta,
    datetime.timezone,
    decimal.Decimal,
    complex,
)
_STAND_INS = (same, array, column, zoned_column, categorical, index, series, frame)
_NAMEABLE = set(map(id, (*_PLAIN_CLASSES, *_STAND_INS, range)))


def encode(result: object, max_bytes: int) -> bytes:
    """Raises ToolError."""
    buffer = _BoundedBuffer(max_bytes)
    try:
        _Pickler(buffer, _PROTOCOL).dump(result)
    except RecursionError:
        raise ToolError("it ran, but its result is nested too deeply") from None
    return buffer.getvalue()


class _BoundedBuffer(io.BytesIO):
    def __init__(self, max_bytes: int) -> None:
        super().__init__()
        self._max_bytes = max_bytes

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._max_bytes:
            raise ToolError(
                f"it ran, but its result is over {self._max_bytes // MIB} MiB, which is half of "
                "the sandbox's memory. Ask for less at once"
            )
        return super().write(data)


@dataclasses.dataclass
class _Built:
    """What a function of the guest's makes of these arguments."""

    function: Callable[..., object]
    arguments: tuple[object, ...]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """This is called for all but the built-in scalars and containers."""
        if id(value) in _NAMEABLE:
            return NotImplemented
        if isinstance(value, _Built):
            return value.function, value.arguments
        if type(value) in _PLAIN_CLASSES and not _has_named_zone(value):
            return NotImplemented
        if isinstance(value, Iterator):
            # Each item is appended as it comes, so the bound on size also ends an endless one.
            return same, ([],), None, value
        return _of_pandas(value) or _of_numpy(value) or (same, (_plain(value),))


def _plain(value: Any) -> object:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, datetime.datetime):
        return datetime.datetime.fromisoformat(value.isoformat())
    if isinstance(value, datetime.time):
        return datetime.time.fromisoformat(value.isoformat())
    if isinstance(value, BaseModel):
        return value.model_dump()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, str):
        return "".join(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, Mapping) or _is_row_of_sqlite(value):
        return dict(value)
    if isinstance(value, Collection):
        return _container_for(value)(value)
    try:
        return pydantic_core.to_jsonable_python(value)
    except pydantic_core.PydanticSerializationError:
        name = type(value).__name__
        raise ToolError(f"it ran, but returned a {name}, which cannot enter a sandbox") from None


def _container_for(value: Collection[object]) -> Callable[[Any], object]:
    if isinstance(value, tuple):
        return tuple
    return set if isinstance(value, Set) else list


def _has_named_zone(value: object) -> bool:
    """A guest may lack the database of time zones, so it gets the offset."""
    zone = getattr(value, "tzinfo", None)
    return zone is not None and type(zone) is not datetime.timezone


def _is_row_of_sqlite(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("sqlite3"), "Row", None)


def _of_numpy(value: Any) -> _Reduced | None:
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, numpy.generic | numpy.ndarray):
        return None
    if isinstance(value, numpy.generic):
        # In nanoseconds, a time would become a bare number.
        is_time = value.dtype.kind in "mM"
        return same, ((value.astype(f"{value.dtype.kind}8[us]") if is_time else value).item(),)
    if value.dtype.kind not in "biufcmMSU" or isinstance(value, numpy.ma.MaskedArray):
        return array, ("object", value.shape, value.ravel().tolist())
    content = numpy.ascontiguousarray(value).reshape(-1).view("uint8")
    return array, (value.dtype.str, value.shape, pickle.PickleBuffer(content))


def _of_pandas(value: Any) -> _Reduced | None:
    pandas = sys.modules.get("pandas")
    if pandas is None:
        return None
    if value is pandas.NA or value is pandas.NaT:
        return same, (None,)
    if isinstance(value, pandas.Timedelta):
        return same, (value.to_pytimedelta(),)
    if isinstance(value, pandas.Period | pandas.Interval):
        return same, (str(value),)
    if isinstance(value, pandas.DataFrame):
        columns = [_column(pandas, values) for _, values in value.items()]
        return frame, (columns, value.columns, value.index)
    if isinstance(value, pandas.Series):
        return series, (_column(pandas, value), value.index, value.name)
    if isinstance(value, pandas.RangeIndex):
        return index, ([_Built(range, (value.start, value.stop, value.step))], [value.name])
    if isinstance(value, pandas.Index):
        levels = [_column(pandas, value.get_level_values(n)) for n in range(value.nlevels)]
        return index, (levels, list(value.names))
    return None


def _column(pandas: Any, values: Any) -> object:
    dtype = values.dtype
    content = values.array
    if isinstance(dtype, pandas.CategoricalDtype):
        return _Built(categorical, (content.codes, dtype.categories, dtype.ordered))
    if isinstance(dtype, pandas.DatetimeTZDtype):
        return _Built(zoned_column, (content.tz_convert(None).to_numpy(), str(dtype.tz)))
    if isinstance(dtype, pandas.api.extensions.ExtensionDtype):
        return _Built(column, (str(dtype), content.to_numpy(object, na_value=None).tolist()))
    return values.to_numpy()
