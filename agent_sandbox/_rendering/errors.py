"""Finds the lines of a long output that report an error or stand out, so that a cut keeps them.

The text may be megabytes long, so it is searched for a few fixed strings, and only a bounded number
of the lines that have them are read. Only a short text is read whole.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

from agent_sandbox._rendering.cleaning import clean_line
from agent_sandbox._rendering.counting import Count

# Most lack their first letter, so that they find a word in either case.
_NEEDLES = (
    *("rror", "ERR", "ail", "FAIL", "atal", "FATAL", "CRITICAL", "xception", "panic", "E   "),
    *("undefined r", "multiple def", "egmentation", "not ok", "onflict", "o such", "annot"),
)
# Each search of megabytes takes milliseconds, so only these are looked for far from both ends.
_MAIN_NEEDLES = ("rror:", "ERROR", "FAILED")
_END_CHARS = 1 << 18
_MAX_HITS_PER_SEARCH = 300
_MAX_CHARS_READ_WHOLE = _END_CHARS
_MAX_LINES_READ_WHOLE = 10_000
_MAX_READ_CHARS = 2000
_MAX_LINE_CHARS = 240
_MAX_SHOWN = 40
_MAX_SHOWN_OF_A_KIND = 10
_MAX_WEAK_SHOWN = 12
_MAX_FOLLOWING_LINES = 2
_MAX_RARE_COUNT = 3


class Rank(IntEnum):
    CAUSE = 0
    FAILURE = 1
    SUMMARY = 2
    MENTION = 3
    ODD = 4


_HARMLESS = (
    r"^\s*\d* *\| ",  # This is source code in a compiler's message.
    r"(?:^|: )warning(?:\[\w+\])?: ",
    r"\bPASSED\b|\.\.\. ok$|^\s*ok \d|\b(?:0|no|without) (?:errors?|fail)",
)
_SUMMARIES = (
    r"^(?:g?make|ninja|collect2)\b|could not compile|aborting due to|-exited-with-",
    r"exit (?:code|status)|returned non-zero",
)
_CAUSES = (
    r"(?:^\s*|[:)] |- |\] )(?:fatal )?error(?:\[\w+\]| TS\d+)?: ",
    r"undefined reference|multiple definition|panicked at|Segmentation fault",
    r"^\s*(?:fatal|panic|FATAL):|^E   +\S",
    r"(?:Error|Exception)(?: \[\w+\])?: \S",
)
_FAILURES = (r"\b(?:ERROR|FATAL|CRITICAL|FAIL(?:ED|URE)?)\b|\bERR!|^npm error|^\s*not ok\b",)
_MENTIONS = (
    r"(?i:\b(?:errors?|fail(?:s|ed|ure)?|fatal|exception|conflict\w*|no such|cannot|could not"
    r"|unable to|not found|denied|refused|invalid|missing|unexpected|mismatch|timed out)\b)",
)
# The first that matches gives a line's rank.
_PATTERNS = [
    (rank, re.compile("|".join(patterns)))
    for rank, patterns in (
        (None, _HARMLESS),
        (Rank.SUMMARY, _SUMMARIES),
        (Rank.CAUSE, _CAUSES),
        (Rank.FAILURE, _FAILURES),
        (Rank.MENTION, _MENTIONS),
    )
]
# These lead up to the cause, which is on the lines that follow.
_OPENS_A_REPORT = re.compile(r"panicked at|^error(?:\[\w+\])?: |[:|]-?$")
_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|‘[^‘’]*’""")  # noqa: RUF001


class Line(NamedTuple):
    number: int
    text: str
    following: tuple[str, ...]
    rank: Rank


class _Candidate(NamedTuple):
    """Sorts what is most telling first: one line of each kind, and a rare kind before others."""

    is_repeat: bool
    rank: Rank
    lines_of_its_kind: int
    begin: int
    match_position: int


def error_lines(text: str, start: int, stop: int) -> list[Line]:
    """Those of `text[start:stop]`, the most telling first."""
    is_read_whole = (
        stop - start <= _MAX_CHARS_READ_WHOLE
        and text.count("\n", start, stop) <= _MAX_LINES_READ_WHOLE
    )
    find_lines = _all_lines if is_read_whole else _lines_with_needles
    kinds = _by_kind(text, find_lines(text, start, stop), stop)
    candidates = sorted(each for kind in kinds for each in _candidates(text, kind, stop))
    odd = [each for each in candidates if each.rank == Rank.ODD]
    # Where many lines are unlike the others, as in prose, none stands out.
    if not is_read_whole or len(odd) > _MAX_WEAK_SHOWN:
        candidates = [each for each in candidates if each.rank != Rank.ODD]
    surplus = set([each for each in candidates if each.rank >= Rank.MENTION][_MAX_WEAK_SHOWN:])
    chosen = [each for each in candidates if each not in surplus][: 4 * _MAX_SHOWN]
    numbers = _line_numbers(text, start, [each.begin for each in chosen])
    return [_line(text, each, numbers[each.begin], stop) for each in chosen]


def listing(lines: list[Line], shown: str, budget: int, count: Count) -> str:
    """As many of the lines that `shown` lacks as fit in `budget`, each after its number."""
    chosen: dict[int, str] = {}
    for line in lines:
        if len(chosen) >= _MAX_SHOWN:
            break
        for number, text in enumerate((line.text, *line.following), line.number):
            if number not in chosen and any(map(str.isalpha, text)) and text not in shown:
                cost = count(f"{number}: {text}\n")
                if cost <= budget:
                    chosen[number] = text
                    budget -= cost
    return "".join(f"{number}: {chosen[number]}\n" for number in sorted(chosen))


def _all_lines(text: str, start: int, stop: int) -> Iterable[int]:
    while start < stop:
        yield start
        start = text.find("\n", start, stop) + 1 or stop


def _lines_with_needles(text: str, start: int, stop: int) -> Iterable[int]:
    ends = {(start, min(start + _END_CHARS, stop)), (max(stop - _END_CHARS, start), stop)}
    searches = [(needle, *end) for needle in _NEEDLES for end in ends]
    searches += [(needle, start, stop) for needle in _MAIN_NEEDLES]
    begins = set()
    for needle, low, high in searches:
        for _ in range(_MAX_HITS_PER_SEARCH):
            at = text.find(needle, low, high)
            if at < 0:
                break
            earliest = max(start, at - _MAX_READ_CHARS // 2)
            begins.add(text.rfind("\n", earliest, at) + 1 or earliest)
            low = text.find("\n", at, high) + 1 or high
    return sorted(begins)


def _by_kind(text: str, begins: Iterable[int], stop: int) -> Iterable[list[int]]:
    """Lines are of one kind if they differ only in numbers, names, paths and quotations."""
    kinds = defaultdict(list)
    for begin in begins:
        line = text[begin : min(begin + _MAX_LINE_CHARS, stop)].partition("\n")[0]
        words = (word.strip(":,.()[]") for word in _QUOTED.sub("", line).split())
        kinds[tuple(filter(str.isalpha, words))].append(begin)
    return kinds.values()


def _candidates(text: str, kind: list[int], stop: int) -> Iterator[_Candidate]:
    seen: set[str] = set()
    for begin in kind[:_MAX_SHOWN_OF_A_KIND]:
        line = _lines_at(text, begin, stop, 1)[0]
        rank, position = _rank_of(line)
        if rank is None or line in seen:
            continue
        is_rare = len(kind) <= (1 if rank == Rank.ODD else _MAX_RARE_COUNT)
        if rank < Rank.MENTION or is_rare:
            yield _Candidate(bool(seen), rank, len(kind), begin, position)
            seen.add(line)


def _rank_of(line: str) -> tuple[Rank | None, int]:
    for rank, pattern in _PATTERNS:
        if match := pattern.search(line):
            return rank, match.start()
    return Rank.ODD, 0


def _line_numbers(text: str, start: int, begins: list[int]) -> dict[int, int]:
    numbers = {}
    number = 1
    for begin in sorted(begins):
        number += text.count("\n", start, begin)
        numbers[begin] = number
        start = begin
    return numbers


def _line(text: str, candidate: _Candidate, number: int, stop: int) -> Line:
    line, *following = _lines_at(text, candidate.begin, stop, 1 + _MAX_FOLLOWING_LINES)
    if candidate.rank == Rank.ODD or not _OPENS_A_REPORT.search(line):
        following = []
    shortened = _shortened(line, candidate.match_position)
    return Line(number, shortened, tuple(_shortened(each, 0) for each in following), candidate.rank)


def _lines_at(text: str, begin: int, stop: int, count: int) -> list[str]:
    lines = text[begin : min(begin + count * _MAX_READ_CHARS, stop)].split("\n", count)
    return [clean_line(line[:_MAX_READ_CHARS]) for line in lines[:count]]


def _shortened(line: str, position: int) -> str:
    if len(line) <= _MAX_LINE_CHARS:
        return line
    start = max(min(position - _MAX_LINE_CHARS // 3, len(line) - _MAX_LINE_CHARS), 0)
    stop = start + _MAX_LINE_CHARS
    return "…" * (start > 0) + line[start:stop] + "…" * (stop < len(line))
