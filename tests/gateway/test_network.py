import json
import os
import socket
import socketserver
import threading
import time
from http.server import BaseHTTPRequestHandler

import pytest

from agent_sandbox import BackendUnavailableError, Policy, Pool, Sandbox, scope
from agent_sandbox._agents.runs import APPLICATION
from agent_sandbox._agents.tool import CodeTool

PUBLIC = "93.184.216.34"
NETWORK = [
    "api.example.com",
    "*.example.org",
    "GET docs.example.com/v1/",
    "db.example.com:5432",
    "wrong.example.net",
    "intranet.example.com",
    "198.51.100.7:7000",
]
# One interpreter serves a module: starting curl for each request is slow on an emulated host.
CLIENT = """
import http.client, json, socket, ssl, time, urllib.request
trust = ssl.create_default_context()
def fetch(url, method="GET", data=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    request = urllib.request.Request(url, data, headers, method=method)
    try: reply = urllib.request.urlopen(request, context=trust)
    except urllib.error.HTTPError as error: reply = error
    print(reply.status, reply.read().decode(), end="")
def talk(host, port, *messages):
    with socket.create_connection((host, port)) as peer:
        for message in messages: peer.sendall(message)
        peer.shutdown(socket.SHUT_WR)
        print(peer.makefile("rb").read().decode(), end="")
"""


@pytest.fixture(scope="module")
def online(small, internet, lacks):
    network = NETWORK[:-1] if "addresses" in lacks else NETWORK
    with Sandbox(**small | {"policy": Policy(memory_mb=256, network=network)}) as sandbox:
        assert sandbox.run_code(CLIENT).ok
        yield sandbox


@pytest.mark.contract
def test_an_allowed_host_is_reached_by_http_and_https(online, web, internet):
    for url in (
        "http://api.example.com./a?b=c",
        "https://API.example.com/",
        "https://x.example.org",
    ):
        result = online.run_code(f"fetch({url!r})")
        assert (result.text, result.notes) == ("200 hello", [])
    assert [seen.path for seen in web.http.requests] == ["/a?b=c"]
    assert internet.lookups == ["api.example.com", "api.example.com", "x.example.org"]
    assert internet.dials == [(PUBLIC, 80), (PUBLIC, 443), (PUBLIC, 443)]


def test_one_connection_carries_many_requests_of_every_shape(online, web):
    result = online.run_code("""
api = http.client.HTTPSConnection("api.example.com", context=trust)
for method, path, body, headers in [
    ("HEAD", "/", None, {}), ("POST", "/echo", b"x" * 300_000, {"Expect": "100-continue"}),
    ("PUT", "/drip", iter([b"a", b"bc"]), {}), ("GET", "/gzip", None, {"Range": "bytes=1-"}),
]:
    api.request(method, path, body, headers)
    reply = api.getresponse()
    print(reply.status, len(reply.read()) > 0)
api.close()""")
    assert result.text == "200 False\n" + "200 True\n" * 3
    assert [len(seen.body) for seen in web.https.requests] == [0, 300_000, 3, 0]
    assert web.https.requests[-1].headers["Range"] == "bytes=1-"
    assert web.https.connections == 1


@pytest.mark.contract
def test_another_host_fails_unseen_by_anyone_and_the_model_is_told(online, web, internet):
    result = online.run_code("fetch('https://the-key-is-1234.example.com/')")
    assert "blocked the-key-is-1234.example.com" in result.render()
    assert result.error.name == "URLError"
    redirected = online.run_code("fetch('http://api.example.com/redirect?to=http://example.org/')")
    assert "blocked example.org" in redirected.render()
    assert internet.lookups == ["api.example.com"]
    assert (web.http.connections, web.https.connections) == (1, 0)


@pytest.mark.uses_curl
def test_by_default_nothing_is_reached_and_each_denial_is_audited(make_sandbox, serve, internet):
    server = serve()
    events = []
    sandbox = make_sandbox(audit=events.append)
    result = sandbox.exec(f"curl -sS api.example.com; curl -sS 127.0.0.1:{server.port}")
    assert result.notes == [
        "The sandbox blocked api.example.com: the policy does not allow that host."
    ]
    assert [e["host"] for e in events if e["event"] == "denial"] == ["api.example.com"]
    assert server.connections == 0


def test_another_port_of_an_allowed_host_is_closed(online, web, internet):
    result = online.run_code("talk('api.example.com', 22)")
    assert result.error.name == "ConnectionRefusedError"
    assert "reaches only api.example.com" in result.render()
    assert internet.dials == []


@pytest.mark.parametrize(
    "call",
    [
        "fetch('https://docs.example.com/v1/a', 'POST', b'x' * 100_000)",
        "fetch('https://docs.example.com/v2/')",
        "fetch('https://docs.example.com/v1/', 'GET', b'DELETE /admin HTTP/1.1')",
        "fetch('http://api.example.com/', 'TRACE')",
        "fetch('https://docs.example.com/v1/%2e%2e/v2/')",
        "fetch('https://docs.example.com/v1/', X_HTTP_Method_Override='DELETE')",
        "fetch('https://api.example.com/', Host='other.example.com')",
        "fetch('http://api.example.com/', Host='x.example.org')",
    ],
)
def test_a_request_outside_its_entry_is_answered_403_and_dials_nothing(online, web, internet, call):
    result = online.run_code(call)
    assert result.text.startswith("403 The sandbox blocked ")
    assert result.notes == [result.text[4:].strip()]
    assert internet.dials == internet.lookups == []


def test_each_request_on_a_connection_is_checked(online, web):
    requests = [f"GET /{v}/ HTTP/1.1\r\nHost: docs.example.com\r\n\r\n" for v in ("v1", "v2")]
    result = online.run_code(f"talk('docs.example.com', 80, {''.join(requests).encode()})")
    assert "200 OK" in result.text
    assert "403 Blocked" in result.text
    assert [seen.path for seen in web.http.requests] == ["/v1/"]


def test_the_tls_name_must_be_the_host_that_was_dialled(online, web, internet):
    code = "trust.wrap_socket(socket.create_connection({}), server_hostname='x.example.org')"
    internet.routes[PUBLIC, 5432] = web.https
    for place in (("api.example.com", 443), ("db.example.com", 5432)):
        result = online.run_code(code.format(place))
        assert not result.ok
        assert "its TLS name is x.example.org" in result.notes[0]
    assert web.https.requests == []


def test_a_server_with_the_wrong_certificate_gets_no_request(online, web):
    result = online.run_code("fetch('https://wrong.example.net/')")
    assert result.text.startswith(
        "502 The sandbox could not reach GET wrong.example.net/: its cert"
    )
    assert web.https.requests == []


@pytest.mark.parametrize("address", ["127.0.0.1", "10.0.0.1", "::ffff:169.254.169.254"])
def test_an_allowed_name_with_an_inner_address_is_not_dialled(online, web, internet, address):
    internet.names["intranet.example.com"] = [address]
    assert online.run_code("fetch('http://intranet.example.com/')").text.startswith("403 ")
    assert internet.dials == []


def test_a_star_opens_public_hosts_and_no_private_one(make_sandbox, web, internet, monkeypatch):
    inner = {"inner.example.com": ["10.0.0.1"], "named.example.com": ["10.0.0.2"], "no.test": []}
    monkeypatch.setattr(internet, "names", internet.names | inner)
    sandbox = make_sandbox(
        network=["*", "named.example.com:5432"], private_hosts=["named.example.com"]
    )
    assert sandbox.run_code(CLIENT + "fetch('https://any.example.org/')").text == "200 hello"
    assert sandbox.run_code("fetch('http://inner.example.com/')").text.startswith("403 ")
    assert not sandbox.run_code("fetch('http://named.example.com/')").ok
    # A proxy could resolve a name to anything.
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{web.http.port}")
    assert sandbox.run_code("fetch('http://no.test/')").text.startswith("502 ")
    assert internet.dials == [(PUBLIC, 443)]


def test_an_allowed_name_does_not_lead_to_the_hosts_own_public_address(
    online, web, internet, serve
):
    internet.routes[PUBLIC, 80] = own = serve()
    assert "the host itself" in online.run_code("fetch('http://api.example.com/')").text
    assert own.requests == []


class Greeter(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"ready\n")
        self.wfile.write(self.rfile.read().upper())


@pytest.mark.only_on("bubblewrap", "container", "kubernetes")
def test_a_guest_that_cannot_stand_in_for_an_address_refuses_the_policy(make_sandbox, internet):
    with pytest.raises(BackendUnavailableError, match=r"bare IP address.*by its name"):
        make_sandbox(network=NETWORK).run_code("1")


@pytest.mark.parametrize(
    "place",
    [
        ("db.example.com", 5432),
        pytest.param(("198.51.100.7", 7000), marks=pytest.mark.needs("addresses")),
    ],
)
@pytest.mark.contract
def test_an_entry_with_a_port_carries_plain_tcp(online, web, internet, serve, backend, place):
    server = serve(address="127.0.0.2", handler=Greeter)
    internet.routes.update({(PUBLIC, 5432): server, ("198.51.100.7", 7000): server})
    assert online.run_code(f"talk(*{place}, b'\\0a', b'bc')").text == "ready\n\0ABC"


@pytest.mark.contract
@pytest.mark.needs("addresses", "snapshots")
def test_a_bare_address_is_still_reached_after_a_fork(make_sandbox, internet, serve):
    internet.routes["198.51.100.7", 7000] = serve(address="127.0.0.2", handler=Greeter)
    original = make_sandbox(network=["198.51.100.7:7000"])
    assert original.run_code(CLIENT).ok
    with original.fork() as fork:
        for sandbox in (fork, original):
            assert sandbox.run_code("talk('198.51.100.7', 7000, b'a')").text == "ready\nA"


def test_what_is_sent_after_the_server_has_finished_still_arrives(
    online, web, internet, serve, eventually
):
    class Sink(socketserver.StreamRequestHandler):
        def handle(self):
            self.connection.shutdown(socket.SHUT_WR)
            self.server.requests.append(len(self.rfile.read()))

    internet.routes[PUBLIC, 5432] = server = serve(address="127.0.0.2", handler=Sink)
    online.run_code(
        "with socket.create_connection(('db.example.com', 5432)) as s: s.recv(1); s.sendall(bytes(900_000))"
    )
    assert eventually(lambda: server.requests) == [900_000]


def test_a_websocket_works_where_the_whole_host_is_allowed(online, web):
    request = (
        "GET /v1/ HTTP/1.1\r\nHost: {}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nhi\n"
    )
    for host, ending in [("api.example.com", "HI\n"), ("docs.example.com", "no WebSocket.\n")]:
        result = online.run_code(f"talk({host!r}, 80, {request.format(host).encode()})")
        assert result.text.endswith(ending)


def test_more_connections_than_the_channel_has_room_for_take_turns(online, web):
    result = online.run_code(
        """
peers = [socket.create_connection(("api.example.com", 80)) for _ in range(140)]
for peer in peers: peer.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
sum(peers.pop(0).makefile("rb").read().endswith(b"hello") for _ in range(140))""",
        timeout=300,
    )
    assert result.text == "140"


@pytest.mark.contract
@pytest.mark.uses_curl
def test_loopback_entries_reach_the_hosts_own_servers_and_no_others(make_sandbox, serve):
    plain = serve()
    tls = serve("127.0.0.1")
    named = serve()
    other = serve()
    events = []
    ports = [f"127.0.0.1:{plain.port}", f"127.0.0.1:{tls.port}"]
    sandbox = make_sandbox(
        network=[*ports, f"localhost:{named.port}"],
        private_hosts=["localhost"],
        audit=events.append,
    )
    urls = [ports[0], f"https://{ports[1]}", f"localhost:{named.port}", f"localhost:{other.port}"]
    assert sandbox.exec(["curl", "-s", *urls]).stdout == "hello" * 3
    fronted = sandbox.exec(["curl", "-s", "-H", "Host: example.com", ports[0]])
    assert "its Host header is example.com" in fronted.stdout
    assert (len(plain.requests), other.connections) == (1, 0)
    sandbox.close()
    logged = [(e["event"], e.get("status")) for e in events if e.get("method") == "GET"]
    assert logged == [("request", None), ("response", 200)] * 2 + [("denial", None)]


@pytest.mark.uses_curl
def test_no_request_leaves_that_the_audit_log_could_not_take(make_sandbox, web, internet):
    def audit(event):
        if event["event"] == "request":
            raise OSError("full")

    sandbox = make_sandbox(network=["api.example.com"], audit=audit)
    assert not sandbox.exec("curl -s api.example.com").ok
    assert internet.dials == internet.lookups == []


def test_the_hosts_proxy_is_used_and_its_login_stays_out(online, web, internet, serve, monkeypatch):
    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests.append((self.requestline, self.headers["Proxy-Authorization"]))
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")

        def do_CONNECT(self):
            self.do_GET()
            with socket.create_connection(web.https.server_address) as server:
                threading.Thread(target=copy, args=(server, self.connection), daemon=True).start()
                copy(self.connection, server)

    def copy(source, sink):
        try:
            while data := source.recv(65536):
                sink.sendall(data)
        except OSError:
            pass

    proxy = serve(handler=Proxy)
    for name in ("HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.setenv(name, f"http://me:p%40ss@127.0.0.1:{proxy.port}")
    monkeypatch.setenv("NO_PROXY", ".example.org")
    monkeypatch.setitem(internet.names, "api.example.com", [])  # only the proxy can resolve it
    monkeypatch.setitem(internet.names, "intranet.example.com", ["10.0.0.1"])
    urls = ["https://api.example.com/echo", "http://api.example.com/a", "http://x.example.org/"]
    replies = [online.run_code(f"fetch({url!r})").text for url in urls]
    assert "Proxy-Authorization" not in json.loads(replies[0][4:])["headers"]
    assert replies[1:] == ["200 ", "200 hello"]
    assert online.run_code("fetch('http://intranet.example.com/')").text.startswith("403 ")
    assert proxy.requests == [
        ("CONNECT api.example.com:443 HTTP/1.1", "Basic bWU6cEBzcw=="),
        ("GET http://api.example.com:80/a HTTP/1.1", "Basic bWU6cEBzcw=="),
    ]


def test_a_download_that_nobody_reads_is_not_buffered(online, web, eventually):
    sent = [0]

    def endless(handler):
        handler.reply(None, {"Content-Length": 2**31})
        while sent[0] < 2**31:
            sent[0] += handler.wfile.write(bytes(65536))

    def has_stalled():
        before = sent[0]
        time.sleep(1)
        return sent[0] == before > 0

    web.https.pages["/big"] = endless
    online.run_code("big = urllib.request.urlopen('https://api.example.com/big', context=trust)")
    eventually(has_stalled)
    assert sent[0] < 32 * 2**20  # the sockets' own buffers, and a window
    assert online.run_code("size = len(big.read(2**23)); big.close(); size").value == str(2**23)


@pytest.mark.slow
def test_bandwidth_is_shared_by_all_connections_and_holds_each_way(make_sandbox, serve):
    server = serve()
    sandbox = make_sandbox(network=[f"127.0.0.1:{server.port}"], bandwidth_kbps=2000)
    url = f"127.0.0.1:{server.port}"
    quarter_second = 65536
    sandbox.files.write("body", bytes(4 * quarter_second))
    for command in (f"curl -s {url}/zeros?size={4 * quarter_second}", f"curl -s -T body {url}/"):
        began = time.monotonic()
        assert sandbox.exec(f"for n in 1 2 3; do {command} >/dev/null & done; wait").ok
        # Only a floor, which a slow host cannot break. benchmarks/speed has the true rate.
        assert time.monotonic() - began > 3 * 0.8
    assert [len(seen.body) for seen in server.requests[3:]] == [4 * quarter_second] * 3


def test_closing_a_sandbox_closes_its_connections(make_sandbox, serve, eventually):
    server = serve(handler=Greeter)
    sandbox = make_sandbox(network=[f"127.0.0.1:{server.port}"])
    sandbox.run_code("1")
    before = set(os.listdir("/proc/self/fd"))
    sandbox.run_code(
        f"import socket; s = socket.create_connection({server.server_address}); s.recv(9)"
    )
    opened = set(os.listdir("/proc/self/fd")) - before
    assert opened
    sandbox.close()
    eventually(lambda: not any(os.path.islink(f"/proc/self/fd/{fd}") for fd in opened))


@pytest.mark.only_on("gvisor")
def test_a_client_made_on_one_worker_trusts_the_gateway_of_the_next(small, web, tmp_path):
    options = small | {"policy": Policy(memory_mb=256, network=NETWORK), "store": tmp_path}
    for code in (CLIENT, "fetch('https://api.example.com/')"):
        with Pool(warm=0) as pool, scope("ann"):
            call = CodeTool(**options, pool=pool).parse({"code": code}, APPLICATION)
            result = call.finish(call.decide()).result
    assert result.text.startswith("200 "), result.text
