"""The orders recipe for the OpenAI Agents SDK, with its scripted models."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_code_keeps_the_rows_from_the_model_and_each_way_writes_once():
    recipe = Path(__file__).with_name("orders_openai.py")
    env = os.environ | {"AGENT_SANDBOX_BACKEND": "gvisor"}
    printed = subprocess.check_output([sys.executable, recipe], env=env, text=True)
    code, rows, sql = (
        int(n.replace(",", "")) for n in re.findall(r"read ([\d,]+) tokens", printed)
    )
    assert 100 * max(code, sql) < rows
    ((best,),) = ast.literal_eval(re.search("By SQL: (.*)", printed)[1])
    assert f"Discounts: {[(best, 10)] * 3}" in printed
    assert printed.count("Approving: give_discount") == 3
