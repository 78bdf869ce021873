import re

import pytest

from agent_sandbox import Result

WARNING = "app.py:7: UserWarning: slow path\n"
ROWS = "".join(f"row {n}\n" for n in range(5000))
BAR = "".join(f"\r{n:>5}/5000 |{'█' * (n // 250):<20}|" for n in range(5001))
LAST_STATE = BAR.rpartition("\r")[2]


def shown(text):
    return Result(text=text).render(500)


NOISE = {
    "redraws": (BAR + "\n", LAST_STATE),
    "redraws that end in a return": (BAR + "\r\x1b[K\n", LAST_STATE),
    "a shorter redraw": ("downloading\rdone\n", "done"),
    "redraws by escape": ("one\x1b[2K\x1b[1Gtwo\n", "two"),
    "a spinner": ("wait |\b/\b-\b\\\bok\n", "wait ok"),
    "Windows lines": ("a\r\nb\r\n", "a\nb"),
    "colours": ("\x1b[1;31mred\x1b[0m \x1b(Bplain\x1b[?25h\n", "red plain"),
    "a link": ("\x1b]8;;file:///a\x1b\\name\x1b]8;;\x07\n", "name"),
    "controls": ("a\x00\x07\x7f\x85\u202eb\tc\ud800\n", "ab\tc\ufffd"),
    "one warning": (WARNING * 5000, f"{WARNING[:-1]} [repeated 5,000 times]"),
    "a coloured one": (f"\x1b[33m{WARNING}" * 5000, f"{WARNING[:-1]} [repeated 5,000 times]"),
    "a warning of two lines": (
        f"{WARNING}  warn(text)\n" * 5000,
        f"{WARNING}  warn(text)\n[the 2 lines above, repeated 5,000 times]",
    ),
    "a repeat after a line that ends alike": (
        "not ok\n" + "ok\n" * 999,
        "not ok\nok [repeated 999 times]",
    ),
    "blank lines": ("a\n" + "\n" * 9000 + "b\n", "a\n[9,000 blank lines]\nb"),
    "a few short repeats, which are data": ("0\n" * 10, "\n".join("0" * 10)),
}


@pytest.mark.parametrize("kind", NOISE)
def test_noise_is_folded_wherever_it_is(kind):
    text, expected = NOISE[kind]
    assert shown(text) == expected
    assert shown(text + ROWS).startswith(f"{expected}\nrow 0\n")
    assert shown(ROWS + text).endswith(f"row 4999\n{expected}")


def test_a_last_repeat_without_a_newline_is_counted():
    text = (WARNING * 5000).rstrip()
    assert shown(text) == f"{WARNING[:-1]} [repeated 5,000 times]"
    assert shown(ROWS + text).endswith(f"row 4999\n{WARNING[:-1]} [repeated 5,000 times]")


def test_folding_comes_before_cutting_so_a_line_between_floods_survives():
    assert shown(WARNING * 5000 + "accuracy 0.93\n" + BAR).splitlines()[1] == "accuracy 0.93"


def test_a_million_spaces_are_one_count():
    assert shown(" " * 1_000_000) == "[' ' repeated 1,000,000 times]"
    assert shown(ROWS + " " * 1_000_000).endswith("row 4999\n[' ' repeated 1,000,000 times]")


def test_a_flood_beyond_reach_is_still_accounted_for():
    text = shown(WARNING * 500_000)
    first, cut, last = (int(n.replace(",", "")) for n in re.findall(r"([\d,]+) [tc]", text))
    assert (first + last) * len(WARNING) + cut == 500_000 * len(WARNING)


def test_a_bar_beyond_reach_still_shows_its_last_state():
    assert shown(BAR * 40).endswith(f"cut ...]\n{LAST_STATE}")


def test_an_escape_is_not_halved_on_a_long_line():
    for shift in range(12):
        assert shown("a" * shift + "\x1b[38;5;196mb" * 1000) == "a" * shift + "b" * 1000


@pytest.mark.parametrize("unit", ["\x1b]", "\x1b[;", "\x1b", "\r", "a\b", "\x00\x01"])
def test_a_flood_of_broken_escapes_leaves_none(unit):
    text = shown("start\n" + unit * 300_000 + "\nend")
    assert text.startswith("start\n")
    assert text.endswith("end")
    assert text.replace("\n", "").isprintable()
