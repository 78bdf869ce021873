"""The drivers' messages, and what the guest program makes of replies that the code forges."""

import io
import json

import pytest

from agent_sandbox._protocol.codec import ProtocolError, validator_for
from runtime.drivers import messages

validate = validator_for(messages.Reply)
# The driver's pipe for replies is an argument of its command.
FORGE = """
import json
with open(open("/proc/self/cmdline").read().split("\\0")[-3], "w") as pipe:
    print(json.dumps({reply}), file=pipe)
"""


def test_requests_survive_a_round_trip():
    requests = [
        messages.Run("/run/out", "/run/err", "print('\u00e9')\n".encode()),
        messages.Run("/run/out", "/run/err", b""),
        messages.Preload(["numpy"]),
        messages.Configure({"A": "b c\n"}),
        messages.Reconfigure({}),
        messages.Interrupt(),
    ]
    pipe = io.BytesIO(b"".join(map(messages.encode_request, requests)))
    for sent in requests:
        received = messages.read_request(pipe)
        assert (type(received), received) == (type(sent), sent)
    assert messages.read_request(pipe) is None


@pytest.mark.parametrize(
    "reply",
    [
        {"type": "ready"},
        {"type": "display", "mime": "image/png", "base64": "AA=="},
        {"type": "result", "exit_code": 0},
        {"type": "result", "exit_code": 1, "value": "1", "error": {"name": "E"}},
        {"type": "problem", "message": "no"},
    ],
)
def test_replies_survive_a_round_trip(reply):
    assert validate(json.loads(messages.encode_reply(reply))) == reply


@pytest.mark.parametrize(
    "reply",
    [
        [],
        {},
        {"type": "unknown"},
        {"type": "result"},
        {"type": "ready", "exit_code": 0},
        {"type": "result", "exit_code": "0"},
        {"type": "result", "exit_code": 0, "value": 1},
        {"type": "result", "exit_code": 0, "error": {"status": "denied"}},
        {"type": "display", "mime": ["image/png"], "base64": ""},
    ],
)
def test_an_improper_reply_is_refused(reply):
    with pytest.raises(ProtocolError):
        validate(reply)


@pytest.mark.only_on("gvisor")
@pytest.mark.parametrize(
    ("reply", "exit_code"),
    [
        ("dict(type='result', exit_code=-1)", 1),
        ("dict(type='result', exit_code=256)", 1),
        ("dict(type='result', exit_code='3')", 0),
        ("dict(type='ready')", 1),
        ("dict(type='display', mime='a/' + 'b' * 300_000, base64='')", 0),
        ("dict(type='display', mime='a/b', base64='A' * 24 * 2**20)", 0),
        ("dict(type='result', exit_code=3, value='x' * 17 * 2**20)", 3),
    ],
)
def test_a_reply_that_the_code_forges_does_not_cost_the_sandbox(make_sandbox, reply, exit_code):
    result = make_sandbox(memory_mb=256).run_code(FORGE.format(reply=reply))
    assert (result.exit_code, result.state_lost, result.displays) == (exit_code, False, [])
