"""What a model reads of host tools, and of what a scope adds or hides."""

import dataclasses
import datetime
import enum
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel

from agent_sandbox import Policy, count_tokens, scope
from agent_sandbox._agents.tool import CodeTool
from agent_sandbox._host_tools.type_names import parameters_of

INPUTS = {"public.csv": b"", "salaries.csv": b""}


class State(enum.Enum):
    OPEN = "open"
    PAID = "paid"


@dataclasses.dataclass
class Line:
    price: Decimal


class Order(BaseModel):
    day: datetime.date
    lines: list[Line]


def orders(state: State | None = None, sort: Literal["day"] = "day", client=State) -> list[Order]:
    """Find orders. The newest come first."""


def numbered(number):
    def tool(query: str, limit: int = 10) -> list[str]:
        pass

    tool.__name__ = f"search_archive_{number}"
    tool.__doc__ = "Search one archive. " + "It has many documents. " * 20
    return tool


def test_it_shows_signatures_with_the_types_that_the_code_gets():
    text = CodeTool(tools=[orders], instructions="Prices are in euros.").description
    assert (
        "orders(state: 'open' | 'paid' | None = None, sort: 'day' = 'day', client = ...) -> "
        'list[{"day": date, "lines": list[{"price": Decimal}]}]\n    Find orders.'
    ) in text
    assert text.endswith("Prices are in euros.")


def test_a_json_schema_is_shown_the_same_way():
    schema = {
        "properties": {
            "n": {"type": ["integer", "null"], "default": 1},
            "from": {"$ref": "#/$defs/N"},
        },
        "required": ["from"],
        "$defs": {"N": {"type": "array", "items": {"$ref": "#/$defs/N"}}},
    }
    first, second = parameters_of(schema)
    assert (first.name, first.type) == ("from", "list[list[list]]")
    assert (second.type, second.default) == ("int | None", "1")


@pytest.mark.parametrize(
    ("count", "shown", "left_out"),
    [
        (2, "many documents", "help("),
        (30, "-> list[str]  # Search one archive", "many documents"),
        (150, "search_archive_149", "query"),
        (2000, "more in `dir(", "search_archive_1999"),
    ],
)
def test_many_tools_get_fewer_words_each(count, shown, left_out):
    text = CodeTool(tools=map(numbered, range(count))).description
    assert shown in text
    assert left_out not in text
    assert count_tokens(text) < 1500


@pytest.mark.parametrize("given", [None, "Runs code."])
def test_inside_a_scope_it_has_what_that_adds_and_nothing_that_it_hides(given):
    tool = CodeTool(
        Policy(network=["a.com", "b.com"]), inputs=INPUTS, tools=[orders], description=given
    )
    policy = Policy(visible_inputs=["p*"], network=["a.com"], allow_tools=["search_archive_1"])
    with scope(policy=policy, inputs={"photo.png": b"", "secret.txt": b""}, tools=[numbered(1)]):
        text = tool.descriptions.here()
    for word in ("public.csv", "photo.png", "a.com", "search_archive_1("):
        assert word in text
    for word in ("salaries", "secret", "b.com", "orders"):
        assert word not in text
    assert tool.descriptions.here() == tool.description


def test_no_input_is_named_where_another_worker_may_have_stored_a_policy(tmp_path):
    tool = CodeTool(inputs=INPUTS, store=tmp_path)
    with scope("described", inputs={"new.csv": b""}):
        assert "salaries" not in tool.descriptions.here()
        assert "new.csv" in tool.descriptions.here()


def test_a_model_that_had_the_plain_description_is_told_once(make_tool, agent):
    tool = make_tool(inputs=INPUTS)
    caller = agent()
    with scope(policy=Policy(visible_inputs=["p*"]), inputs={"photo.png": b""}, tools=[orders]):
        new_inputs, note = sorted(tool("1", caller).notes, key=len)
        assert tool("1", caller).notes == []
    assert new_inputs == "New in /inputs: photo.png."
    assert "public.csv, photo.png" in note
    assert "orders" in note
    assert "salaries" not in note
