"""Cuts the middle out of a text so that what is left, with its marker, fits a budget."""

import unicodedata
from collections.abc import Callable

from agent_sandbox._rendering.cleaning import without_surrogates
from agent_sandbox._rendering.counting import Count, Model, check_budget, check_text, counter
from agent_sandbox._rendering.excerpts import Excerpt, VerbatimReader, excerpt

_ELLIPSIS = "…"
_JOINER = "\u200d"
_LONGEST_CLUSTER = 16


def truncate(text: str, max_tokens: int, *, model: Model = None) -> str:
    """`text` itself if it fits `max_tokens`, else its head and tail around a marker.

    The marker counts towards the budget. `model` is as for `count_tokens`.
    """
    check_text(text)
    check_budget(max_tokens)
    count = counter(model)
    ends = excerpt(VerbatimReader(text), max_tokens, count)
    if not ends.unread and ends.tokens <= max_tokens:
        return text

    def attempt(budget: int) -> str:
        return without_surrogates(cut(ends, budget, count, head_share=0.5))

    return within(max_tokens, attempt, count)


def within(budget: int, attempt: Callable[[int], str], count: Count) -> str:
    """Counts do not add up across a join, so only a count of the final text keeps the promise."""
    aim = budget
    while aim > 0:
        text = attempt(aim)
        excess = count(text) - budget
        if excess <= 0:
            return text
        aim -= max(min(excess, aim // 4), budget - aim, 1)
    return ""  # only a counter that finds no room for anything gets here


def cut(ends: Excerpt, budget: int, count: Count, *, head_share: float, detail: str = "") -> str:
    """The text in about `budget` tokens. `detail` goes into the marker where there is room."""
    if not ends.unread and ends.tokens <= budget:
        return ends.head

    # Where the head matters most, as in an error's message, a small budget is better spent on it.
    least_room = budget * 3 // 4 if head_share > 0.5 else budget // 4
    for form in (_marker(detail), _marker(""), "[{:,} chars cut]".format):
        room = budget - count(f"\n{form(ends.length)}\n")
        if room >= least_room:
            break
    else:
        return _one_end(ends, budget, count, keep_head=head_share >= 0.5)

    density = (len(ends.head) + len(ends.tail)) / max(ends.tokens, 1)
    head = _head(ends.head, int(room * head_share), count, density)
    head = _to_line_end(head, spare=len(head) // 3)  # what this gives up goes to the tail
    rest = ends.tail if ends.unread else ends.head[len(head) :]
    tail = _tail(rest, room - count(head), count, density)
    if ends.unread and len(tail) == len(rest):  # folding left little of the tail
        head = _head(ends.head, room - count(tail), count, density)
    else:
        tail = _from_line_start(tail, rest, count, spare=budget // 20)

    # The marker touches a line that it cuts, so that half a number is not read as a whole one.
    gap = "\n" if tail and (len(tail) == len(rest) or rest[-len(tail) - 1] == "\n") else ""
    return head + form(ends.length - len(head) - len(tail)) + gap + tail


def _marker(detail: str) -> Callable[[int], str]:
    return lambda missing: f"[... {missing:,} characters cut{detail} ...]"


def _one_end(ends: Excerpt, budget: int, count: Count, *, keep_head: bool) -> str:
    room = budget - count(_ELLIPSIS)
    if room < 0:
        return ""
    if keep_head:
        return _head(ends.head, room, count) + _ELLIPSIS
    return _ELLIPSIS + _tail(ends.tail if ends.unread else ends.head, room, count)


def _to_line_end(head: str, spare: int) -> str:
    stop = head.rfind("\n", len(head) - spare) + 1
    return head[:stop] if stop else head


def _from_line_start(tail: str, source: str, count: Count, spare: int) -> str:
    if len(tail) == len(source) or source[-len(tail) - 1] == "\n":
        return tail
    partial, _, lines = tail.partition("\n")
    return lines if lines and count(partial) < spare else tail


def _head(text: str, budget: int, count: Count, density: float = 4) -> str:
    size = _longest(len(text), lambda n: count(text[:n]), budget, density)
    return text[: _between_clusters(text, size, -1)]


def _tail(text: str, budget: int, count: Count, density: float = 4) -> str:
    size = _longest(len(text), lambda n: count(text[len(text) - n :]), budget, density)
    return text[_between_clusters(text, len(text) - size, +1) :]


def _longest(most: int, cost: Callable[[int], int], budget: int, density: float) -> int:
    """A size up to `most` whose cost is within the budget and, if it can be, within 1% of it."""
    if budget <= 0:
        return 0
    fits, too_long = 0, most + 1
    slack = budget // 100
    aim = budget - slack / 2
    guess, tries = int(aim * density), 0
    while too_long - fits > 1:
        size = min(max(guess, fits + 1), too_long - 1)
        tokens = cost(size)
        if tokens > budget:
            too_long = size
        elif tokens >= budget - slack:
            return size
        else:
            fits = size
        # Proportion finds it in a step or two on even text; halving bounds the uneven case.
        tries += 1
        guess = int(size * aim / max(tokens, 1)) if tries < 4 else (fits + too_long) // 2
    return fits


def _between_clusters(text: str, at: int, step: int) -> int:
    """Moves a cut off an accent or a composed emoji. A cut in a str never splits a code point."""
    for place in range(at, at + step * _LONGEST_CLUSTER, step):
        if not 0 < place < len(text) or not _joined(text, place):
            return place
    return at


def _joined(text: str, at: int) -> bool:
    character = text[at]
    if _is_half_a_flag(character):
        before = text[max(at - 1024, 0) : at]
        halves = next((n for n, c in enumerate(reversed(before)) if not _is_half_a_flag(c)), at)
        return halves % 2 == 1
    return (
        _JOINER in (character, text[at - 1])
        or unicodedata.category(character).startswith("M")
        or "\U0001f3fb" <= character <= "\U0001f3ff"  # skin tones
    )


def _is_half_a_flag(character: str) -> bool:
    return "\U0001f1e6" <= character <= "\U0001f1ff"
