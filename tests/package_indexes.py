"""An npm registry and a signed apt archive, made of files for a server on loopback."""

import base64
import hashlib
import io
import json
import subprocess
import tarfile
import tempfile
from email.utils import formatdate
from pathlib import Path

from agent_sandbox._provision import debian


def npm_archive(manifest, files=None):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for path, text in ({"package.json": json.dumps(manifest)} | (files or {})).items():
            member = tarfile.TarInfo(f"package/{path}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return content.getvalue()


def npm_pages(archives, url):
    """The content of each path of a registry at `url`, which has one version of each package."""
    pages = {}
    for number, content in enumerate(archives):
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            manifest = json.load(archive.extractfile("package/package.json"))
        digest = base64.b64encode(hashlib.sha512(content).digest()).decode()
        dist = {"tarball": f"{url}/files/{number}.tgz", "integrity": f"sha512-{digest}"}
        page = {
            "name": manifest["name"],
            "dist-tags": {"latest": manifest["version"]},
            "versions": {manifest["version"]: manifest | {"dist": dist}},
        }
        pages["/" + manifest["name"].replace("/", "%2f")] = json.dumps(page).encode()
        pages[f"/files/{number}.tgz"] = content
    return pages


def deb(name, **fields):
    """A package whose one program prints its name."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "root")
        (root / "DEBIAN").mkdir(parents=True)
        (root / "usr/bin").mkdir(parents=True)
        (root / "usr/bin" / name).write_text(f"#!/bin/sh\necho {name}\n")
        (root / "usr/bin" / name).chmod(0o755)
        fields = {"Package": name, "Version": "1:1.0+b1", "Architecture": "all"} | fields
        fields |= {"Maintainer": "tests", "Description": "a test"}
        (root / "DEBIAN/control").write_text("".join(f"{k}: {v}\n" for k, v in fields.items()))
        _run("dpkg-deb", "--root-owner-group", "--build", root, f"{folder}/built.deb")
        return Path(folder, "built.deb").read_bytes()


def apt_pages(debs, url, folder):
    """Like `npm_pages`. It also writes folder/apt.conf, for the host's APT_CONFIG."""
    pages = {f"/pool/{number}+x.deb": content for number, content in enumerate(debs)}
    listing = b""
    for path, content in pages.items():
        (folder / "one.deb").write_bytes(content)
        listing += _run("dpkg-deb", "--field", folder / "one.deb")
        listing += (
            f"Filename: {path[1:]}\nSize: {len(content)}\nSHA256: {_sha256(content)}\n\n".encode()
        )
    architecture = _run("dpkg", "--print-architecture").decode().strip()
    listing_path = f"main/binary-{architecture}/Packages"
    release = (
        f"Codename: {debian.codename()}\nDate: {formatdate(0, usegmt=True)}\nComponents: main\n"
        f"Architectures: {architecture}\nSHA256:\n {_sha256(listing)} {len(listing)} {listing_path}\n"
    )
    signed, key = _signed(release.encode())
    (folder / "keys").mkdir()
    (folder / "keys/test.gpg").write_bytes(key)
    (folder / "sources.list").write_text(f"deb {url} {debian.codename()} main\n")
    (folder / "apt.conf").write_text(
        f'Dir::Etc::SourceList "{folder}/sources.list"; Dir::Etc::SourceParts "/dev/null";\n'
        f'Dir::Etc::TrustedParts "{folder}/keys"; Acquire::http::Proxy::127.0.0.1 "DIRECT";\n'
    )
    dists = f"/dists/{debian.codename()}"
    pages |= {f"{dists}/InRelease": signed, f"{dists}/{listing_path}": listing}
    return {path.replace("+", "%2b"): content for path, content in pages.items()}


def _signed(text):
    """The text with its signature, and the public key, which is made for it."""
    with tempfile.TemporaryDirectory() as home:
        # A key that is older than any guest's clock.
        gpg = ("gpg", "--homedir", home, "--batch", "--faked-system-time", "20200101T000000")
        try:
            _run(*gpg, "--passphrase", "", "--quick-generate-key", "tests", "ed25519", "sign", "0")
            return _run(*gpg, "--clearsign", feed=text), _run(*gpg, "--export")
        finally:
            _run("gpgconf", "--homedir", home, "--kill", "gpg-agent")


def _sha256(content):
    return hashlib.sha256(content).hexdigest()


def _run(*argv, feed=None):
    return subprocess.run(argv, input=feed, capture_output=True, check=True).stdout
