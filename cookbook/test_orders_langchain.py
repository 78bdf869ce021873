"""The orders recipe for LangChain, run as a program."""

import io
import re
import runpy
import sys
from pathlib import Path

import pytest

from agent_sandbox import default_pool

HERE = Path(__file__).parent


@pytest.mark.slow
def test_one_approved_write_and_no_rows_for_the_model(backend, monkeypatch, capsys):
    monkeypatch.setenv("AGENT_SANDBOX_BACKEND", backend)
    monkeypatch.syspath_prepend(HERE)
    monkeypatch.setattr(sys, "argv", ["orders_langchain"])
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    try:
        runpy.run_path(HERE / "orders_langchain.py", run_name="__main__")
    finally:
        default_pool().close()
    printed = capsys.readouterr().out
    print(printed)
    best = re.search(r"median in SQL \(customer (\d+)\)", printed)[1]
    assert printed.count("Allow give_discount") == 1
    assert f"Answer: Customer {best} given" in printed
    assert f"Discounts: [({best}, 10)]" in printed
    code, rows, _ = (int(n.replace(",", "")) for n in re.findall(r"read ([\d,]+) tokens", printed))
    assert code < 2000 and rows > 100 * code
