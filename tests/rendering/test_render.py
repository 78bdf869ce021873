import re

import pytest

from agent_sandbox import Display, ErrorInfo, OutputFile, Result

LINES = "".join(f"line {n}\n" for n in range(100_000))
FRAMES = 'Traceback (most recent call last):\n  File "<cell 1>", line 3, in <module>\n    run()\n'
DEEP = FRAMES + "".join(f'  File "lib.py", line {n}, in f{n}\n    step()\n' for n in range(3000))
PATH = "/tmp/.output/7.txt"


def raised(name, message, output="", frames=FRAMES, **fields):
    trace = f"{frames}{name}: {message}\n"
    error = ErrorInfo(name=name.rpartition(".")[2], message=message, traceback=trace)
    return Result(status="error", error=error, exit_code=1, text=output + trace, **fields)


def exited(code, output=""):
    return Result(status="error", exit_code=code, text=output)


def test_what_fits_reads_as_it_would_in_a_terminal():
    assert Result(text="42", value="42").render() == "42"
    assert Result(text="42\n42", value="42").render() == "42\n42"
    assert raised("KeyError", "'a'", "hello\n").render() == f"hello\n{FRAMES}KeyError: 'a'"


def test_a_result_built_without_text_still_shows_its_fields():
    assert Result(stdout="out\n", stderr="err\n", value="3").render() == "out\nerr\n3"


@pytest.mark.parametrize("text", ["", "\n", "\x1b[0m"])
def test_no_output_is_a_sentence(text):
    assert Result(text=text).render(16) == "[The code ran and gave no output.]"


@pytest.mark.parametrize("frames", [FRAMES, DEEP], ids=["shallow", "deep"])
@pytest.mark.parametrize("budget", [200, 333, 2000])
def test_a_flood_then_an_exception_keeps_head_tail_and_exception(tokens, budget, frames):
    text = raised("ValueError", "bad row", LINES, frames, output_path=PATH).render(budget)
    assert text.startswith("line 0\n")
    assert "line 99999\n" in text
    assert text.endswith(f"{frames.splitlines()[-1]}\nValueError: bad row")
    assert re.search(rf"1,08\d,\d+ characters cut; grep or read {PATH}", text)
    assert 0.9 * budget <= tokens(text) <= budget


def test_the_smallest_budget_goes_to_the_exception():
    assert "ValueError: bad row" in raised("ValueError", "bad row", LINES, DEEP).render(16)


@pytest.mark.parametrize("budget", [16, 50, 500])
def test_a_huge_message_does_not_push_out_the_exceptions_name(budget):
    text = raised("json.JSONError", "word " * 500_000, LINES).render(budget)
    assert text.count("json.JSONError: word") == 1


def test_an_exception_whose_line_differs_from_its_message_is_shown_once():
    trace = '  File "<cell>", line 1\n    x =\n       ^\nSyntaxError: invalid syntax'
    error = ErrorInfo(
        name="SyntaxError", message="invalid syntax (<cell>, line 1)", traceback=trace
    )
    assert Result(status="error", error=error, text=trace).render() == trace


def test_the_value_comes_before_the_output():
    value = repr(list(range(100)))
    text = Result(text=LINES + value, value=value).render(500)
    assert text.startswith("line 0\n")
    assert text.endswith(f"line 99999\n{value}")


def test_a_huge_value_leaves_short_output_whole(tokens):
    value = repr(tuple(range(100_000)))
    text = Result(text=f"loaded\n{value}", value=value).render(300)
    assert text.startswith("loaded\n(0, 1, 2")
    assert text.endswith("99999)")
    assert 270 <= tokens(text) <= 300


def test_a_timeout_shows_where_the_code_was_and_what_to_do():
    advice = "The code ran for over 60 s. Do less in a call."
    trace = f"{FRAMES}KeyboardInterrupt"
    error = ErrorInfo(name="Timeout", message=advice, traceback=trace)
    result = Result(status="timeout", error=error, text=LINES + trace, exit_code=None)
    assert result.render(200).endswith(f"line 99999\n{trace}\nTimeout: {advice}")
    assert result.render(16).startswith("Timeout: The code ran")


def test_every_failure_is_told():
    assert exited(3, "oops\n").render() == "oops\n[Failed with exit code 3.]"
    assert exited(1).render() == "[Failed with exit code 1, and no output.]"
    assert "exit code 3" in exited(3, LINES).render(16)
    assert Result(status="evicted", text="hello").render() == "hello\n[Status: evicted]"
    assert Result(status="error", exit_code=None).render() == "[The call failed.]"
    left = Result(status="error", exit_code=3, error=ErrorInfo(name="SystemExit", message="3"))
    assert left.render() == "SystemExit: 3\n[Failed with exit code 3.]"


@pytest.mark.parametrize("budget", [16, 2000])
def test_lost_state_is_told_even_when_the_call_went_well(budget):
    assert "variables and imports are gone" in Result(text=LINES, state_lost=True).render(budget)


def test_notes_files_and_displays_survive_a_flood():
    result = Result(
        text=LINES,
        notes=["example.com is blocked."] * 2,
        files=[OutputFile(path=f"/outputs/{n}.csv", size=1200) for n in range(5000)],
        displays=[Display(mime=m, data=b"<b>") for m in ("image/png", "image/jpeg", "text/html")],
    )
    assert result.render(200).splitlines()[-3:] == [
        "[example.com is blocked.]",
        "[Displayed 2 images, 1 HTML output.]",
        "[Saved /outputs/0.csv (1,200 bytes) and 4,999 more.]",
    ]


def test_the_marker_owns_up_to_output_that_was_dropped_earlier():
    assert "cut, and 7,000 bytes dropped" in Result(text=LINES, dropped_bytes=7000).render(200)


def test_every_field_may_be_enormous_at_once(tokens):
    junk = "\x1b[31m語 \ud800x\x00\n" + "ab " * 500_000
    result = Result.model_construct(
        status=junk,
        text=junk,
        value=junk,
        error=ErrorInfo.model_construct(name=junk, message=junk, traceback=junk),
        notes=[junk, *map(str, range(5000))],
        files=[OutputFile.model_construct(path=junk, size=1)] * 5000,
        displays=[Display.model_construct(mime=junk, data=b"")] * 5000,
        output_path=junk,
        state_lost=True,
    )
    for budget in (16, 200, 2000):
        text = result.render(budget)
        assert tokens(text) <= budget
        assert text.replace("\n", "").isprintable()
    assert "grep" not in text


@pytest.mark.parametrize("unit", ["row {}\n", "{}, ", "\x1b[1m{}\x1b[0m\n"])
def test_the_text_that_is_tokenised_follows_the_budget_and_not_the_output(tokens, unit):
    def tokenised(text):
        sizes = []
        Result(text=text).render(500, model=lambda s: sizes.append(len(s)) or tokens(s))
        return sum(sizes)

    small = "".join(map(unit.format, range(10_000)))
    assert tokenised(small * 200) < 2 * tokenised(small) < 100 * 500


@pytest.mark.parametrize(
    ("result", "advice"),
    [
        (raised("ModuleNotFoundError", "No module named 'torch'"), "module is not installed"),
        (exited(127, "bash: line 1: jq: command not found\n"), "program is not installed"),
        (exited(127, "sh: 1: jq: not found\n"), "program is not installed"),
        (raised("CalledProcessError", "127", "bash: jq: command not found\n"), "not installed"),
        (raised("URLError", "[Errno -3] Temporary failure in name resolution"), "no hosts but"),
        (exited(6, LINES + "curl: (6) Could not resolve host: example.com\n"), "no hosts but"),
        (raised("OSError", "[Errno 30] Read-only file system: '/a'"), "Write under /workspace"),
        (raised("OSError", "[Errno 28] No space left on device"), "disk is full"),
        (raised("RuntimeError", "can't start new thread"), "limit on processes"),
        (exited(254, "bash: fork: retry: Resource temporarily unavailable"), "limit on processes"),
        (raised("EOFError", "EOF when reading a line"), "input()"),
    ],
)
def test_a_failure_that_can_be_mended_says_how(result, advice):
    last = result.render(200).splitlines()[-1]
    assert last.startswith("[Hint: ")
    assert advice in last


@pytest.mark.parametrize(
    "result",
    [
        Result(text="old log: No space left on device"),
        raised("KeyError", "'a'", "old log: No space left on device\n"),
        raised("EOFError", "Ran out of input"),
        raised("OSError", "Network is unreachable", notes=["example.com is blocked."]),
    ],
)
def test_no_hint_is_given_where_it_could_mislead(result):
    assert "Hint" not in result.render()


@pytest.mark.parametrize("message", ["Denied: too risky", "too risky"])
def test_a_denial_is_named_once(message):
    error = ErrorInfo(name="Denied", message=message)
    assert Result(status="denied", error=error, exit_code=None).render() == "Denied: too risky"
