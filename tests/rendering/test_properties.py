"""Seeded, so that every run tries the same inputs."""

import re
import unicodedata
from unittest.mock import patch

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from agent_sandbox import ErrorInfo, OutputFile, Result, truncate
from agent_sandbox._rendering import folding

AWKWARD = [
    "\n",
    "\r",
    "\b",
    " ",
    "\x1b[31m",
    "\x1b]",
    "語",
    "👨‍👩‍👧",
    "<|endoftext|>",
    "7",
    "warn\n",
]
atoms = st.sampled_from(AWKWARD) | st.text(max_size=12)
runs = st.builds(str.__mul__, atoms, st.sampled_from([1, 1, 2, 30, 400]))
texts = st.lists(runs, max_size=10).map("".join)
budgets = st.integers(16, 40) | st.integers(16, 600)
encodings = st.sampled_from(["o200k_base", "cl100k_base"])
counters = st.sampled_from(
    [len, lambda s: len(s.split()), lambda s: len(s) // 3 + 5, lambda s: len(s) + hash(len(s)) % 7]
)


def seeded(test):
    return seed(1)(settings(max_examples=150, deadline=None, database=None)(test))


@st.composite
def results(draw):
    error = draw(st.none() | st.builds(ErrorInfo, name=texts, message=texts, traceback=texts))
    value = draw(st.none() | texts)
    return Result(
        status=draw(st.sampled_from(["ok", "error", "timeout"])),
        text=f"{draw(texts)}\n{(error and error.traceback) or value or ''}",
        value=value,
        error=error,
        notes=draw(st.lists(texts, max_size=2)),
        files=draw(st.lists(st.builds(OutputFile, path=runs, size=st.just(1)), max_size=2)),
        output_path=draw(st.none() | runs),
        state_lost=draw(st.booleans()),
    )


@seeded
@given(text=texts, budget=budgets, encoding=encodings)
def test_truncate_keeps_the_budget_and_splits_no_character(tokens, text, budget, encoding):
    shown = truncate(text, budget, model=encoding)
    assert tokens(shown, encoding) <= budget
    if tokens(text, encoding) <= budget:
        assert shown == text
    else:
        head, tail = re.split(r"\[[. ]*[\d,]+ char\w+ cut[. ]*\]\n?|…", shown)
        assert text.startswith(head)
        assert text.endswith(tail)


@seeded
@given(text=texts)
def test_truncate_leaves_an_exact_fit_unchanged(tokens, text):
    assert truncate(text, max(tokens(text), 16)) == text


@seeded
@given(result=results(), budget=budgets, encoding=encodings)
def test_render_keeps_the_budget_and_gives_plain_text(tokens, result, budget, encoding):
    shown = result.render(budget, model=encoding)
    assert 0 < tokens(shown, encoding) <= budget
    assert not {unicodedata.category(c) for c in set(shown) - {"\n", "\t"}} & {"Cc", "Cs"}


@seeded
@given(text=texts, budget=budgets, count=counters)
def test_the_budget_holds_by_any_counter(text, budget, count):
    assert count(truncate(text, budget, model=count)) <= budget
    assert count(Result(text=text, state_lost=True).render(budget, model=count)) <= budget


def unfold(text):
    lines = []
    for line in text.split("\n"):
        if match := re.fullmatch(r"\[the (\d) lines above, repeated (\d+) times\]", line):
            lines += lines[-int(match[1]) :] * (int(match[2]) - 1)
        elif match := re.fullmatch(r"(.*) \[repeated (\d+) times\]", line):
            lines += [match[1]] * int(match[2])
        else:
            lines.append(line)
    return lines


blocks = st.lists(st.sampled_from(["a", "ba", "c" * 30, "d" * 100 + "a"]), min_size=1, max_size=3)


@seeded
@given(
    groups=st.lists(st.builds(list.__mul__, blocks, st.integers(1, 50)), min_size=1, max_size=5),
    head=st.integers(0, 3000),
)
def test_folding_loses_no_line_wherever_the_two_ends_meet(groups, head):
    lines = [line for group in groups for line in group]
    text = "\n".join(lines)
    with patch.object(folding, "_PIECE_CHARS", 64):
        reader = folding.FoldingReader(text, 0, len(text), budget=10_000)
        reader.head(head)
        reader.tail(len(text) + 1)
        assert unfold(reader.whole()) == lines
