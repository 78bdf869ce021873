import math

import pytest

from agent_sandbox import InvalidArgumentError, Result, count_tokens, truncate
from agent_sandbox._rendering import counting

SAMPLE = "Привет, 世界! It's x = {'a': 12345}  \n\n\tdone <|endoftext|> QUJD9REVG\n"


@pytest.mark.parametrize(
    ("model", "encoding"),
    [
        (None, "o200k_base"),
        ("gpt-4o", "o200k_base"),
        ("gpt-oss-20b", "o200k_base"),
        ("gpt-4", "cl100k_base"),
        ("cl100k_base", "cl100k_base"),
        ("openai/gpt-4", "cl100k_base"),
        ("openai:gpt-4", "cl100k_base"),
    ],
)
def test_a_name_selects_its_encoding(tokens, model, encoding):
    assert tokens(SAMPLE, "o200k_base") != tokens(SAMPLE, "cl100k_base")
    assert count_tokens(SAMPLE, model=model) == tokens(SAMPLE, encoding)


def test_a_model_that_tiktoken_lacks_gets_a_margin(tokens):
    model = "claude-sonnet-4-5"
    text = "".join(f"{n} {SAMPLE}" for n in range(500))
    assert count_tokens(text, model=model) == math.ceil(1.3 * tokens(text))
    for shown in truncate(text, 1300, model=model), Result(text=text).render(1300, model=model):
        assert 900 <= tokens(shown) <= 1000


def test_special_tokens_count_as_text(tokens):
    assert count_tokens("<|endoftext|>") == tokens("<|endoftext|>") > 1
    assert Result(text="<|endoftext|>").render() == "<|endoftext|>"


def test_a_million_spaces_do_not_make_tiktoken_panic():
    assert count_tokens(" " * 1_000_000) == pytest.approx(1_000_000 / 128, abs=2)


@pytest.mark.parametrize("encoding", ["o200k_base", "cl100k_base"])
@pytest.mark.parametrize("unit", [SAMPLE, "QUJD9REVGx", "word\n\n"])
def test_counting_in_slices_is_exact(tokens, monkeypatch, encoding, unit):
    monkeypatch.setattr(counting, "_SLICE_CHARS", 101)
    monkeypatch.setattr(counting, "_BOUNDARY_SEARCH_CHARS", 50)
    assert count_tokens(unit * 200, model=encoding) == tokens(unit * 200, encoding)


@pytest.mark.parametrize("budget", [15, 0, -1, 100.0, "100", None, True])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(InvalidArgumentError, match="at least 16"):
        truncate("text", budget)
    with pytest.raises(InvalidArgumentError, match="at least 16"):
        Result().render(budget)


@pytest.mark.parametrize("text", [b"bytes", None, ["text"]])
def test_only_a_str_is_text(text):
    with pytest.raises(InvalidArgumentError, match="must be a str"):
        count_tokens(text)
    with pytest.raises(InvalidArgumentError, match="must be a str"):
        truncate(text, 100)


@pytest.mark.parametrize("model", [4, "", b"gpt-4", str.split, lambda text: -1, lambda text: 1.5])
def test_a_bad_model_is_refused(model):
    with pytest.raises(InvalidArgumentError, match="model"):
        count_tokens("text", model=model)
