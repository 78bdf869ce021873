import base64
import random
import re

import pytest

from agent_sandbox import Result, truncate

MARKER = re.compile(r"\[\.\.\. ([\d,]+) characters cut \.\.\.\]\n?")
LONG = {
    "lines": lambda: "".join(f"line {n}\n" for n in range(100_000)),
    "CJK": lambda: "数据已经加载、正在计算平均值。" * 20_000,
    "emoji": lambda: "🙂🦀🧪" * 50_000,
    "base64": lambda: base64.b64encode(random.Random(0).randbytes(300_000)).decode(),
    "one line of 10 MB": lambda: "x" * 10_000_000,
    "uneven": lambda: "=" * 5000 + "🧪" * 5000 + "-" * 3000,
}


@pytest.mark.parametrize("kind", LONG)
def test_long_text_fills_the_budget_with_its_head_and_tail(tokens, kind):
    text = LONG[kind]()
    for budget in (200, 2000):
        shown = truncate(text, budget)
        head, missing, tail = MARKER.split(shown)
        assert head and text.startswith(head)
        assert tail and text.endswith(tail)
        assert len(head) + int(missing.replace(",", "")) + len(tail) == len(text)
        assert 0.9 * budget <= tokens(shown) <= budget
        assert 0.9 * budget <= tokens(Result(text=text).render(budget)) <= budget


def test_the_smallest_budget_still_marks_the_cut(tokens):
    shown = truncate(LONG["lines"](), 16)
    assert "cut" in shown
    assert tokens(shown) <= 16


def test_lines_are_kept_whole_where_that_is_cheap():
    lines = truncate(LONG["lines"](), 500).splitlines()
    (other,) = (line for line in lines if not re.fullmatch(r"line \d+", line))
    assert MARKER.fullmatch(other)


@pytest.mark.parametrize("cluster", ["👨‍👩‍👧", "e\u0301\u0323", "👍🏽", "🇯🇵", "❤️"])
def test_what_displays_as_one_character_stays_whole(cluster):
    for budget in range(60, 80):
        head, _, tail = MARKER.split(truncate(cluster * 1000, budget))
        assert (head + " " + tail).replace(cluster, "") == " "


def test_text_that_fits_is_not_even_cleaned():
    text = "\x1b[31mred\r\ud800" + " " * 50_000
    assert truncate(text, 500) is text


def test_a_cut_text_can_be_encoded():
    assert truncate("\ud800 and " * 1000, 50).startswith("\ufffd and")


def test_a_million_spaces_are_cut(tokens):
    assert 180 <= tokens(truncate(" " * 1_000_000, 200)) <= 200


def test_a_counter_with_no_room_for_anything_ends_the_search():
    assert truncate("text", 16, model=lambda text: 100) == ""
