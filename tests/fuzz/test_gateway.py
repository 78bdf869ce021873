"""The gateway between a guest and a server that are both made of bytes. Nothing is dialled."""

import asyncio
import base64
from contextlib import closing
from types import SimpleNamespace
from urllib.parse import unquote

import h11
from hypothesis import given
from hypothesis import strategies as st

from agent_sandbox import Policy, Secret
from agent_sandbox._gateway.access import Access, Blocked
from agent_sandbox._gateway.credentials import Credentials
from agent_sandbox._gateway.masking import Mask, spellings
from agent_sandbox._gateway.messages import serve
from agent_sandbox._gateway.relay import Relay
from agent_sandbox._gateway.reports import Attempt, Reports
from agent_sandbox._gateway.sniffing import sniff
from agent_sandbox._policy.secrets import placeholder
from tests.fuzz.strategies import cut_up, damaged, mostly, spelled
from tests.fuzz.streams import NO_LOG, Script
from tests.gateway.test_parsers import hello

VALUE = b"the-real-value"
STAND_IN = placeholder("KEY").encode()
POLICY = Policy(
    network=["GET api.test/v1/", "POST api.test/v1/", "open.test"],
    secrets={"KEY": Secret(VALUE.decode(), hosts=["api.test"])},
)
BODIES = [
    b"\r\n",
    b"Content-Length: 3\r\n\r\nabc",
    b"Transfer-Encoding: chunked\r\n\r\n3;x\r\nabc\r\n0\r\nHost: other.test\r\n\r\n",
    b"Content-Length: 0\r\n\r\nDELETE /admin HTTP/1.1\r\nHost: api.test\r\n\r\n",
    b"Content-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
]
request_headers = spelled(
    b"Authorization: Bearer %s\r\n" % STAND_IN,
    b"X-Other: %s\r\n" % STAND_IN,
    b"Authorization: Basic %s\r\n" % base64.b64encode(b"me:" + STAND_IN),
    b"Authorization: Basic \xff\r\n",
    b"Host: other.test\r\n",
    b"X_Forwarded_Host: other.test\r\n",
    b"Upgrade: websocket\r\n",
    b"Connection: close\r\n",
    b"Expect: 100-continue\r\n",
    b"Accept-Encoding: gzip\r\n",
    b"Range: bytes=1-2\r\n",
    b" folded\r\n",
    b"Content_Length: 1\r\n",
    most=3,
)
targets = spelled(b"a", b"/", b"..", b"%2e", b"%25", b";", b"\\", b"?", b"#", b"%ff")


@st.composite
def requests(draw, host):
    method = draw(
        mostly(
            st.sampled_from([b"GET", b"POST"]),
            st.sampled_from([b"HEAD", b"CONNECT", b"get", b"PUT"]),
        )
    )
    target = draw(
        mostly(st.just(b"/v1/"), st.sampled_from([b"/", b"/v1", b"*", b"http://other.test/v1/"]))
    )
    target += draw(mostly(st.just(b"a"), targets))
    version = draw(mostly(st.just(b"1.1"), st.sampled_from([b"1.0", b"2.0", b"0.9"])))
    head = b"%s %s HTTP/%s\r\nHost: %s\r\n" % (method, target, version, host.encode())
    head += draw(mostly(st.just(b"Authorization: Bearer %s\r\n" % STAND_IN), st.just(b"")))
    head += draw(st.just(b"") | request_headers)
    return head + draw(st.just(BODIES[0]) | st.sampled_from(BODIES))


@st.composite
def replies(draw):
    early = draw(mostly(st.just(b""), st.just(b"HTTP/1.1 100 %s\r\n\r\n" % VALUE)))
    status = draw(mostly(st.just(200), st.sampled_from([101, 204, 206, 304, 999])))
    headers = spelled(
        b"X: %s\r\n" % VALUE,
        VALUE + b": x\r\n",
        b"Content-Encoding: gzip\r\n",
        b"Connection: close\r\n",
        most=2,
    )
    at = draw(st.integers(1, len(VALUE) - 1))
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in (VALUE[:at], VALUE[at:]))
    bodies = [
        b"\r\n" + VALUE,
        b"Content-Length: %d\r\n\r\n%s" % (len(VALUE), VALUE),
        b"Transfer-Encoding: chunked\r\n\r\n%s0\r\nX: %s\r\n\r\n" % (chunks, VALUE),
    ]
    head = b"%sHTTP/1.1 %d %s\r\n%s" % (early, status, VALUE, draw(headers))
    return head + draw(st.sampled_from(bodies))


def conversation(data, host):
    """What the guest heard, what each connection to the server did, and the model's notes."""
    said = st.lists(requests(host), min_size=1, max_size=2).map(b"".join)
    guest = Script(data.draw(cut_up(mostly(said, damaged(said)))))
    servers = []
    reply = data.draw(cut_up(mostly(replies(), damaged(replies()))))
    reports = Reports(NO_LOG)

    async def dial(*_):
        servers.append(Script(reply))
        return servers[-1]

    dialer = SimpleNamespace(dial=dial)
    credentials = Credentials(POLICY.secrets)
    with closing(Relay(Access(POLICY), dialer, credentials, over_tls=True)) as relay:
        asyncio.run(serve(guest, relay.answer, Attempt(reports, host, 443)))
    return guest.heard, [server.heard for server in servers], "".join(reports.take_notes())


def only_request_in(heard):
    server = h11.Connection(h11.SERVER)
    server.receive_data(heard)
    request = server.next_event()
    while isinstance(server.next_event(), h11.Data):
        pass
    assert server.trailing_data[0] == b""
    return request


@given(st.data())
def test_only_allowed_requests_leave_and_the_secret_never_comes_back(data):
    guest, servers, notes = conversation(data, "api.test")
    assert VALUE not in guest and VALUE.decode() not in notes and notes.isprintable()
    for request in map(only_request_in, servers):
        path = unquote(unquote(request.target.decode().partition("?")[0]))
        assert request.method in (b"GET", b"POST")
        assert path.startswith("/v1/") and ".." not in path.replace("\\", "/").split("/")
        headers = dict(request.headers)
        assert headers[b"host"].lower().startswith(b"api.test")
        assert (headers[b"accept-encoding"], headers.get(b"range")) == (b"identity", None)
        assert {name for name, value in request.headers if VALUE in value} <= {b"authorization"}


@given(st.data())
def test_another_host_is_never_sent_the_secret(data):
    for heard in conversation(data, "open.test")[1]:
        assert VALUE not in heard and base64.b64encode(b"me:" + VALUE) not in heard


@given(
    damaged(st.sampled_from([hello("api.test"), hello(None), b"GET /a HTTP/1.1\r\n"])), st.data()
)
def test_a_verdict_on_a_tls_opening_does_not_change_with_later_bytes(opening, data):
    def verdict(start):
        try:
            return sniff(start)
        except Blocked:
            return ("tls", "blocked")

    early = verdict(opening[: data.draw(st.integers(0, len(opening)))])
    final = verdict(opening)
    if "tls" in (early or ()) + (final or ()):
        assert early in (None, final)


@given(
    st.text(
        st.characters(min_codepoint=33, max_codepoint=126, exclude_characters="*"),
        min_size=8,
        max_size=20,
    ),
    st.data(),
)
def test_no_spelling_of_any_secret_passes_the_mask(value, data):
    hidden = spellings(value)
    parts = st.sampled_from(sorted(hidden)) | st.binary(max_size=5) | st.just(b"\n")
    pieces = data.draw(cut_up(st.lists(parts, max_size=5).map(b"".join)))
    mask = Mask(hidden)
    shown = b"".join(map(mask.feed, pieces)) + mask.rest()
    assert len(shown) == sum(map(len, pieces))
    assert not any(spelling in shown for spelling in hidden)
