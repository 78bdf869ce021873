"""Pulls from a registry on loopback."""

import base64
import json
import os
import ssl
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import httpx
import pytest
import trustme

from agent_sandbox import ImageError, InvalidArgumentError
from agent_sandbox._images.origins import OciReference
from agent_sandbox._images.registry import host_rules
from agent_sandbox._images.registry.client import RegistryClient
from agent_sandbox._images.registry.names import FullName
from agent_sandbox._images.registry.pull import registry_base
from agent_sandbox._provision.tools import ToolFailed

from .samples import Layout, file, layer

MIB = 1024 * 1024
LOGIN = base64.b64encode(b"user:password").decode()
ACCEPT = [{"type": "insecureAcceptAnything"}]
REJECT = [{"type": "reject"}]


class Pulls(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        login = self.headers.get("Authorization")
        server.asked.append(self.path)
        server.logins.add(login)
        if self.path.startswith("/token?"):
            return self.give_token(login == f"Basic {LOGIN}")
        if server.challenge and login != server.accepted_login:
            return self.reply(401, b"", {"WWW-Authenticate": server.challenge})
        if server.redirected_kind in self.path:
            # The body is never sent, so a client that waits for it fails.
            headers = {"Location": server.elsewhere + self.path, "Content-Length": 1 << 40}
            return self.reply(307, b"", headers)
        layout = server.layout
        wanted = self.path.rpartition("/")[2]
        blob = layout.blob(layout.index[0] if wanted == "latest" else {"digest": wanted})
        if self.path != "/v2/" and not blob.is_file():
            return self.send_error(404)
        body = b"{}" if self.path == "/v2/" else blob.read_bytes()
        headers = {}
        if "/manifests/" in self.path:
            kind = "index" if b'"manifests"' in body else "manifest"
            headers["Content-Type"] = f"application/vnd.oci.image.{kind}.v1+json"
        elif "/blobs/" in self.path and server.broken_bodies:
            server.broken_bodies -= 1
            headers["Content-Length"] = len(body) + 1
        self.reply(200, body, headers)
        return server.after_sending(body)

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.give_token(form["refresh_token"] == ["identity"])

    def give_token(self, is_allowed):
        self.reply(200 if is_allowed else 401, b'{"token": "pass"}' if is_allowed else b"", {})

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A home with no cache, login or rule, on a host with no skopeo on its PATH."""
    monkeypatch.setenv("AGENT_SANDBOX_HOME", str(tmp_path / "cache"))
    for variable in ("HOME", "XDG_RUNTIME_DIR", "PATH"):
        monkeypatch.setenv(variable, str(tmp_path))
    for variable in ("XDG_CONFIG_HOME", "DOCKER_CONFIG", "REGISTRY_AUTH_FILE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(host_rules, "_SYSTEM_FOLDER", tmp_path / "etc")

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return write


@pytest.fixture
def start_registry(tmp_path):
    layout = Layout(tmp_path / "layout")

    def start(authority=None):
        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Pulls))
        if authority:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.layout = layout
        server.asked = []
        server.logins = set()
        server.host = f"127.0.0.1:{server.server_port}"
        server.name = f"{server.host}/team/app"
        server.challenge = None
        server.redirected_kind = "/nothing/"
        server.broken_bodies = 0
        server.after_sending = lambda body: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        return server

    with ExitStack() as stack:
        yield start


@pytest.fixture
def registry(start_registry):
    return start_registry()


@pytest.fixture
def remote(start_registry, tmp_path, monkeypatch):
    """A registry with TLS, which is treated as if it were not on loopback."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    monkeypatch.setenv("AGENT_SANDBOX_DOWNLOADS", "1")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(OciReference, "on_loopback", False)
    server = start_registry(authority)
    server.layout.of(layer(file("a")))
    return server


def ask_for_a_token(registry, scheme_and_host):
    registry.challenge = f'Bearer realm="{scheme_and_host}/token",service="test"'
    registry.accepted_login = "Bearer pass"


def pull(name):
    return os.listdir(registry_base(OciReference(name)) / "tree")


def test_this_hosts_variant_is_pulled_once_by_tag_or_by_digest(registry):
    layout = registry.layout
    other = layout.image(layer(file("other")), architecture="s390x")
    index = layout.variants(other, layout.image(layer(file("ours"))))
    layout.tag(index)
    assert pull(registry.name) == pull(f"{registry.name}:1@{index['digest']}") == ["ours"]
    registry.asked.clear()
    assert (pull(registry.name), registry.asked) == (["ours"], [])


def test_a_name_that_the_registry_lacks_is_an_error_with_a_remedy(registry):
    with pytest.raises(ImageError, match=r"cannot be pulled\. Check the name"):
        pull(f"{registry.name}:absent")


@pytest.mark.parametrize("part", ["manifest", "layer"])
def test_a_registry_cannot_swap_a_part(registry, part):
    layout = registry.layout
    swapped = {"manifest": layout.image(layer(file("b"))), "layer": layout.layers[0]}
    pinned = {"manifest": layout.image(layer(file("a"))), "layer": layout.layers[0]}
    layout.blob(pinned[part]).write_bytes(layout.blob(swapped[part]).read_bytes())
    with pytest.raises(ImageError, match="does not match that digest"):
        pull(f"{registry.name}@{pinned['manifest']['digest']}")


def test_a_layer_is_never_fetched_from_an_address_that_the_image_gives(registry):
    elsewhere = f"http://127.0.0.1:{registry.server_port}/elsewhere"
    registry.layout.of(layer(file("a")), each_layer={"urls": [elsewhere]})
    with pytest.raises(ImageError, match="outside its registry"):
        pull(registry.name)
    assert "/elsewhere" not in registry.asked


@pytest.mark.parametrize("declared", [{}, {"size": 10}], ids=["honest", "understated"])
def test_a_pull_past_the_size_bound_is_stopped(registry, monkeypatch, declared):
    monkeypatch.setenv("AGENT_SANDBOX_IMAGE_GB", str(1 / 1024))
    registry.layout.of(layer(file("a", os.urandom(4 * MIB))), each_layer=declared)
    over = threading.Event()  # the layer's stream stays open, as an endless one would
    registry.after_sending = lambda body: len(body) > MIB and over.wait(60)
    with pytest.raises(ImageError, match="raise AGENT_SANDBOX_IMAGE_GB"):
        pull(registry.name)
    over.set()
    assert any("/blobs/" in path for path in registry.asked) == bool(declared)


@pytest.mark.parametrize("name", ["registry.invalid/a", "localhost.invalid/a", "localhost:5000"])
def test_without_downloads_only_loopback_is_allowed(monkeypatch, name):
    monkeypatch.delattr("agent_sandbox._images.registry.pull._source_of")  # Nothing can be dialled.
    with pytest.raises(ImageError, match="AGENT_SANDBOX_DOWNLOADS=0 forbids"):
        pull(name)


def test_a_short_name_is_completed_as_docker_does():
    official, users, other = (
        FullName.of(OciReference(text)) for text in ("python:3", "team/app", "a.example:5/app")
    )
    assert (official.path, official.tag) == ("library/python", "3")
    assert (users.path, users.tag, users.server) == ("team/app", "latest", official.server)
    assert official.server == f"index.{official.registry}"
    assert FullName.of(OciReference(f"{official.registry}/python:3")) == official
    assert (other.server, other.path) == ("a.example:5", "app")


@pytest.mark.parametrize("path", ["team/../blocked", "./blocked", "team//app", "blocked/"])
def test_a_name_cannot_be_spelled_so_that_the_hosts_rules_miss_it(path):
    with pytest.raises(InvalidArgumentError, match="neither an image's name nor a path"):
        OciReference(f"a.example/{path}")
    reference = OciReference("a.example:5/a__b/c--d.e_f:1")
    assert (reference.repository, reference.tag) == ("a.example:5/a__b/c--d.e_f", "1")


def test_the_body_of_a_redirect_is_not_read(registry, start_registry):
    registry.layout.of(layer(file("a")))
    registry.redirected_kind = "/blobs/"
    registry.elsewhere = f"http://{start_registry().host}"
    assert pull(registry.name) == ["a"]


def test_a_redirect_to_a_name_that_no_host_can_have_is_an_image_error(remote):
    remote.redirected_kind = "/blobs/"
    remote.elsewhere = "https://empty..invalid"
    with pytest.raises(ImageError, match="is not a host's name"):
        pull(remote.name)


def test_a_part_that_breaks_off_is_fetched_again(registry):
    registry.layout.of(layer(file("a")))
    registry.broken_bodies = 1
    assert pull(registry.name) == ["a"]


def test_a_certificate_is_checked_except_on_loopback(remote, start_registry, monkeypatch):
    stranger = start_registry(trustme.CA())
    assert pull(remote.name) == ["a"]
    with pytest.raises(ImageError, match="certificate is not trusted"):
        pull(stranger.name)
    monkeypatch.setattr(OciReference, "on_loopback", True)
    assert pull(stranger.name) == ["a"]


@pytest.mark.parametrize(
    ("place", "scope", "entry"),
    [
        (".docker/config.json", "", {"auth": LOGIN}),
        (".docker/config.json", "", {"identitytoken": "identity"}),
        ("containers/auth.json", "/team", {"auth": LOGIN}),
        (".config/containers/auth.json", "", {"auth": LOGIN}),
    ],
)
def test_a_stored_login_is_exchanged_for_a_token(remote, home, place, scope, entry):
    ask_for_a_token(remote, f"https://{remote.host}")
    home(place, {"auths": {f"{remote.host}/others": {"auth": LOGIN}}})
    with pytest.raises(ImageError, match=r"`docker login`.*answered 401"):
        pull(remote.name)
    home(place, {"auths": {remote.host + scope: entry}})
    assert pull(remote.name) == ["a"]


def test_a_credential_helper_gives_the_login(remote, home):
    remote.challenge = 'Basic realm="test"'
    remote.accepted_login = f"Basic {LOGIN}"
    answer = json.dumps({"Username": "user", "Secret": "password"})
    home("docker-credential-test", f"#!/bin/sh\necho '{answer}'\n").chmod(0o755)
    home(".docker/config.json", {"credHelpers": {remote.host: "test"}})
    assert pull(remote.name) == ["a"]


def test_a_server_that_holds_the_blobs_gets_no_login(remote, registry, home):
    ask_for_a_token(remote, f"https://{remote.host}")
    home(".docker/config.json", {"auths": {remote.host: {"auth": LOGIN}}})
    remote.redirected_kind = "/blobs/"
    remote.elsewhere = f"http://{registry.host}"
    assert pull(remote.name) == ["a"]
    assert registry.logins == {None}


@pytest.mark.parametrize("wanted", ["token", "manifest"])
def test_neither_a_login_nor_a_tag_is_sent_without_tls(remote, registry, home, wanted):
    home(".docker/config.json", {"auths": {remote.host: {"auth": LOGIN}}})
    if wanted == "token":
        ask_for_a_token(remote, f"http://{registry.host}")
    else:
        remote.redirected_kind = "/manifests/"
        remote.elsewhere = f"http://{registry.host}"
    with pytest.raises(ImageError, match="an address that has no TLS"):
        pull(remote.name)
    assert registry.asked == []


def test_a_registry_on_loopback_cannot_have_a_login_sent_elsewhere_without_tls(home):
    def challenge(request):
        asked.append(request.url.host)
        headers = {"WWW-Authenticate": 'Bearer realm="http://other.invalid/token"'}
        return httpx.Response(401, headers=headers, content=iter([b""]))

    asked = []
    home(".docker/config.json", {"auths": {"localhost:5000": {"auth": LOGIN}}})
    name = FullName.of(OciReference("localhost:5000/app"))
    client = RegistryClient(httpx.Client(transport=httpx.MockTransport(challenge)), name, "http")
    with pytest.raises(ToolFailed, match="an address that has no TLS"):
        client.manifest("")
    assert asked == ["localhost"]


def policy(default, **by_scope):
    return {"default": default, "transports": {"docker": by_scope}}


@pytest.mark.parametrize(
    ("place", "content", "applies"),
    [
        ("etc/policy.json", policy(ACCEPT), False),
        ("etc/policy.json", policy(REJECT), True),
        ("etc/policy.json", policy(ACCEPT, **{"": REJECT}), True),
        ("etc/policy.json", policy(ACCEPT, **{"*.example": [{"type": "signedBy"}]}), True),
        ("etc/policy.json", policy(ACCEPT, **{"a.example/team/app:1": REJECT}), True),
        ("etc/policy.json", policy(ACCEPT, **{"a.example/team/app@sha256:0": REJECT}), False),
        ("etc/policy.json", policy(ACCEPT, **{"a.example/tea": REJECT}), False),
        ("etc/policy.json", policy(REJECT, **{"a.example/team": ACCEPT}), False),
        (".config/containers/policy.json", "not JSON", True),
        ("etc/registries.conf", 'unqualified-search-registries = ["a.example"]', False),
        ("etc/registries.conf", '[[registry]]\nlocation = "b.example"', False),
        ("etc/registries.conf", '[registries.block]\nregistries = ["a.example"]', True),
        ("etc/registries.conf.d/a.conf", '[[registry]]\nprefix = "a.example/team"', True),
        ("etc/certs.d/a.example/ca.crt", "", True),
    ],
)
def test_a_rule_of_the_hosts_is_noticed(home, place, content, applies):
    path = home(place, content)
    found = host_rules.file_with_rule(FullName.of(OciReference("a.example/team/app:1")))
    assert (found in (path, path.parent)) == applies


def test_a_rule_is_never_ignored_for_lack_of_skopeo(registry, home):
    registry.layout.of(layer(file("a")))
    home("etc/policy.json", policy(REJECT))
    with pytest.raises(ImageError, match=r"policy\.json has a rule for it.*needs `skopeo`"):
        pull(registry.name)
    assert registry.asked == []


@pytest.mark.slow
def test_skopeo_follows_the_hosts_mirror_and_policy(registry, home, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    registry.layout.of(layer(file("a")))
    mirror = f'[[registry]]\nprefix = "{registry.host}/old"\nlocation = "{registry.host}/new"\n'
    home(".config/containers/registries.conf", mirror)
    home(".config/containers/policy.json", policy(ACCEPT, **{registry.name: REJECT}))
    assert pull(f"{registry.host}/old/app") == ["a"]
    assert "/v2/new/app/manifests/latest" in registry.asked
    with pytest.raises(ImageError, match="rejected by policy"):
        pull(registry.name)


@pytest.mark.slow
def test_skopeo_follows_a_rule_for_one_tag_or_for_an_index(registry, home, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    index = registry.layout.variants(registry.layout.image(layer(file("a"))))
    registry.layout.tag(index)
    for name in (f"{registry.name}:latest", f"{registry.name}@{index['digest']}"):
        home(".config/containers/policy.json", policy(ACCEPT, **{name: REJECT}))
        with pytest.raises(ImageError, match="rejected by policy"):
            pull(name)


@pytest.mark.slow
def test_what_skopeo_approved_is_what_is_unpacked(registry, home, monkeypatch):
    def move_the_tag(body):
        if b'"layers"' in body:
            layout.index[0] = approved

    monkeypatch.setenv("PATH", os.defpath)
    layout = registry.layout
    approved = layout.image(layer(file("a")), layer(file("b")))
    layout.of(layer(file("a")))
    registry.after_sending = move_the_tag
    home(".config/containers/policy.json", policy(ACCEPT))
    home("etc/certs.d/" + registry.host + "/empty", "")
    with pytest.raises(ImageError, match="skopeo was given another image"):
        pull(registry.name)
