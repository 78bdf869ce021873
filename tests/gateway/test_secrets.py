import base64
import json
import logging
import os
import subprocess
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_sandbox import Allow, InvalidArgumentError, Policy, Pool, Sandbox, Secret, scope
from agent_sandbox._agents.narrowing import narrowed
from agent_sandbox._agents.runs import APPLICATION
from agent_sandbox._agents.tool import CodeTool
from agent_sandbox._gateway.masking import Mask, spellings

VALUE = f"key/{os.urandom(12).hex()}+="
HIDDEN = "*" * len(VALUE)
POLICY = Policy(
    memory_mb=256,
    network=["api.example.com", "other.example.com", "paths.example.com"],
    secrets={
        "KEY": Secret(VALUE, hosts=["api.example.com", "GET paths.example.com/v1/"]),
        "SECOND": Secret("second-value", hosts=["api.example.com"], header="X-Api-Key"),
    },
)
CLIENT = """
import base64, http.client, os, ssl
KEY, trust = os.environ["KEY"], ssl.create_default_context()
def fetch(host, path, body=None, tls=True, **headers):
    peer = http.client.HTTPSConnection(host, context=trust) if tls else http.client.HTTPConnection(host)
    peer.request("POST" if body else "GET", path, body, {n.replace("_", "-"): v for n, v in headers.items()})
    reply = peer.getresponse()
    print(reply.status, reply.getheader("X-Seen"), reply.read().decode())
"""


@pytest.fixture(scope="module")
def events():
    return []


@pytest.fixture(scope="module")
def agent(small, internet, events):
    with Sandbox(**small | {"policy": POLICY}, audit=events.append) as sandbox:
        assert sandbox.run_code(CLIENT).ok
        yield sandbox


@pytest.mark.contract
@pytest.mark.parametrize("path", ["/echo", "/drip"])
def test_the_server_gets_the_value_and_its_echo_is_masked(agent, web, path, events, caplog):
    caplog.set_level(logging.DEBUG)
    result = agent.run_code(
        f"fetch('api.example.com', {path!r}, authorization=f'Bearer {{KEY}}', X_Api_Key=os.environ['SECOND'])"
    )
    (seen,) = web.https.requests
    assert (seen.headers["Authorization"], seen.headers["X-Api-Key"]) == (
        f"Bearer {VALUE}",
        "second-value",
    )
    assert f'"Bearer {HIDDEN}"' in result.text
    assert VALUE not in result.model_dump_json() + json.dumps(events) + caplog.text
    assert "second-value" not in result.text
    assert ["KEY", "SECOND"] in [e["secrets"] for e in events if e["event"] == "request"]


@pytest.mark.parametrize("user", ["", "a", "ab"])
def test_it_goes_into_basic_auth_too(agent, web, user):
    login = f"Authorization='Basic ' + base64.b64encode(f'{user}:{{KEY}}'.encode()).decode()"
    result = agent.run_code(
        f"for path in '/echo', '/login': fetch('api.example.com', path, {login})\n"
        "fetch('api.example.com', '/history')"
    )
    sent = web.https.requests[0].headers["Authorization"].split()[1]
    assert base64.b64decode(sent).decode() == f"{user}:{VALUE}"
    assert f"{user}:{HIDDEN}" in result.text
    assert sent[8:-8] not in result.text


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ("'other.example.com', '/echo', Authorization=KEY", "only for api.example.com"),
        ("'paths.example.com', '/v2/', Authorization=KEY", "only for"),
        ("'paths.example.com', '/v1/', b'x', Authorization=KEY", "only for"),
        ("'api.example.com', '/echo', tls=False, Authorization=KEY", "only over HTTPS"),
        ("'api.example.com', f'/echo?{KEY}', KEY, X_Api_Key=KEY", "only in the Authorization"),
    ],
)
def test_anywhere_else_the_placeholder_stays(agent, web, arguments, told):
    result = agent.run_code(f"fetch({arguments})")
    (seen,) = web.https.requests + web.http.requests
    assert "sandbox-secret-" in str(seen.headers)
    assert VALUE not in f"{seen.headers}{seen.path}{seen.body}"
    assert told in result.notes[0]


def test_a_reply_cannot_be_compressed_cut_or_upgraded_even_without_the_secret(agent, web):
    web.https.pages["/part"] = lambda handler: handler.reply(VALUE[:5].encode(), status=206)
    result = agent.run_code("""
fetch("api.example.com", "/echo", Authorization=KEY)
fetch("api.example.com", "/history", Accept_Encoding="gzip", Range="bytes=0-9")
fetch("api.example.com", "/gzip"), fetch("api.example.com", "/part")
fetch("api.example.com", "/", Connection="Upgrade", Upgrade="websocket")""")
    assert [line[:3] for line in result.stdout.split("\n") if line] == [
        "200",
        "200",
        "502",
        "502",
        "403",
    ]
    asked = web.https.requests[1].headers
    assert (asked["Accept-Encoding"], asked["Range"]) == ("identity", None)
    assert VALUE[:5] not in result.text


def test_a_reply_that_is_not_http_is_not_quoted(agent, web):
    web.https.pages["/bad"] = lambda handler: handler.wfile.write(f"{VALUE}\r\n\r\n".encode())
    result = agent.run_code("fetch('api.example.com', '/bad', Authorization=KEY)")
    assert result.text.startswith("502")
    assert VALUE not in result.model_dump_json()


def test_a_body_that_the_server_ignores_is_not_read_as_a_request(agent, web):
    agent.run_code("fetch('api.example.com', '/echo', b'x', Authorization=KEY)")
    assert web.https.requests[0].headers["Connection"] == "close"


@pytest.mark.uses_curl
def test_a_secret_that_narrowing_took_away_is_not_sent_but_still_masked(options, web):
    web.https.pages["/stored"] = VALUE.encode()
    narrower = narrowed(narrowed(None, POLICY), Policy(secrets={})).policy
    with Sandbox(narrower, image=options["image"], backend="gvisor") as sandbox:
        assert (
            sandbox.exec("curl -s https://api.example.com/stored; echo $KEY").text == f"{HIDDEN}\n"
        )


@pytest.mark.parametrize(
    "echo",
    [
        "a/b+c&d",
        "a\\/b+c&d",
        "a%2fb%2bc%26d",
        "a/b\\u002Bc\\u0026d",
        "a/b+c\\u0026d",
        "a/b+c&amp;d",
    ],
)
def test_the_usual_escapes_do_not_hide_it(echo):
    assert Mask(spellings("a/b+c&d")).whole(echo.encode()) == b"*" * len(echo)


@pytest.mark.slow
@pytest.mark.needs("snapshots")
def test_it_is_nowhere_in_the_guests_environment_files_memory_or_save(agent, web, tmp_path):
    marker = os.urandom(12).hex()
    agent.run_code(f"fetch('api.example.com', '/echo', Authorization=KEY, X_Marker={marker!r})")
    assert web.https.requests[0].headers["Authorization"] == VALUE
    assert VALUE not in agent.exec("env; cat /proc/[0-9]*/environ").text
    agent.save(tmp_path / "save")
    everything = [
        tmp_path / "save",
        *agent._session.lifecycle._latest_snapshot.snapshot.folder.iterdir(),
    ]

    def places_of(*texts):
        patterns = [argument for text in texts for argument in (b"-e", text)]
        found = subprocess.run(["grep", "-laF", *patterns, *everything], capture_output=True)
        return len(found.stdout.splitlines())

    assert places_of(marker.encode()) >= 2  # so the search does see what the guest has held
    assert places_of(*spellings(VALUE)) == 0
    (tmp_path / "save").unlink()

    with agent.fork() as child:  # whose client has loaded its certificates already
        assert HIDDEN in child.run_code("fetch('api.example.com', '/echo', Authorization=KEY)").text


@pytest.mark.uses_curl
def test_it_reaches_a_literal_loopback_entry_without_tls_but_grants_no_access(make_sandbox, serve):
    allowed = serve()
    other = serve()
    hosts = [f"127.0.0.1:{server.port}" for server in (allowed, other)]
    sandbox = make_sandbox(network=hosts[:1], secrets={"KEY": Secret(VALUE, hosts)})
    result = sandbox.exec(f'curl -s -H "Authorization: $KEY" {hosts[0]}/echo {hosts[1]}')
    assert allowed.requests[0].headers["Authorization"] == VALUE
    assert HIDDEN in result.stdout
    assert other.connections == 0


@pytest.mark.parametrize(
    "env",
    [
        {"OPENAI_API_KEY": "abc"},
        {"GITHUB_TOKEN": "abc"},
        {"PGPASSWORD": "abc"},
        {"AWS_SECRET_ACCESS_KEY": "abc"},
        {"HARMLESS": "sk-" + "abc" * 10},
        {"DATABASE_URL": "postgres://me:abc@db/x"},
    ],
)
def test_env_refuses_what_looks_like_a_credential(env):
    for attempt in (lambda: Sandbox(env=env), lambda: Sandbox().exec("true", env=env)):
        with pytest.raises(InvalidArgumentError, match="secrets") as raised:
            attempt()
        assert "abc" not in str(raised.value)


def test_env_refuses_a_secrets_own_value_or_name():
    for env in ({"COPY": f"Bearer {VALUE}"}, {"SECOND": "x"}):
        for attempt in (
            lambda e: Sandbox(POLICY, env=e),
            lambda e: Sandbox(POLICY).exec("true", env=e),
        ):
            with pytest.raises(InvalidArgumentError, match="secrets"):
                attempt(env)


def test_env_takes_what_only_sounds_like_one():
    harmless = ["MAX_TOKENS", "TOKENIZERS_PARALLELISM", "SORT_KEY", "SECRETARY", "PASSWORD_FILE"]
    env = dict.fromkeys(harmless, "http://localhost:80/a@b") | {"HF_TOKEN": ""}
    assert Sandbox(env=env)._session.config.env == env


@given(st.lists(st.sampled_from([b"abab", b"ab", b"ababc", b"\n", b"x", b"a"])), st.data())
def test_masking_is_the_same_wherever_the_chunks_are_cut(parts, data):
    secrets = [b"abab", b"ababc"]
    whole = b"".join(parts)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)))))
    mask = Mask(secrets)
    pieces = [mask.feed(whole[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    assert b"".join(pieces) + mask.rest() == Mask(secrets).whole(whole)
    assert b"abab" not in Mask(secrets).whole(whole)


def test_what_is_held_back_tells_nothing_of_the_secret_and_a_whole_line_is_not_held():
    def passed(data):
        return len(Mask(spellings(VALUE)).feed(data))

    assert passed(b"." * 99 + VALUE[:9].encode()) == passed(b"." * 108) < 108
    assert passed(b"data: 1\n\n") == 9


@pytest.mark.parametrize("given_to", ["tool", "scope"])
def test_a_new_value_is_sent_on_open_connections_and_both_are_masked(small, web, given_to):
    def turn(value, code):
        secrets = {"KEY": Secret(value, hosts=["api.example.com"])}
        policies = {given_to: Policy(memory_mb=256, network=["api.example.com"], secrets=secrets)}
        tool = CodeTool(**small | {"policy": policies.get("tool")}, pool=pool)
        with scope("conversation", policy=policies.get("scope")):
            return tool.parse({"code": code}, APPLICATION).finish(Allow()).result

    def send_log(handler):
        def lines():
            yield b"log\n"
            can_send.wait(60)
            yield from (bytes([byte]) for byte in f"old-value {VALUE}".encode())

        handler.reply_in_chunks(lines())

    can_send = threading.Event()
    web.https.pages |= {"/log": send_log, "/release": lambda h: (can_send.set(), h.reply(b""))}
    connect = """
peer, tail = (http.client.HTTPSConnection("api.example.com", context=trust) for _ in "12")
def get(path):
    peer.request("GET", path, headers={"Authorization": KEY})
    return peer.getresponse().read().decode()
tail.request("GET", "/log")
log = tail.getresponse()
get("/"), log.readline()"""
    with Pool(warm=0) as pool:
        assert turn("old-value", CLIENT + connect).ok
        result = turn(VALUE, "get('/release'); print(log.read().decode()); print(get('/history'))")
    sent = [seen.headers["Authorization"] for seen in web.https.requests if seen.path != "/log"]
    assert sent == ["old-value", VALUE, VALUE]
    assert web.https.connections == 2
    assert result.stdout.startswith(f"********* {HIDDEN}\n")
    assert "old-value" not in result.text and VALUE not in result.text
