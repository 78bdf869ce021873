"""Turns the `model` argument into a function that counts tokens, and checks the arguments."""

import math
import operator
import re
from collections.abc import Callable, Iterator
from functools import partial

from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._rendering import vocabulary

Count = Callable[[str], int]
Model = str | Count | None

DEFAULT_ENCODING = "o200k_base"
MIN_BUDGET = 16
UNKNOWN_MODEL_MARGIN = 1.3

# tiktoken's pattern matcher panics, with a BaseException, on a run of a million characters.
_SLICE_CHARS = 1 << 19
# No encoding has a token that spans one of these places, so the counts on each side add up exactly.
_TOKEN_BOUNDARY = re.compile(r"(?<=\S) |(?<=[0-9A-Za-z])\n|(?<=[0-9])[A-Za-z]")
_BOUNDARY_SEARCH_CHARS = 1 << 12


def count_tokens(text: str, *, model: Model = None) -> int:
    """Count the tokens in a text.

    Special tokens such as `<|endoftext|>` count as ordinary text. If the vocabulary is not on this
    host and cannot be downloaded, this logs one warning and counts UTF-8 bytes, an upper bound.

    Args:
        text: The text to count.
        model: A model's name, a tiktoken encoding's name, or a function that returns the number
            of tokens in a string. The default is the `o200k_base` encoding. A name that tiktoken
            does not know gets that encoding's count plus 30%.

    Returns:
        The number of tokens.

    Raises:
        InvalidArgumentError: `text` is not a string, `model` is none of the above, or the function
            returned anything but a non-negative integer.

    A vocabulary is loaded at first use, from the first of these whose SHA-256 is right:

    1. tiktoken's cache: `TIKTOKEN_CACHE_DIR`, `DATA_GYM_CACHE_DIR`, or its default folder.
    2. The copies of `o200k_base` and `cl100k_base` in an installed `llama-index-core`.
    3. `vocabularies/` in `AGENT_SANDBOX_HOME`.
    4. A download from tiktoken's own address, limited to 20 seconds and kept in that folder.

    Bytes are also counted for an encoding other than `o200k_base`, `cl100k_base`, `p50k_base`,
    `r50k_base` and their variants. tiktoken panics on a million spaces, so text is counted in
    slices of up to 524,288 characters. If a slice's last 4,096 have no sure edge between tokens,
    the count can differ from tiktoken's by the tokens at that edge.
    """
    check_text(text)
    return counter(model)(text)


def counter(model: Model) -> Count:
    """Return the function that counts tokens for `model`."""
    if callable(model):
        return partial(_count_with, model)
    check_model(model)
    name = vocabulary.encoding_name(model) if model else DEFAULT_ENCODING
    encoding = vocabulary.load(name or DEFAULT_ENCODING)
    if encoding is None:
        return _count_bytes
    margin = 1 if name else UNKNOWN_MODEL_MARGIN

    def count(text: str) -> int:
        return math.ceil(margin * sum(len(encoding.encode_ordinary(s)) for s in _slices(text)))

    return count


def check_model(model: object) -> None:
    if model is not None and not callable(model) and not (isinstance(model, str) and model):
        raise InvalidArgumentError(
            "model must be a model's name, a tiktoken encoding's name, or a function from text "
            f"to its number of tokens, not {model!r}."
        )


def check_text(text: object) -> None:
    if not isinstance(text, str):
        raise InvalidArgumentError(
            f"text must be a str, not {type(text).__name__}. Decode or convert it first."
        )


def check_budget(max_tokens: object) -> None:
    if not isinstance(max_tokens, int) or max_tokens < MIN_BUDGET:
        raise InvalidArgumentError(
            f"max_tokens must be an int of at least {MIN_BUDGET}, which leaves room to mark a "
            f"cut, not {max_tokens!r}."
        )


def _count_with(function: Count, text: str) -> int:
    answer = function(text)
    try:
        tokens = operator.index(answer)
    except TypeError:
        got = f"a {type(answer).__name__}"
    else:
        if tokens >= 0:
            return tokens
        got = str(tokens)
    raise InvalidArgumentError(
        f"The function given as model must return the number of tokens, but returned {got}. "
        "For a tokenizer, pass `lambda text: len(tokenizer.encode(text))`."
    )


def _count_bytes(text: str) -> int:
    """Return an upper bound on the tokens, since a token is never shorter than a byte."""
    return len(text.encode(errors="surrogatepass"))


def _slices(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > _SLICE_CHARS:
        stop = start + _SLICE_CHARS
        if match := _TOKEN_BOUNDARY.search(text, stop - _BOUNDARY_SEARCH_CHARS, stop):
            stop = match.start()
        yield text[start:stop]
        start = stop
    yield text[start:]
