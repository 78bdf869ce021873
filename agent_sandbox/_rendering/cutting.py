"""Cuts the middle out of a text so that what is left, with its marker, fits a budget."""

import unicodedata
from collections.abc import Callable

from agent_sandbox._rendering.cleaning import without_surrogates
from agent_sandbox._rendering.counting import Count, Model, check_budget, check_text, counter
from agent_sandbox._rendering.excerpts import Excerpt, VerbatimReader, excerpt

_ELLIPSIS = "…"
_JOINER = "\u200d"
_MAX_CLUSTER_CHARS = 16


def truncate(text: str, max_tokens: int, *, model: Model = None) -> str:
    """Cut the middle out of a text so that it fits a budget of tokens.

    Args:
        text: The text to shorten.
        max_tokens: The budget, which includes the marker of the cut. It must be at least 16.
        model: How tokens are counted, as for `count_tokens`.

    Returns:
        `text` itself if it fits. Otherwise its start and its end, around a marker that says how
        many characters were cut.

    Raises:
        InvalidArgumentError: `text` is not a string, `max_tokens` is not an integer of at least
            16, or `model` is invalid.
    """
    check_text(text)
    check_budget(max_tokens)
    count = counter(model)
    ends = excerpt(VerbatimReader(text), max_tokens, count)
    if ends.fits_whole(max_tokens):
        return text

    def attempt(budget: int) -> str:
        return without_surrogates(cut(ends, budget, count, head_share=0.5))

    return fit_to_budget(max_tokens, attempt, count)


def fit_to_budget(budget: int, attempt: Callable[[int], str], count: Count) -> str:
    """Call `attempt` with smaller and smaller budgets until its text fits `budget`.

    Token counts do not add up exactly when texts are joined, so the final text must be counted.
    """
    aim = budget
    while aim > 0:
        text = attempt(aim)
        excess = count(text) - budget
        if excess <= 0:
            return text
        aim -= max(min(excess, aim // 4), budget - aim, 1)
    return ""  # This happens only with a counter for which nothing fits.


def cut(
    ends: Excerpt,
    budget: int,
    count: Count,
    *,
    head_share: float,
    detail: str = "",
    saved: str = "",
) -> str:
    """Fit an excerpt into about `budget` tokens. `detail` goes into the marker if there is room.

    `saved` is some of what is cut. It follows the marker, and does not count towards the budget.
    """
    if ends.fits_whole(budget):
        return ends.head

    # If the head matters most, as in an error message, a shorter marker leaves more room for it.
    least_room = budget * 3 // 4 if head_share > 0.5 else budget // 4
    for form in (_marker(detail), _marker(""), "[{:,} chars cut]".format):
        room = budget - count(f"\n{form(ends.length)}\n")
        if room >= least_room:
            break
    else:
        return _one_end(ends, budget, count, keep_head=head_share >= 0.5)

    density = (len(ends.head) + len(ends.tail)) / max(ends.tokens, 1)
    head = _head(ends.head, int(room * head_share), count, density)
    head = _to_line_end(head, spare=len(head) // 3)  # The tail gets the room that this frees.
    rest = ends.tail if ends.unread else ends.head[len(head) :]
    tail = _tail(rest, room - count(head), count, density)
    if ends.unread and len(tail) == len(rest):  # The whole tail fits, so the head gets the rest.
        head = _head(ends.head, room - count(tail), count, density)
    else:
        tail = _from_line_start(tail, rest, count, spare=budget // 20)

    # The marker touches a line that it cuts, so that half a number is not read as a whole one.
    tail_starts_line = tail and (len(tail) == len(rest) or rest[-len(tail) - 1] == "\n")
    gap = "\n" if tail_starts_line else ""
    return head + form(ends.length - len(head) - len(tail)) + saved + gap + tail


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
    size = _largest_fitting_size(len(text), lambda n: count(text[:n]), budget, density)
    return text[: _between_clusters(text, size, -1)]


def _tail(text: str, budget: int, count: Count, density: float = 4) -> str:
    size = _largest_fitting_size(len(text), lambda n: count(text[len(text) - n :]), budget, density)
    return text[_between_clusters(text, len(text) - size, +1) :]


def _largest_fitting_size(
    max_size: int, cost: Callable[[int], int], budget: int, density: float
) -> int:
    """Search for a size whose cost is within the budget and, if possible, within 1% of it.

    `density` is the expected number of characters per token, which gives the first guess.
    """
    if budget <= 0:
        return 0
    fits = 0
    too_long = max_size + 1
    slack = budget // 100
    aim = budget - slack / 2
    guess = int(aim * density)
    tries = 0
    while too_long - fits > 1:
        size = min(max(guess, fits + 1), too_long - 1)
        tokens = cost(size)
        if tokens > budget:
            too_long = size
        elif tokens >= budget - slack:
            return size
        else:
            fits = size
        # Interpolation takes a step or two on uniform text. Bisection bounds the other cases.
        tries += 1
        guess = int(size * aim / max(tokens, 1)) if tries < 4 else (fits + too_long) // 2
    return fits


def _between_clusters(text: str, at: int, step: int) -> int:
    """Move a cut in the direction of `step` until it does not split an accent or an emoji."""
    for place in range(at, at + step * _MAX_CLUSTER_CHARS, step):
        if not 0 < place < len(text) or not _joined(text, place):
            return place
    return at


def _joined(text: str, at: int) -> bool:
    """Whether the character at `at` displays as one symbol with the character before it."""
    character = text[at]
    if _is_half_a_flag(character):
        before = text[max(at - 1024, 0) : at]
        halves = next((n for n, c in enumerate(reversed(before)) if not _is_half_a_flag(c)), at)
        return halves % 2 == 1
    return (
        _JOINER in (character, text[at - 1])
        or unicodedata.category(character).startswith("M")
        or "\U0001f3fb" <= character <= "\U0001f3ff"  # These are the skin tone modifiers.
    )


def _is_half_a_flag(character: str) -> bool:
    return "\U0001f1e6" <= character <= "\U0001f1ff"
