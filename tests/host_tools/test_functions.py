"""Ordinary functions of every shape work as tools."""

import asyncio
import datetime as dt
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import partial, update_wrapper, wraps

import pytest
from pydantic import BaseModel, Field, RootModel

from agent_sandbox import Allow, ToolError
from agent_sandbox._host_tools.arguments import parse
from agent_sandbox._host_tools.definition import Invocation
from agent_sandbox._host_tools.functions import from_function, return_type


def traced(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def orders(user: str, month: int):
    """List the orders."""
    return user, month


@pytest.mark.parametrize(
    "function",
    [
        traced(partial(orders, user="ann")),
        update_wrapper(partial(orders, user="ann"), orders),
        update_wrapper(partial(orders, "ann"), orders),
        partial(traced(partial(orders, user="ann"))),
    ],
)
def test_a_fixed_argument_stays_fixed_beneath_a_decorator_or_a_name(function):
    tool = from_function(function)
    assert [parameter.name for parameter in tool.parameters] == ["month"]
    assert tool.description == "List the orders."
    assert tool.call(Invocation(tool.check(parse(tool, b"[[3], {}]")))) == ("ann", 3)
    with pytest.raises(ToolError, match="no argument 'user'"):
        tool.check(parse(tool, b'[[], {"user": "bob", "month": 3}]'))


@pytest.mark.parametrize(
    ("annotation", "shown"),
    [
        (Iterator[int], "list[int]"),
        (AsyncIterator[int], "list[int]"),
        (RootModel[list[int]], "list[int]"),
        ("dt.OnlyInStubs", "dt.OnlyInStubs"),
        ("the rows", "the rows"),
    ],
)
def test_a_return_type_is_shown_as_the_code_gets_it(annotation, shown):
    def rows() -> annotation:
        pass

    assert return_type(rows) == shown


async def test_whatever_is_async_runs_on_the_callers_loop(make_sandbox):
    loops = []

    class Search:
        async def __call__(self):
            loops.append(asyncio.get_running_loop())

    @traced
    async def fetch():
        loops.append(asyncio.get_running_loop())

    async def days():
        loops.append(asyncio.get_running_loop())
        yield dt.date(2026, 1, 2)

    sandbox = make_sandbox(tools=[Search(), fetch, days])
    result = await sandbox.arun_code("Search(), fetch(), days()")
    assert result.value == "(None, None, [datetime.date(2026, 1, 2)])"
    assert loops == [asyncio.get_running_loop()] * 3


def test_the_gate_sees_every_value_that_the_tool_gets(make_sandbox):
    seen = []

    class Payment(BaseModel):
        account: str = Field(exclude=True)

    def pay(payments: list[Payment], amounts: Iterable[int]):
        return payments[0].account, sum(amounts)

    def gate(request):
        seen.append(request.arguments)
        return Allow()

    result = make_sandbox(tools=[pay], gate=gate).run_code("pay([{'account': 'x'}], [1, 2])")
    assert result.value == "('x', 3)"
    assert seen[-1] == {"payments": [{"account": "x"}], "amounts": [1, 2]}
