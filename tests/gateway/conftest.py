"""Real servers on loopback, and a stand-in for the internet that leads only to them."""

import base64
import gzip
import json
import socket
import ssl
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest
import trustme

from agent_sandbox._gateway import dialing

# What the fake resolver answers. `connect` below turns it into loopback: it is never dialled.
PUBLIC = "93.184.216.34"
SERVERS = "127.0.0.2"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        body = self.read_body()
        seen = SimpleNamespace(method=self.command, path=self.path, headers=self.headers, body=body)
        self.server.requests.append(seen)
        echo = json.dumps({"headers": dict(self.headers), "size": len(body)}).encode()
        page = self.server.pages.get(url.path)
        if page:
            page(self) if callable(page) else self.reply(page)
        elif url.path == "/echo":
            self.reply(echo, {"X-Seen": self.headers.get("Authorization", "")})
        elif url.path == "/drip":
            self.reply_in_chunks(echo[at : at + 1] for at in range(len(echo)))
        elif url.path == "/gzip":
            self.reply(gzip.compress(echo), {"Content-Encoding": "gzip"})
        elif url.path == "/login":
            self.reply(base64.b64decode(self.headers["Authorization"].split()[1]))
        elif url.path == "/history":
            self.reply(str([dict(seen.headers) for seen in self.server.requests]).encode())
        elif url.path == "/zeros":
            self.reply_in_chunks(bytes(65536) for _ in range(int(query["size"]) // 65536))
        elif url.path == "/redirect":
            self.reply(b"", {"Location": query["to"]}, 302)
        elif self.headers.get("Upgrade") == "websocket":
            self.reply(None, {"Upgrade": "websocket", "Connection": "Upgrade"}, 101)
            self.wfile.write(self.rfile.readline().upper())
            self.close_connection = True
        else:
            self.reply(b"hello", status=self.server.otherwise)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def read_body(self):
        if not self.headers.get("Transfer-Encoding"):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            body += chunk
        return body

    def reply(self, body, headers=(), status=200):
        self.send_response(status)
        length = {} if body is None else {"Content-Length": len(body)}
        for name, value in (length | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        if body and self.command != "HEAD":
            self.wfile.write(body)

    def reply_in_chunks(self, chunks):
        self.reply(None, {"Transfer-Encoding": "chunked"})
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """Records each connection and request."""

    request_queue_size = 256

    def __init__(self, address, handler, tls):
        super().__init__((address, 0), handler)
        self.port = self.server_address[1]
        self.tls = tls
        self.connections = 0
        self.requests = []
        self.pages = {}
        self.otherwise = 200

    def server_bind(self):
        self.socket.bind(self.server_address)  # without the reverse lookup of its address
        self.server_address = self.socket.getsockname()

    def finish_request(self, connection, client):
        self.connections += 1
        with suppress(OSError), ExitStack() as stack:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self.tls:
                connection = stack.enter_context(self.tls.wrap_socket(connection, server_side=True))
            super().finish_request(connection, client)


@pytest.fixture(scope="session")
def test_ca(tmp_path_factory):
    authority = trustme.CA()
    authority.path = tmp_path_factory.mktemp("ca") / "ca.pem"
    authority.cert_pem.write_to_path(authority.path)
    return authority


@pytest.fixture(scope="module", autouse=True)
def internet(test_ca):
    """`names` is what the host resolves, and `routes` leads an address and port to a server."""
    real_connect = dialing.connect
    internet = SimpleNamespace(names={"localhost": ["127.0.0.1"]}, routes={}, lookups=[], dials=[])

    def look_up(name):
        internet.lookups.append(name)
        addresses = internet.names.get(name, [PUBLIC])
        if not addresses:
            raise socket.gaierror
        return addresses

    async def connect(address, port):
        internet.dials.append((address, port))
        server = internet.routes.get((address, port))
        if server:
            return await real_connect(*server.server_address)
        if not ip_address(address).is_loopback:
            raise ConnectionRefusedError(111, "no test dials that")
        return await real_connect(address, port)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dialing, "look_up", look_up)
        patch.setattr(dialing, "connect", connect)
        for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
            patch.delenv(name, raising=False)
            patch.delenv(name.upper(), raising=False)
        patch.setenv("SSL_CERT_FILE", str(test_ca.path))
        yield internet


@pytest.fixture
def serve(test_ca):
    """Starts a server; with `names`, one that speaks TLS with a certificate for those."""
    with ExitStack() as stack:

        def start(*names, address="127.0.0.1", handler=Handler):
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) if names else None
            if tls:
                test_ca.issue_cert(*names).configure_cert(tls)
            server = stack.enter_context(Server(address, handler, tls))
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start


@pytest.fixture
def web(internet, serve):
    """Every public name leads to these two, as to a shared host. Their records start empty."""
    https = serve("*.example.com", "*.example.org", address=SERVERS)
    http = serve(address=SERVERS)
    internet.routes.update({(PUBLIC, 80): http, (PUBLIC, 443): https})
    internet.lookups.clear()
    internet.dials.clear()
    yield SimpleNamespace(http=http, https=https)
    internet.routes.clear()
