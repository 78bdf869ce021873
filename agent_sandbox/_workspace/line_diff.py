"""Compares two lists of lines, in a time that hostile text cannot make quadratic."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from difflib import Match, SequenceMatcher
from itertools import pairwise

_CONTEXT_LINES = 3
_MAX_PAIRS_TO_COMPARE = 900


def hunks(old: list[bytes], new: list[bytes]) -> Iterator[bytes]:
    """The lines of a unified diff."""
    for group in _Patience(old, new).get_grouped_opcodes(_CONTEXT_LINES):
        _, old_start, _, new_start, _ = group[0]
        _, _, old_end, _, new_end = group[-1]
        yield b"@@ -%s +%s @@\n" % (_span(old_start, old_end), _span(new_start, new_end))
        for tag, old_start, old_end, new_start, new_end in group:
            if tag == "equal":
                yield from _marked(b" ", old[old_start:old_end])
            else:
                yield from _marked(b"-", old[old_start:old_end])
                yield from _marked(b"+", new[new_start:new_end])


def _span(start: int, end: int) -> bytes:
    return b"%d,%d" % (start + (end > start), end - start)


def _marked(mark: bytes, lines: list[bytes]) -> Iterator[bytes]:
    for line in lines:
        yield mark + line
        if not line.endswith(b"\n"):
            yield b"\n\\ No newline at end of file\n"


class _Patience(SequenceMatcher[bytes]):
    """Lines that each side has only once are matched first, and then what lies between them."""

    def __init__(self, old: list[bytes], new: list[bytes]) -> None:
        super().__init__(None, [], [])
        self._old = old
        self._new = new

    def get_matching_blocks(self) -> list[Match]:
        end = (len(self._old), len(self._new))
        blocks: list[Match] = []
        for (old, new), (next_old, next_new) in pairwise([(-1, -1), *self._anchors(), end]):
            between = _matches(self._old[old + 1 : next_old], self._new[new + 1 : next_new])
            for match in between:
                _append(blocks, Match(old + 1 + match.a, new + 1 + match.b, match.size))
            if (next_old, next_new) != end:
                _append(blocks, Match(next_old, next_new, 1))
        return [*blocks, Match(*end, 0)]

    def _anchors(self) -> list[tuple[int, int]]:
        """The most such lines that are in the same order on both sides."""
        old_counts = Counter(self._old)
        new_counts = Counter(self._new)
        positions = {line: index for index, line in enumerate(self._new) if new_counts[line] == 1}
        ends: list[int] = []
        old_index_of: dict[int, int] = {}
        before: dict[int, int] = {}
        for old_index, line in enumerate(self._old):
            if old_counts[line] == 1 and line in positions:
                position = positions[line]
                length = bisect_left(ends, position)
                ends[length : length + 1] = [position]
                old_index_of[position] = old_index
                before[position] = ends[length - 1] if length else -1
        anchors = []
        position = ends[-1] if ends else -1
        while position >= 0:
            anchors.append((old_index_of[position], position))
            position = before[position]
        return anchors[::-1]


def _matches(old: list[bytes], new: list[bytes]) -> list[Match]:
    if not (old and new):
        return []
    if old == new:
        return [Match(0, 0, len(old))]
    if len(old) * len(new) <= _MAX_PAIRS_TO_COMPARE:
        return SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
    head = _common_length(old, new)
    tail = _common_length(old[head:][::-1], new[head:][::-1])
    return [Match(0, 0, head), Match(len(old) - tail, len(new) - tail, tail)]


def _common_length(old: list[bytes], new: list[bytes]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    differences = (index for index, (first, second) in pairs if first != second)
    return next(differences, min(len(old), len(new)))


def _append(blocks: list[Match], match: Match) -> None:
    if not match.size:
        return
    if blocks and (blocks[-1].a + blocks[-1].size, blocks[-1].b + blocks[-1].size) == match[:2]:
        last = blocks.pop()
        match = Match(last.a, last.b, last.size + match.size)
    blocks.append(match)
