"""Our rules for ignoring files, against git's own."""

import random

import pytest

from agent_sandbox._protocol.ignoring import Rules
from agent_sandbox._workspace.selection import Selection
from tests.workspace.folders import git, write

NAMES = ["a", "b", "ab", "a.c", "B1", "#x", "!y", "a ", "[", "*"]
PARTS = [*NAMES[:5], "*", "**", "?", "a*", "*.c", "[ab]", "[!a]", "[^a]b", "[A-Z][[:digit:]]"]
PARTS += ["\\#x", "\\!y", "a\\ ", "\\[", "\\*", "#x"]


def random_rules(chance):
    lines = []
    for _ in range(chance.randrange(1, 6)):
        path = "/".join(chance.choices(PARTS, k=chance.choice([1, 1, 2, 3])))
        start = chance.choice(["", "", "!", "/", "!/"])
        lines.append(start + path + chance.choice(["", "", "/", "  "]))
    text = chance.choice(["\n", "\r\n"]).join([*lines, ""])
    return text.encode(chance.choice(["utf-8", "utf-8-sig"]))


def selected(top):
    paths = (member.path for member in Selection(top, []).members())
    return {path for path in paths if not path.startswith(".git/") and (top / path).is_file()}


@pytest.mark.slow
def test_the_selection_is_what_git_lists(tmp_path):
    chance = random.Random(0)
    tree = {f"{a}/{b}/{c}": b"" for a in NAMES[:2] for b in NAMES[:3] for c in NAMES}
    tree |= dict.fromkeys(NAMES[2:], b"") | {f"a/{name}": b"" for name in NAMES[3:]}
    git(write(tmp_path, tree), "init", "-q")
    git(tmp_path, "add", "a/b/a.c")
    counts = set()
    for _ in range(60):
        files = (".gitignore", "a/.gitignore", ".git/info/exclude")
        rules = {name: random_rules(chance) for name in files}
        write(tmp_path, rules)
        listed = git(tmp_path, "ls-files", "-zco", "--exclude-standard").split("\0")[:-1]
        assert selected(tmp_path) == set(listed), rules
        counts.add(len(listed))
    assert len(counts) > 15


def test_a_hostile_pattern_is_no_trap():
    rules = Rules().with_text("", "*a" * 50 + "b\n" + "**/a/" * 30 + "b/*")
    assert not rules.ignores("/".join(["a"] * 60 + ["a" * 200]), is_folder=False)
