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
from agent_sandbox._protocol.byte_stream import SocketStream
from agent_sandbox._protocol.channel import HostChannel
from agent_sandbox._protocol.codec import ProtocolError, decode_message, encode_message
from agent_sandbox._protocol.frames import MAX_PAYLOAD, VERSION, Kind, encode
from agent_sandbox._protocol.messages import FileBatch, Hello, RunCode, ToHost
from agent_sandbox._protocol.stream import CREDIT, WINDOW, ChannelBroken, StreamClosed
from tests.fuzz.strategies import any_text, cut_up, damaged, json_values, mostly, spelled

FLAGS = ("timed_out", "died", "state_lost", "killed_for_memory", "memory_ran_out")


def hello(channel_id):
    return encode(Kind.HELLO, 0, encode_message(Hello(version=VERSION, channel_id=channel_id)))


def unchecked(type_name, **fields):
    return json.dumps({"type": type_name, **fields}).encode()


def messages_of(type_name, **fields):
    return st.builds(unchecked, st.just(type_name), **fields)


def depth_of(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@given(json_values, st.integers(25, 35), spelled("[", "}", '"', "\\", most=80))
def test_a_message_is_refused_for_its_real_depth_whatever_its_strings_hold(value, levels, text):
    for _ in range(levels):
        value = {text: value}
    # One that is shallow enough gets as far as the check of its type.
    reason = "nested" if depth_of(value) > 32 else "unexpected type"
    with pytest.raises(ProtocolError, match=reason):
        decode_message(json.dumps(value).encode(), ToHost)


@given(spelled("[", "}", '"', "\\", most=80))
def test_brackets_in_a_string_arrive_unchanged(text):
    sent = RunCode(language="python", code="[" * 40 + text, timeout=1)
    assert decode_message(encode_message(sent), RunCode) == sent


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
        host.connect(SocketStream(ours))
        streams += [host.open(), host.open()]
        host.data_received(hello("one") + encode(Kind.OPEN, 2))
        for event in events:
            if isinstance(event, bytes):
                host.data_received(event)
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
    mostly(st.sampled_from([0o100644, 0o40755, 0o120777]), json_values),
    mostly(st.integers(-9, 9), json_values),
)
endings = st.fixed_dictionaries(
    dict.fromkeys(FLAGS, mostly(st.booleans(), mostly(st.just(False), json_values))),
    optional={
        "exit_code": mostly(st.integers(0, 255), json_values),
        "output_path": mostly(st.just("/run/sandbox/output/1.txt"), json_values),
    },
)
text_fields = st.sampled_from(["value", "name", "message", "traceback"])
messages = st.one_of(
    messages_of("CallText", field=mostly(text_fields, json_values)),
    messages_of("CallDisplay", mime=mostly(st.just("image/png") | any_text, json_values)),
    messages_of("FileBatch", files=mostly(st.lists(entries, max_size=1), json_values)),
    messages_of("Failure", errno=st.just(5) | json_values, problem=any_text | json_values),
)
chunks = st.tuples(st.sampled_from([Kind.DATA, Kind.STDERR, Kind.BLOB]), st.binary(max_size=30))
items = st.tuples(st.just(Kind.MESSAGE), messages) | chunks


@given(damaged(messages | json_values.map(lambda value: unchecked("Done", a=value))))
def test_a_damaged_message_is_one_that_a_guest_may_send_or_a_protocol_error(payload):
    with suppress(ProtocolError):
        assert isinstance(decode_message(payload, ToHost), ToHost)


@st.composite
def answers(draw):
    sent = draw(st.lists(items, max_size=6))
    sent.append((Kind.MESSAGE, unchecked("CallEnded", **draw(endings))))
    return b"".join(encode(kind, 1, payload) for kind, payload in sent)


@given(cut_up(mostly(answers(), damaged(answers()))))
def test_any_answer_to_a_call_makes_a_sound_result(pieces):
    async def play(ours):
        never = asyncio.get_running_loop().create_future()
        machine = SimpleNamespace(
            close=lambda: asyncio.sleep(0), process=SimpleNamespace(exited=never), outages=None
        )
        guest = Guest(machine)
        call = Call(Policy(max_output_bytes=16))
        guest.channel.connect(SocketStream(ours))
        request = RunCode(language="python", code="1", timeout=600)
        running = asyncio.create_task(call.run(guest, request))
        for piece in (hello(guest.channel._channel_id), *pieces):
            await asyncio.sleep(0)
            if not guest.lost:
                guest.channel.data_received(piece)
        await guest.close()
        await running
        return call.result()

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
        listing = Listing(1)
        listing.add(decode_message(unchecked("FileBatch", files=[entry]), FileBatch))
        (path,) = listing.entries
        assert os.path.normpath(os.path.join("/folder", path)) == f"/folder/{path}"
        assert b"\0" not in os.fsencode(path)
