"""Fits a list of lines into a reply's budget: as many whole lines as there is room for."""

from bisect import bisect_right
from collections.abc import Callable

from agent_sandbox._agents.replies import Presenter, Reply
from agent_sandbox._rendering.cleaning import without_surrogates
from agent_sandbox._rendering.counting import counter
from agent_sandbox._result import Result

_MAX_COUNT_DIGITS = 18


def present(
    presenter: Presenter, result: Result, note_for: Callable[[int, int], str | None]
) -> Reply:
    """The output's last line is a count. `note_for` gets how many lines are shown, and that."""
    *lines, last = result.stdout.removesuffix("\n").split("\n")
    if not result.ok or not (last.isdecimal() and len(last) <= _MAX_COUNT_DIGITS):
        return presenter.present(result)
    count = counter(presenter.model)

    def page(size: int) -> str:
        notes = filter(None, [note_for(size, int(last)), *result.notes])
        return without_surrogates("\n".join([*lines[:size], *(f"[{note}]" for note in notes)]))

    sizes = range(1, len(lines) + 1)
    size = bisect_right(sizes, presenter.max_tokens, key=lambda size: count(page(size)))
    # Even one line may be too long, and then loses its middle.
    text = page(max(size, min(len(lines), 1)))
    shown = result.model_copy(update={"stdout": text, "text": text, "notes": []})
    if count(text) > presenter.max_tokens:
        text = presenter.present(shown).text
    return Reply(text, shown.model_copy(update={"notes": result.notes}))
