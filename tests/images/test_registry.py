"""The real skopeo, against a registry on loopback."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from agent_sandbox import ImageError
from agent_sandbox._images.origins import OciReference
from agent_sandbox._images.registry import registry_base

from .samples import Layout, file, layer

MIB = 1024 * 1024


class Pulls(BaseHTTPRequestHandler):
    def do_GET(self):
        layout = self.server.layout
        wanted = self.path.rpartition("/")[2]
        self.server.asked.append(self.path)
        blob = layout.blob(layout.index[0] if wanted == "latest" else {"digest": wanted})
        if self.path != "/v2/" and not blob.is_file():
            return self.send_error(404)
        body = b"{}" if self.path == "/v2/" else blob.read_bytes()
        self.send_response(200)
        if "/manifests/" in self.path:
            kind = "index" if b'"manifests"' in body else "manifest"
            self.send_header("Content-Type", f"application/vnd.oci.image.{kind}.v1+json")
        self.end_headers()
        self.wfile.write(body)
        self.server.after_sending(body)
        return None

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("AGENT_SANDBOX_HOME", str(tmp_path / "cache"))


@pytest.fixture
def registry(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Pulls) as server:
        server.layout = Layout(tmp_path / "layout")
        server.asked = []
        server.name = f"127.0.0.1:{server.server_port}/team/app"
        server.after_sending = lambda body: None
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def pull(name):
    return os.listdir(registry_base(OciReference(name)) / "tree")


@pytest.mark.slow
def test_this_hosts_variant_is_pulled_once_by_tag_or_by_digest(registry):
    layout = registry.layout
    other = layout.image(layer(file("other")), architecture="s390x")
    index = layout.variants(other, layout.image(layer(file("ours"))))
    layout.tag(index)
    assert pull(registry.name) == pull(f"{registry.name}:1@{index['digest']}") == ["ours"]
    registry.asked.clear()
    assert (pull(registry.name), registry.asked) == (["ours"], [])


@pytest.mark.slow
def test_a_name_that_the_registry_lacks_is_an_error_with_a_remedy(registry):
    with pytest.raises(ImageError, match=r"cannot be pulled\. Check the name"):
        pull(f"{registry.name}:absent")


@pytest.mark.slow
@pytest.mark.parametrize("part", ["manifest", "layer"])
def test_a_registry_cannot_swap_a_part(registry, part):
    layout = registry.layout
    swapped = {"manifest": layout.image(layer(file("b"))), "layer": layout.layers[0]}
    pinned = {"manifest": layout.image(layer(file("a"))), "layer": layout.layers[0]}
    layout.blob(pinned[part]).write_bytes(layout.blob(swapped[part]).read_bytes())
    with pytest.raises(ImageError, match=r"(?i)does not match|digest did not match|size mismatch"):
        pull(f"{registry.name}@{pinned['manifest']['digest']}")


@pytest.mark.slow
def test_a_layer_is_never_fetched_from_an_address_that_the_image_gives(registry):
    elsewhere = f"http://127.0.0.1:{registry.server_port}/elsewhere"
    registry.layout.of(layer(file("a")), each_layer={"urls": [elsewhere]})
    with pytest.raises(ImageError, match="outside its registry"):
        pull(registry.name)
    assert "/elsewhere" not in registry.asked


@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("registry.invalid/app", "AGENT_SANDBOX_DOWNLOADS=0 forbids"),
        ("localhost.invalid/app", "AGENT_SANDBOX_DOWNLOADS=0 forbids"),
        ("localhost:5000", "AGENT_SANDBOX_DOWNLOADS=0 forbids"),  # an image and its tag
        ("localhost:5000/app", "needs `skopeo`"),
    ],
)
def test_without_downloads_only_loopback_is_allowed(monkeypatch, tmp_path, name, complaint):
    monkeypatch.setenv("PATH", str(tmp_path))  # with no skopeo, nothing can be dialled
    with pytest.raises(ImageError, match=complaint):
        pull(name)
