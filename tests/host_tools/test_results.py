"""What a tool returns arrives as plain data. Most of this unpickles as a guest does, on the host."""

import collections
import dataclasses
import datetime as dt
import enum
import importlib.util
import io
import itertools
import json
import sqlite3
import sys
import uuid
import zoneinfo
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel, SecretStr

from agent_sandbox import Image, ToolError
from agent_sandbox._host_tools.results import encode
from runtime.drivers import host_tools_socket


@pytest.fixture
def arrives(tmp_path, monkeypatch):
    definitions = tmp_path / "definitions.json"
    definitions.write_text("[]")
    monkeypatch.setattr(host_tools_socket, "DEFINITIONS", str(definitions))
    monkeypatch.setitem(sys.modules, "host_tools_socket", host_tools_socket)
    path = Path(host_tools_socket.__file__).with_name("host_tools_client.py")
    spec = importlib.util.spec_from_file_location("host_tools", path)
    guest = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(guest)
    return lambda value: guest._Unpickler(io.BytesIO(encode(value, 2**20))).load()


class Colour(enum.StrEnum):
    RED = "red"


class Order(BaseModel):
    day: dt.date
    total: Decimal
    token: SecretStr
    colour: Colour


@dataclasses.dataclass
class Box:
    order: Order

    def __post_init__(self):
        self.connection = "private"


def test_records_arrive_as_dicts_of_their_declared_fields(arrives):
    order = Order(day="2026-01-02", total="1.10", token="hidden", colour="red")
    fields = {
        "day": dt.date(2026, 1, 2),
        "total": Decimal("1.10"),
        "token": "*" * 10,
        "colour": "red",
    }
    assert repr(arrives([Box(order)])) == repr([{"order": fields}])


def sqlite_row():
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    return database.execute("select 1 as a").fetchone()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({1: (b"\xff", None, 10**30), "\0bytes": "\ud800"}, None),
        (collections.Counter("aa"), {"a": 2}),
        (collections.namedtuple("Point", "x")(1), (1,)),
        ({"a": 1}.keys(), {"a"}),
        (iter([1, 2]), [1, 2]),
        (iter([(b"\xff", Decimal(1)), sqlite_row()]), [(b"\xff", Decimal(1)), {"a": 1}]),
        (uuid.UUID(int=0), "00000000-0000-0000-0000-000000000000"),
        (Path("/a"), "/a"),
        (sqlite_row(), {"a": 1}),
        (np.float64(1.5), 1.5),
        (np.datetime64("2026-01-02T03:04:05", "ns"), dt.datetime(2026, 1, 2, 3, 4, 5)),
        (pd.Timestamp("2026-01-02"), dt.datetime(2026, 1, 2)),
        ([pd.NA, pd.NaT], [None, None]),
        (
            dt.datetime(2026, 7, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
            dt.datetime(2026, 7, 1, tzinfo=dt.timezone(dt.timedelta(hours=2))),
        ),
    ],
)
def test_values_arrive_as_built_in_types(arrives, value, expected):
    assert repr(arrives(value)) == repr(value if expected is None else expected)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6).reshape(2, 3).T,
        np.empty((0, 2)),
        np.array(["a", "bc"]),
        np.array([[1, 2], "a", None], dtype=object),
        np.array(["2026-01-02"], dtype="datetime64[s]"),
        np.broadcast_to(np.float32(1), (2, 2)),
    ],
)
def test_arrays_keep_their_shape_and_type_and_can_be_changed(arrives, array):
    copy = arrives(array)
    assert (copy.dtype, copy.shape, copy.tolist()) == (array.dtype, array.shape, array.tolist())
    assert copy.flags.writeable


TABLE = pd.DataFrame(
    {
        "number": [1.5, np.nan, 3.0],
        "text": ["a", None, "é"],
        "maybe": pd.array([1, None, 3], dtype="Int64"),
        "kind": pd.Categorical(["x", "y", None], ordered=True),
        "when": pd.to_datetime(["2026-01-02", None, "2026-07-01"]),
        "zoned": pd.to_datetime(["2026-01-02", None, "2026-07-01"]).tz_localize("Europe/Paris"),
        "money": [Decimal("1.10"), None, Decimal(2)],
        "month": pd.period_range("2026-01", periods=3, freq="M"),
    }
)


@pytest.mark.parametrize(
    "frame",
    [
        TABLE,
        TABLE.iloc[:0],
        TABLE.set_index(["text", "when"]),
        TABLE[["number", "number"]].iloc[::-2],
        TABLE.groupby("text").agg({"number": ["sum", "max"]}),
        pd.DataFrame(),
    ],
)
def test_frames_arrive_whole(arrives, frame):
    pd.testing.assert_frame_equal(arrives(frame), frame)


def test_a_series_arrives_whole(arrives):
    series = TABLE.set_index("text")["maybe"]
    pd.testing.assert_series_equal(arrives(series), series)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (object(), "returned a object"),
        ([json.dumps], "returned a function"),
        (Box, "returned a type"),
        (bytes(2**21), "over 1 MiB"),
        (map(bytes, itertools.repeat(1000)), "over 1 MiB"),
    ],
    ids=["object", "function", "class", "large", "endless"],
)
def test_what_cannot_enter_is_an_error(arrives, value, words):
    with pytest.raises(ToolError, match=words):
        arrives(value)


@pytest.mark.slow
def test_a_guest_builds_the_frame_with_its_own_pandas_or_says_that_it_has_none(make_sandbox):
    def table() -> pd.DataFrame:
        return TABLE

    code = "df = table(); df.loc[0, 'number'] = 2; print(df.number.sum(), df.maybe.dtype, df.shape)"
    assert make_sandbox(tools=[table], image=Image()).run_code(code).stdout == "5.0 Int64 (3, 8)\n"
    bare = make_sandbox(tools=[table])
    assert "needs numpy, which is not here" in bare.run_code("table()").error.message
    assert bare.run_code("table()").error.name == "ToolError"
