"""docs/security.md, scripts/guards/ and the code agree. scripts/break-guards runs the edits."""

import ast
import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
GUARDS = tomllib.loads("\n".join(file.read_text() for file in ROOT.glob("scripts/guards/*.toml")))
_TABLES = (ROOT / "docs/security.md").read_text().partition("## Promises and their tests")[2]
PROMISES = {
    promise: {f"{file}::{name}" for name, file in re.findall(r"\[`(\w+)`\]\(\.\./(.+?)\)", tests)}
    for promise, tests in re.findall(r"(?m)^\| (?!promise |--- )(.+) \| (.+) \|$", _TABLES)
}
NAMED = set().union(*PROMISES.values())
BROKEN = {guard["test"] for guard in GUARDS.values()}


def test_each_test_that_is_named_exists():
    def exists(file, name):
        return re.search(rf"(?m)^(async )?def {name}\(", (ROOT / file).read_text())

    assert NAMED
    assert [test for test in NAMED if not exists(*test.split("::"))] == []


def test_each_promise_has_an_edit_and_each_edit_a_promise():
    assert [promise for promise, tests in PROMISES.items() if not tests & BROKEN] == []
    assert set() == BROKEN - NAMED


def test_each_edit_applies_in_one_place_and_leaves_valid_python():
    stale = []
    for name, guard in GUARDS.items():
        assert guard.keys() <= {"test", "file", "old", "new", "on", "rebuilds"}, name
        source = (ROOT / guard["file"]).read_text()
        if source.count(guard["old"]) != 1 or guard["old"] == guard["new"]:
            stale.append(name)
        else:
            ast.parse(source.replace(guard["old"], guard["new"]), name)
    assert stale == [], "bring these up to date in scripts/guards/, and run them"
