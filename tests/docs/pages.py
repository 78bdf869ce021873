"""Reads the Markdown pages: their fenced blocks, tables, links and headings."""

import re
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parents[2]
_FOLDERS = ("docs", "integrations", "cookbook", "benchmarks")
_FENCED = re.compile(r"^ *(```+|~~~+)(.*)\n((?s:.*?))^ *\1 *$", re.M)


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    line: int


class Page:
    def __init__(self, name):
        self.name, self.path = str(name), ROOT / name
        text = self.path.read_text()
        self.prose = _FENCED.sub("", text)
        self.blocks = [
            Block(found[2], dedent(found[3]), text.count("\n", 0, found.start(3)) + 1)
            for found in _FENCED.finditer(text)
        ]

    def __repr__(self):
        return self.name

    def blocks_of(self, *languages):
        return [block for block in self.blocks if block.language in languages]

    def rows(self):
        """The cells of each row of each table, but for its heading."""
        bodies = re.findall(r"^\|(?: --- \|)+\n((?:\|.*\n)+)", self.prose, re.M)
        lines = "".join(bodies).splitlines()
        return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]

    def links(self):
        return re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", self.prose))

    def has_anchor(self, anchor):
        """The site's strict build checks the anchors that come from docstrings."""
        is_generated = "\n::: " in self.prose and anchor.startswith("agent_sandbox.")
        return is_generated or anchor in self.anchors()

    def anchors(self):
        """As GitHub makes them."""
        headings = re.findall(r"^#+ (.*)", self.prose, re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def spans(cell):
    return re.findall(r"`([^`]+)`", cell)


def every_page():
    nested = [path for folder in _FOLDERS for path in (ROOT / folder).rglob("*.md")]
    return [Page(path.relative_to(ROOT)) for path in sorted([*ROOT.glob("*.md"), *nested])]
