"""Downloads on a company's network: through proxies on loopback, and from a server that falters."""

import hashlib
import http.server
import os
import ssl
import threading
from contextlib import ExitStack

import pytest
import trustme

from agent_sandbox._outbound import certificates, client
from agent_sandbox._provision.downloads import Download
from agent_sandbox._provision.tools import ToolFailed
from agent_sandbox._rendering import vocabulary

CONTENT = b"a release" * 1000
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture(autouse=True)
def plain_host(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.upper().endswith(("_PROXY", "_CA_BUNDLE")) or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AGENT_SANDBOX_DOWNLOADS", "1")
    monkeypatch.setenv("AGENT_SANDBOX_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(client, "RETRY_PAUSES", (0, 0))


class Upstream(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        fault = self.server.faults.pop(0) if self.server.faults else None
        if fault == "hang up":
            return
        self.send_response(fault if isinstance(fault, int) else 200)
        self.send_header("Content-Length", len(CONTENT))
        self.end_headers()
        self.wfile.write(CONTENT[:100] if fault == "break off" else CONTENT)

    def log_message(self, *_):
        pass


@pytest.fixture
def serve():
    def start(*faults, authority=None):
        server = stack.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Upstream))
        server.faults = list(faults)
        server.requests = 0
        server.url = f"http{'s' if authority else ''}://localhost:{server.server_port}/file"
        if authority:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("localhost").configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        return server

    with ExitStack() as stack:
        yield start


@pytest.fixture
def download(tmp_path):
    def save(server):
        Download(server.url, "sha256", SHA256).save(tmp_path / "file")
        return (tmp_path / "file").read_bytes()

    return save


@pytest.mark.parametrize("scheme", ["socks", "socks5", "socks5h"])
def test_a_download_goes_through_a_socks_proxy(serve, download, socks_proxy, monkeypatch, scheme):
    server = serve()
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://me:p%40ss@127.0.0.1:{socks_proxy.port}")
    assert download(server) == CONTENT
    assert socks_proxy.requests == [("localhost", server.server_port, ("me", "p@ss"))]


def test_a_vocabulary_goes_through_it_too(serve, socks_proxy, monkeypatch):
    server = serve()
    monkeypatch.setenv("ALL_PROXY", f"socks://127.0.0.1:{socks_proxy.port}")
    assert vocabulary.find(server.url, SHA256) == CONTENT
    assert socks_proxy.requests == [("localhost", server.server_port, None)]


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("socks4://me:secret@127.0.0.1:1", r"not an HTTP, HTTPS or SOCKS5 one \(see ALL_PROXY"),
        ("http://me:secret@127.0.0.1:port", r"not a URL \(see ALL_PROXY"),
        ("socks5://me:secret@127.0.0.1:{closed}", "by the proxy 127.0.0.1:"),
    ],
)
def test_a_wrong_proxy_is_named_without_its_password(serve, download, monkeypatch, address, cause):
    with http.server.HTTPServer(("127.0.0.1", 0), Upstream, bind_and_activate=False) as closed:
        closed.server_bind()
        monkeypatch.setenv("ALL_PROXY", address.format(closed=closed.server_port))
        with pytest.raises(ToolFailed, match=cause) as raised:
            download(serve())
    assert "secret" not in str(raised.value)


def test_a_setting_that_does_not_apply_is_not_read(serve, download, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks4://127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", "[::1],fd00::/8,localhost")
    assert download(serve()) == CONTENT


@pytest.mark.parametrize("where", ["system", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_a_companys_authority_is_trusted(serve, download, monkeypatch, tmp_path, where):
    authority = trustme.CA()
    server = serve(authority=authority)
    with pytest.raises(ToolFailed, match=r"not trusted.*set SSL_CERT_FILE"):
        download(server)
    bundle = str(tmp_path / "company.pem")
    authority.cert_pem.write_to_path(bundle)
    if where == "system":
        monkeypatch.setattr(certificates, "_SYSTEM_BUNDLES", ["/no/such/bundle", bundle])
    else:
        monkeypatch.setenv(where, bundle)
    assert download(server) == CONTENT


def test_a_missing_bundle_is_named(serve, download, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "/no/such/bundle")
    with pytest.raises(ToolFailed, match=r"cannot be read \(see SSL_CERT_FILE"):
        download(serve(authority=trustme.CA()))


@pytest.mark.parametrize("fault", [503, 429, "hang up", "break off"])
def test_a_passing_fault_is_retried_twice(serve, download, fault):
    assert download(serve(fault, fault)) == CONTENT
    server = serve(fault, fault, fault)
    with pytest.raises(ToolFailed, match=r"answered|cannot be reached"):
        download(server)
    assert server.requests == 3


def test_a_missing_file_is_asked_for_once(serve, download):
    server = serve(404)
    with pytest.raises(ToolFailed, match="answered 404"):
        download(server)
    assert server.requests == 1
