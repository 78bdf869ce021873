import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_sandbox._protocol.codec import ProtocolError
from agent_sandbox._protocol.frames import HEADER, MAX_PAYLOAD, Decoder, Frame, Kind, encode

frames = st.builds(Frame, st.sampled_from(Kind), st.integers(0, 2**32 - 1), st.binary(max_size=300))


@given(st.lists(frames), st.integers(1, 50))
def test_frames_survive_being_split_anywhere(sent, step):
    wire, decoder = b"".join(encode(*frame) for frame in sent), Decoder()
    received = [f for at in range(0, len(wire), step) for f in decoder.feed(wire[at : at + step])]
    assert received == sent


@given(st.binary())
def test_any_bytes_give_a_prefix_of_frames_or_a_protocol_error(wire):
    received = []
    try:
        received.extend(Decoder().feed(wire))
    except ProtocolError:
        assert len(wire) >= HEADER.size
    assert wire.startswith(b"".join(encode(*frame) for frame in received))


@pytest.mark.parametrize("length", [MAX_PAYLOAD + 1, 2**31, 2**32 - 1])
def test_a_huge_length_is_refused_before_any_of_it_is_kept(length):
    with pytest.raises(ProtocolError, match=str(length)):
        list(Decoder().feed(HEADER.pack(Kind.DATA, 1, length)))
