"""Each orders recipe, run as a program and judged by its database."""

import io
import re
import runpy
import sys
from pathlib import Path

import pytest

from agent_sandbox import default_pool

HERE = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["langchain", "llamaindex", "openai"])
def test_one_approved_write_and_no_rows_for_the_model(
    framework, backend, monkeypatch, capsys, tmp_path
):
    monkeypatch.setenv("AGENT_SANDBOX_BACKEND", backend)
    monkeypatch.syspath_prepend(HERE)
    monkeypatch.setattr(sys, "argv", [f"orders_{framework}"])
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    try:
        runpy.run_path(HERE / f"orders_{framework}.py", run_name="__main__")
    finally:
        default_pool().close()
    printed = capsys.readouterr().out
    print(printed)

    orders = sys.modules["orders"]
    [(best,)] = orders.Shop(tmp_path / "shop.db").query_db(orders.MEDIAN_IN_SQL)
    (question,) = re.findall(r"give_discount with (.*)", printed)
    assert re.search(rf"customer\W+{best}\W+percent\W+10", question)
    assert f"Answer: Customer {best} given" in printed
    assert f"Discounts: [({best}, 10)]" in printed
    counts = re.findall(r"read ([\d,]+) tokens", printed)
    with_code, with_rows, with_sql = (int(count.replace(",", "")) for count in counts)
    assert with_code < 2000
    assert 100 * max(with_code, with_sql) < with_rows
