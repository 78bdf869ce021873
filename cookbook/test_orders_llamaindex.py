"""The orders recipe for LlamaIndex, judged by its database."""

import io
import re
import runpy
import sys
from pathlib import Path

import pytest

from agent_sandbox import default_pool

HERE = Path(__file__).parent


@pytest.mark.slow
def test_the_write_is_approved_and_the_rows_stay_out_of_the_context(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("AGENT_SANDBOX_BACKEND", "gvisor")
    monkeypatch.syspath_prepend(HERE)
    monkeypatch.setattr(sys, "argv", ["orders_llamaindex"])
    monkeypatch.setattr(sys, "stdin", io.StringIO("yes\n"))
    try:
        recipe = runpy.run_path(HERE / "orders_llamaindex.py", run_name="__main__")
    finally:
        default_pool().close()
    printed = capsys.readouterr().out
    print(printed)

    [(best,)] = recipe["Shop"](tmp_path / "shop.db").query_db(recipe["BEST_BY_SQL"])
    assert printed.count(f'give_discount with {{"customer": {best}, "percent": 10}}') == 1
    assert f"Discounts: [({best}, 10)]" in printed
    counts = re.findall(r"^Tokens .*: ([\d,]+)$", printed, re.M)
    with_code, with_rows, with_sql = (int(count.replace(",", "")) for count in counts)
    assert 100 * max(with_code, with_sql) < with_rows
