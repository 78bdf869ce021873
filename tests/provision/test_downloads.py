"""Upstream's releases, served from loopback."""

import dataclasses
import hashlib
import http.server
import io
import platform
import socket
import tarfile
import threading

import pytest

from agent_sandbox import BackendUnavailableError
from agent_sandbox._backends.firecracker import binary as firecracker
from agent_sandbox._backends.firecracker import kernel
from agent_sandbox._backends.gvisor import binary as gvisor


def program(says):
    return f"#!/bin/sh\necho '{says}'\n".encode()


@pytest.fixture(autouse=True)
def bare_host(tmp_path, monkeypatch):
    """A host with an empty cache, no programs on its PATH, and no Debian to fall back on."""
    monkeypatch.setenv("AGENT_SANDBOX_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name in ("FIRECRACKER", "RUNSC", "KERNEL"):
        monkeypatch.delenv(f"AGENT_SANDBOX_{name}", raising=False)
    monkeypatch.setattr("agent_sandbox._provision.debian.codename", lambda: None)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")


@pytest.fixture
def upstream(monkeypatch):
    """Points a module's pinned download at a loopback server, and allows downloads."""
    served = {}
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(302 if self.path == "/release" else 200)
            self.send_header("Location", "/file")
            self.end_headers()
            self.wfile.write(served["content"])

        def log_message(self, *_):
            pass

    def serve(module, content, *, pinned=None, port=None):
        served["content"] = content
        real = module.UPSTREAM[platform.machine()]
        digest = hashlib.new(real.algorithm, pinned or content).hexdigest()
        url = f"http://127.0.0.1:{port or server.server_port}/release"
        local = dataclasses.replace(real, url=url, digest=digest)
        monkeypatch.setitem(module.UPSTREAM, platform.machine(), local)
        monkeypatch.setenv("AGENT_SANDBOX_DOWNLOADS", "1")
        return requests

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield serve
        server.shutdown()


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_firecracker_and_its_jailer_are_downloaded_once(upstream, monkeypatch, machine):
    monkeypatch.setattr("platform.machine", lambda: machine)
    assert firecracker.UPSTREAM[machine].url.endswith(f"-{machine}.tgz")
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as release:
        for name in ("firecracker", "jailer"):
            content = program(f"{name.title()} v1.16.1")
            member = tarfile.TarInfo(f"release-v1.16.1-{machine}/{name}-v1.16.1-{machine}")
            member.size = len(content)
            release.addfile(member, io.BytesIO(content))
    requests = upstream(firecracker, archive.getvalue())
    found = firecracker.find_binaries()
    assert (found.version, found.jailer.read_bytes()) == ("1.16.1", program("Jailer v1.16.1"))
    assert firecracker.find_binaries() == found
    assert requests == ["/release", "/file"]


def test_runsc_is_downloaded_when_the_one_on_the_path_is_too_old(upstream, tmp_path):
    (tmp_path / "runsc").write_bytes(program("runsc version 0.0~20221219.0"))
    (tmp_path / "runsc").chmod(0o755)
    upstream(gvisor, program("runsc version release-20260622.0"))
    assert gvisor.find_runsc().version == "release-20260622.0"


def test_a_host_without_debian_downloads_a_kernel(upstream):
    upstream(kernel, b"\x7fELF kernel")
    assert {name: path.read_bytes() for name, path in kernel.find_kernel().files.items()} == {
        "vmlinux": b"\x7fELF kernel"
    }


def test_an_arm_host_takes_only_an_arm_kernel(upstream, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    upstream(kernel, b"\x7fELF kernel")
    with pytest.raises(BackendUnavailableError, match=r"not an uncompressed kernel \(an `Image`"):
        kernel.find_kernel()
    image = bytes(56) + b"ARM\x64"
    upstream(kernel, image)
    assert kernel.find_kernel().files["vmlinux"].read_bytes() == image


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_each_processor_is_given_its_own_runsc(upstream, monkeypatch, machine):
    monkeypatch.setattr("platform.machine", lambda: machine)
    assert gvisor.UPSTREAM[machine].url.endswith(f"/20260622.0/{machine}/runsc")
    requests = upstream(gvisor, program("runsc version release-20260622.0"))
    assert gvisor.find_runsc().version == "release-20260622.0"
    assert requests == ["/release", "/file"]


def test_a_download_with_another_hash_is_neither_run_nor_kept(upstream, tmp_path):
    upstream(gvisor, f"#!/bin/sh\n: >{tmp_path}/ran".encode(), pinned=b"the real one")
    with pytest.raises(BackendUnavailableError, match="does not have the sha256"):
        gvisor.find_runsc()
    assert not (tmp_path / "ran").exists()
    assert not list(tmp_path.rglob("runsc"))


def test_downloads_can_be_forbidden(upstream, monkeypatch):
    requests = upstream(firecracker, b"")
    monkeypatch.setenv("AGENT_SANDBOX_DOWNLOADS", "0")
    with pytest.raises(
        BackendUnavailableError, match=r"DOWNLOADS=0 forbids.*AGENT_SANDBOX_FIRECRACKER"
    ):
        firecracker.find_binaries()
    assert requests == []


def test_an_unreachable_upstream_is_named_with_a_remedy(upstream):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        upstream(gvisor, b"", port=closed.getsockname()[1])
        with pytest.raises(
            BackendUnavailableError, match=r"cannot be reached.*AGENT_SANDBOX_RUNSC"
        ):
            gvisor.find_runsc()


@pytest.mark.parametrize(
    ("says", "cause"),
    [
        ("Firecracker v1.16.0", "vsock hangs"),
        ("Firecracker v1.7.0", "oldest"),
        ("hello", "not Firecracker"),
    ],
)
def test_a_configured_firecracker_that_cannot_work_is_refused(tmp_path, monkeypatch, says, cause):
    (tmp_path / "fc").write_bytes(program(says))
    monkeypatch.setenv("AGENT_SANDBOX_FIRECRACKER", str(tmp_path / "fc"))
    with pytest.raises(BackendUnavailableError, match=cause):
        firecracker.find_binaries()
