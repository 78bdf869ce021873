"""Inputs that are nearly right, since random bytes never get past a parser's first check."""

from itertools import pairwise

from hypothesis import strategies as st

any_text = st.text(st.characters() | st.sampled_from('\ud800\udc80\0\x1b"\\[{./'), max_size=12)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | any_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(any_text, inner, max_size=3),
    max_leaves=6,
)


def mostly(usual, unusual):
    return st.integers(0, 7).flatmap(lambda roll: unusual if roll == 7 else usual)


def spelled(*pieces, most=6):
    """Strings or bytes that are strung together from those pieces."""
    return st.lists(st.sampled_from(pieces), max_size=most).map(pieces[0][:0].join)


@st.composite
def damaged(draw, whole):
    data = bytearray(draw(whole))
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 4))] = draw(st.binary(max_size=4))
    return bytes(data)


@st.composite
def cut_up(draw, whole):
    """The pieces of some bytes, none of them empty."""
    data = draw(whole)
    cuts = sorted({0, len(data), *draw(st.lists(st.integers(0, len(data)), max_size=5))})
    return [data[start:end] for start, end in pairwise(cuts)]
