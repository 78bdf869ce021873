import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_sandbox._cli.escapes import PlainText, Screen

PIECES = [b"\x1b", b"\xc2", b"\x9d", b"\x9b", b"\x07", b"\x05", b"\0", b"\n"]
PIECES += [bytes([byte]) for byte in b"[]P_\\52;mta("]
chunks = st.lists(st.lists(st.sampled_from(PIECES), min_size=1).map(b"".join))


@given(chunks)
def test_plain_text_has_no_control_code_however_it_is_cut(chunks):
    shown = b"".join(map(PlainText(redraws=False), chunks)).decode()
    assert shown.replace("\n", "").isprintable()


@given(chunks)
def test_a_screen_gets_only_whole_sequences_that_draw(chunks):
    shown = b"".join(map(Screen(), chunks)).decode()
    assert not re.search(r"[\x05\x80-\x9f]|\x1b(?!\[[0-?]*[ -/]*[@-su-~]|\([0-B])", shown)


@pytest.mark.parametrize("size", [1, 3, 100])
def test_drawing_survives_any_cut(size):
    sent = "\x1b[1;31mé\x1b]0;title\x07\x1b[2J\x1bPq\x1b\\\x1b[21t\x1b(B!".encode()
    shown = map(Screen(), (sent[at : at + size] for at in range(0, len(sent), size)))
    assert b"".join(shown).decode() == "\x1b[1;31mé\x1b[2J\x1b(B!"
