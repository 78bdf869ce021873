"""Reads only as much of each end of a text as a budget could show."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from agent_sandbox._rendering.counting import Count


class Reader(Protocol):
    """Consumes a text from both ends, until they meet."""

    @property
    def unread(self) -> int:
        """The number of characters between the two ends."""

    def head(self, more: int) -> str:
        """Reads about `more` further characters, if it can, and returns the head so far."""

    def tail(self, more: int) -> str:
        """Reads about `more` further characters, if it can, and returns the tail so far."""

    def whole(self) -> str:
        """The text, once nothing is unread."""


class VerbatimReader:
    """A Reader that returns the text unchanged."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._start = 0
        self._stop = len(text)

    @property
    def unread(self) -> int:
        return self._stop - self._start

    def head(self, more: int) -> str:
        self._start += min(more, self.unread)
        return self._text[: self._start]

    def tail(self, more: int) -> str:
        self._stop -= min(more, self.unread)
        return self._text[self._stop :]

    def whole(self) -> str:
        return self._text


@dataclass(frozen=True)
class Excerpt:
    """The two ends of a text, with `unread` characters between. If that is 0, `head` is all."""

    head: str
    tail: str
    unread: int
    tokens: int

    @property
    def length(self) -> int:
        return len(self.head) + self.unread + len(self.tail)

    def fits_whole(self, budget: int) -> bool:
        return not self.unread and self.tokens <= budget


def excerpt(reader: Reader, budget: int, count: Count) -> Excerpt:
    head, head_tokens = _read_past(budget, reader, reader.head, count)
    tail, tail_tokens = _read_past(budget, reader, reader.tail, count)
    if reader.unread:
        return Excerpt(head, tail, reader.unread, head_tokens + tail_tokens)
    text = reader.whole()
    return Excerpt(text, "", 0, count(text))


def _read_past(
    budget: int, reader: Reader, read: Callable[[int], str], count: Count
) -> tuple[str, int]:
    """Read one end until it alone exceeds the budget, or until the reader has no more."""
    text = ""
    tokens = 0
    more = 2 * budget
    while tokens <= budget:
        unread = reader.unread
        text = read(more)
        if reader.unread in (0, unread):
            break
        tokens = count(text)
        expected = len(text) * budget // max(tokens, 1)
        more = max(expected + expected // 8 - len(text), len(text) // 4, budget)
    return text, tokens
