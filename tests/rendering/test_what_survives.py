"""The budget goes to what a model needs: errors in a log, its own frames, the shape of data."""

import json

import pytest

from agent_sandbox import ErrorInfo, Result

WARNINGS = [f"src/m{n}.c:{n}:5: warning: unused variable 'error_{n}'" for n in range(3000)]
STEPS = [f"step {n} took {n % 7} ms" for n in range(3000)]


def with_middle(lines, *middle):
    half = len(lines) // 2
    text = "\n".join([*lines[:half], *middle, *lines[half:]])
    return Result(status="error", exit_code=1, text=text)


@pytest.mark.parametrize("budget", [300, 2000])
@pytest.mark.parametrize(
    "line",
    [
        "src/x.c:9:1: error: expected ';' before 'return'",
        "x.c:(.text+0x1f): undefined reference to `parse'",
        "FAILED tests/test_a.py::test_sum - assert 3 == 4",
        "E   KeyError: 'id'",
        "2025-01-01 12:00:00 ERROR worker lost its lease",
        "npm ERR! code ERESOLVE",
        "cp: cannot stat 'a.txt': No such file or directory",
    ],
)
def test_an_error_in_the_middle_survives_with_its_number(line, budget, tokens):
    text = with_middle(WARNINGS, line).render(budget)
    assert f"\n1501: {line}\n" in text
    assert tokens(text) <= budget


def test_an_error_in_the_middle_of_megabytes_survives():
    text = with_middle(STEPS * 100, "ValueError: bad row").render(500)
    assert "\n150001: ValueError: bad row\n" in text


def test_the_lines_that_explain_a_heading_come_with_it():
    text = with_middle(STEPS, "thread 'main' panicked at src/a.rs:3:5:", "out of range").render(500)
    assert "\n1502: out of range\n" in text


def test_one_error_of_each_kind_comes_before_repeats():
    followers = [f"src/m{n}.ts(1,2): error TS7006: Parameter 'p{n}' is any." for n in range(500)]
    cause = "src/db.ts(1,9): error TS2307: Cannot find module './client'."
    assert cause in with_middle(followers, cause).render(500)


def test_a_line_unlike_all_others_survives():
    assert "\n1501: best accuracy 0.93\n" in with_middle(STEPS, "best accuracy 0.93").render(500)


def test_a_log_with_nothing_to_tell_keeps_only_its_ends():
    assert "Among them" not in with_middle(WARNINGS).render(500)


def test_a_saved_line_is_cleaned_and_bounded():
    line = "\x1b[31m" + "x " * 400 + "a.c:1: error: \u202ehidden " + "y " * 5000
    (saved,) = [row for row in with_middle(STEPS, line).render(800).split("\n") if "error:" in row]
    assert saved.startswith("1501: …")
    assert "error: hidden" in saved
    assert len(saved) < 260


def test_what_fits_is_not_folded():
    text = "def f():\n" + "    total += compute_the_next_value(total)\n" * 5 + "    return total"
    assert Result(text=text).render(500) == text


@pytest.mark.parametrize("indent", [None, 2])
def test_huge_json_is_shown_by_its_shape(indent, tokens):
    rows = [{"id": n, "name": f"user {n}"} for n in range(100_000)]
    data = json.dumps({"page": 1, "rows": rows}, indent=indent)
    text = Result(text=data).render(2000)
    assert text == (
        f"[JSON of {len(data):,} characters, in outline:]\n"
        '{"page": 1, "rows": [{"id": 0, "name": "user 0"}, … 100,000 items in all …, '
        '{"id": 99999, "name": "user 99999"}]}'
    )
    assert tokens(text) < 100


@pytest.mark.parametrize("data", ["[" * 200_000 + "]" * 200_000, "[" + "9" * 400_000 + "]"])
def test_json_that_cannot_be_parsed_is_cut_like_any_text(data, tokens):
    text = Result(text=data).render(300)
    assert "outline" not in text
    assert tokens(text) <= 300


def test_a_huge_table_gives_its_size():
    table = "id,name,score\n" + "".join(f"{n},user {n},0.5\n" for n in range(50_000))
    text = Result(text=table).render(300)
    assert text.startswith("id,name,score\n0,user 0,0.5\n")
    assert "from a table of 50,001 lines and 3 columns" in text


def test_the_frames_of_libraries_are_folded_and_the_users_kept():
    def frame(path):
        return f'  File "{path}", line 3, in f\n    g()\n'

    own, callback = frame("<cell 1>"), frame("/workspace/rules.py")
    library = frame("/usr/local/lib/python3.11/site-packages/pandas/core/frame.py")
    heading = "Traceback (most recent call last):\n"
    trace = f"{heading}{own}{library * 4}{callback}KeyError: 'a'"
    error = ErrorInfo(name="KeyError", message="'a'", traceback=trace)
    result = Result(status="error", exit_code=1, error=error, text=trace)
    assert result.render() == f"{heading}{own}  [4 frames in pandas]\n{callback}KeyError: 'a'"


def test_json_a_little_over_the_budget_keeps_most_of_its_text():
    text = Result(text=json.dumps({"content": "x = 1; " * 800})).render(2000)
    assert text.count("x = 1") > 300


def test_an_error_among_the_lines_of_huge_json_survives():
    records = [{"id": n, "message": "fine"} for n in range(3000)]
    records[1500]["message"] = "AssertionError: boom"
    assert "AssertionError: boom" in Result(text=json.dumps(records, indent=2)).render(500)


def test_a_comma_in_quotes_or_in_a_sentence_makes_no_column():
    rows = "".join(f'{n},"Smith, J{n}",0\n' for n in range(3000))
    assert "3,000 lines and 3 columns" in Result(text=rows).render(500)
    log = "".join(f"10:00:00,{n} epoch {n}, loss 0.1, acc 0.5\n" for n in range(3000))
    assert "table" not in Result(text=log).render(500)
