"""The host's end of the channel, and its reading of a call, against whatever a guest may send."""

import asyncio
import json
import os
import socket
from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_sandbox import Policy, Result
from agent_sandbox._client.calls import Call
from agent_sandbox._client.guest import Guest
from agent_sandbox._client.listings import Listing
from agent_sandbox._protocol.channel import HostChannel
from agent_sandbox._protocol.frames import (
    MAX_PAYLOAD,
    VERSION,
    Kind,
    ProtocolError,
    decode_note,
    encode,
    encode_note,
)
from agent_sandbox._protocol.stream import CREDIT, WINDOW, ChannelBroken, StreamClosed
from tests.fuzz.strategies import any_text, cut_up, damaged, json_values, mostly, spelled

FLAGS = ("timed_out", "died", "state_lost", "killed_for_memory", "memory_ran_out")


def hello(session):
    return encode(Kind.HELLO, 0, encode_note({"version": VERSION, "session": session}))


def depth_of(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@given(json_values, st.integers(25, 35), spelled("[", "}", '"', "\\", most=80))
def test_a_note_is_refused_for_its_real_depth_whatever_its_strings_hold(value, levels, text):
    for _ in range(levels):
        value = {text: value}
    if depth_of(value) > 32:
        with pytest.raises(ProtocolError, match="nested"):
            decode_note(encode_note(value))
    else:
        assert decode_note(encode_note(value)) == json.loads(json.dumps(value))


@given(damaged(json_values.map(lambda value: encode_note({"a": value}))))
def test_a_damaged_note_is_an_object_or_a_protocol_error(payload):
    with suppress(ProtocolError):
        assert isinstance(decode_note(payload), dict)


ids = mostly(st.sampled_from([1, 2, 3]), st.integers(0, 6))
payloads = st.sampled_from([b"", b"{}", b"{", CREDIT.pack(128), bytes(MAX_PAYLOAD)])
kinds = mostly(
    st.sampled_from([kind for kind in Kind if kind > Kind.CREDIT]), st.sampled_from(Kind)
)
frames = st.builds(encode, kinds, ids, payloads)
host_moves = st.tuples(st.sampled_from(["open", "close", "read", "write", "quiesce"]), ids)


@given(st.lists(mostly(frames, damaged(frames)) | host_moves, min_size=5, max_size=40))
def test_no_order_of_events_makes_the_channel_raise_hoard_or_leave_a_waiter_behind(events):
    async def play(ours):
        host, streams, waiters = HostChannel("one"), [], []
        host.on_stream = streams.append
        host.connect(ours)
        streams += [host.open(), host.open()]
        host._receive(hello("one") + encode(Kind.OPEN, 2))
        for event in events:
            if isinstance(event, bytes):
                host._receive(event)
            elif event[0] == "open":
                streams.append(host.open())
            elif event[0] == "close":
                streams[event[1] % len(streams)].close()
            else:
                stream = streams[event[1] % len(streams)]
                work = {"read": stream.receive, "write": lambda s=stream: s.send(bytes(WINDOW))}
                waiters.append(asyncio.create_task(work.get(event[0], host.quiesce)()))
            await asyncio.sleep(0)
            for stream in streams:
                assert sum(len(payload) for _, payload in stream._inbox) <= WINDOW
            if host.broken is not None:
                assert host.broken.startswith("it broke the protocol with")
                break
        host.abort("the test is over")
        for _ in range(3):
            await asyncio.sleep(0)
        assert all(waiter.done() for waiter in waiters)
        for error in filter(None, (waiter.exception() for waiter in waiters)):
            assert isinstance(error, ChannelBroken | ProtocolError | StreamClosed)

    quiesces = [event for event in events if event[0] == "quiesce"]
    events = [event for event in events if event not in quiesces] if quiesces[1:] else events
    ours, theirs = socket.socketpair()
    with ours, theirs:
        asyncio.run(play(ours))


paths = spelled("a", "b", "/", ".", "..", "\0", "\\", "\udcff", "\ud800")
entries = st.tuples(
    mostly(paths, json_values),
    mostly(st.integers(0, 9), json_values),
    mostly(st.booleans(), json_values),
)
endings = st.fixed_dictionaries(
    dict.fromkeys(FLAGS, mostly(st.booleans(), mostly(st.just(False), json_values))),
    optional={
        "exit_code": mostly(st.integers(0, 255), json_values),
        "output_path": mostly(st.just("/run/sandbox/output/1.txt"), json_values),
    },
)
notes = st.one_of(
    st.builds(
        dict, text=mostly(st.sampled_from(["value", "name", "message", "traceback"]), json_values)
    ),
    st.builds(dict, display=mostly(st.just("image/png") | any_text, json_values)),
    st.builds(dict, files=mostly(st.lists(entries, max_size=1), json_values)),
    st.builds(dict, errno=json_values, problem=json_values),
)
said = st.tuples(st.just(Kind.NOTE), notes.map(encode_note)) | st.tuples(
    st.sampled_from([Kind.DATA, Kind.STDERR, Kind.BLOB]), st.binary(max_size=30)
)


@st.composite
def answers(draw):
    items = [*draw(st.lists(said, max_size=6)), (Kind.NOTE, encode_note({"ended": draw(endings)}))]
    return b"".join(encode(kind, 1, payload) for kind, payload in items)


@given(cut_up(mostly(answers(), damaged(answers()))))
def test_any_answer_to_a_call_makes_a_sound_result(pieces):
    async def play(ours):
        never = asyncio.get_running_loop().create_future()
        machine = SimpleNamespace(
            close=lambda: asyncio.sleep(0), process=SimpleNamespace(exited=never)
        )
        guest, call = Guest(machine), Call(Policy(max_output_bytes=16), 600, None)
        guest.channel.connect(ours)
        running = asyncio.create_task(call.run(guest, "run_code", None))
        for piece in (hello(guest.channel._session), *pieces):
            await asyncio.sleep(0)
            if not guest.lost:
                guest.channel._receive(piece)
        await guest.close()
        await running
        return Result(**call.outcome())

    ours, theirs = socket.socketpair()
    with ours, theirs:
        result = asyncio.run(play(ours))
    assert result.status in ("ok", "error", "timeout", "out_of_memory", "lost")
    assert result.status != "lost" or result.state_lost
    assert Result.model_validate_json(result.model_dump_json()) == result
    assert len(result.render(200, model=len)) <= 200


@given(entries)
def test_a_listed_path_stays_beneath_its_folder(entry):
    with suppress(ProtocolError):
        (listing := Listing(1)).add({"files": [list(entry)]})
        (path,) = listing.entries
        assert os.path.normpath(os.path.join("/folder", path)) == f"/folder/{path}"
        assert b"\0" not in os.fsencode(path)
