"""The manual's tables say what the code has."""

import ast
import re

from pages import ROOT, Page, spans

SOURCES = [path.read_text() for path in (ROOT / "agent_sandbox").rglob("*.py")]


def test_the_settings_are_those_that_the_code_reads():
    real = {name for source in SOURCES for name in re.findall(r"AGENT_SANDBOX_[A-Z_]+", source)}
    assert {spans(row[0])[0] for row in Page("docs/settings.md").rows()} == real


def test_each_message_in_troubleshooting_is_in_the_code():
    def wording(node):
        if isinstance(node, ast.JoinedStr):
            return "".join(map(wording, node.values))
        return str(node.value) if isinstance(node, ast.Constant) else "…"

    nodes = (node for source in SOURCES for node in ast.walk(ast.parse(source)))
    messages = "\n".join({wording(node) for node in nodes})
    quoted = [spans(row[0])[0] for row in Page("docs/troubleshooting.md").rows()]
    assert quoted and [quote for quote in quoted if quote not in messages] == []
