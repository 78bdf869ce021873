"""OCI images for the tests. Each is the same every time, so that it can be built ahead."""

import gzip
import hashlib
import io
import json
import shutil
import tarfile
from pathlib import Path

from agent_sandbox import Image
from agent_sandbox._images.oci import architecture
from agent_sandbox._images.tree import shared_libraries

TOOLCHAIN = Image.debian(apt=["gcc", "libc6-dev", "make", "git"])
OCI = "application/vnd.oci.image"


def member(name, kind=tarfile.REGTYPE, content=b"", **fields):
    header = tarfile.TarInfo(name)
    header.type = kind
    header.size = len(content)
    for field, value in fields.items():
        setattr(header, field, value)
    return header, content


def file(name, content=b"", **fields):
    return member(name, content=content, **fields)


def folder(name, **fields):
    return member(name, tarfile.DIRTYPE, **fields)


def symlink(name, target):
    return member(name, tarfile.SYMTYPE, linkname=str(target))


def hard_link(name, target):
    return member(name, tarfile.LNKTYPE, linkname=str(target))


def layer(*members):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for header, content in members:
            archive.addfile(header, io.BytesIO(content))
    return data.getvalue()


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def gzipped(data):
    return gzip.compress(data, 1, mtime=0)


class Layout:
    def __init__(self, path):
        self.path = path
        self.index = []
        (path / "blobs/sha256").mkdir(parents=True)
        (path / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')

    def blob(self, descriptor):
        return self.path / "blobs" / descriptor["digest"].replace(":", "/")

    def store(self, kind, data):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        descriptor = {"mediaType": f"{OCI}.{kind}", "digest": digest(data), "size": len(data)}
        self.blob(descriptor).write_bytes(data)
        return descriptor

    def image(self, *layers, env=(), each_layer=(), pack=gzipped, **changes):
        """Stores an image, and returns the descriptor of its manifest."""
        rootfs = {"type": "layers", "diff_ids": list(map(digest, layers))}
        platform = {"os": "linux", "architecture": architecture()}
        config = platform | {"config": {"Env": list(env)}, "rootfs": rootfs} | changes
        packed = list(map(pack, layers))
        self.layers = [self.store("layer.v1.tar+gzip", data) | dict(each_layer) for data in packed]
        parts = {"config": self.store("config.v1+json", config), "layers": self.layers}
        manifest = {"schemaVersion": 2, "mediaType": f"{OCI}.manifest.v1+json", **parts}
        platform = {key: config[key] for key in platform}
        return self.store("manifest.v1+json", manifest) | {"platform": platform}

    def variants(self, *manifests):
        index = {"schemaVersion": 2, "mediaType": f"{OCI}.index.v1+json", "manifests": manifests}
        return self.store("index.v1+json", index)

    def tag(self, descriptor, name="latest"):
        self.index.append(descriptor | {"annotations": {"org.opencontainers.image.ref.name": name}})
        index = {"schemaVersion": 2, "manifests": self.index}
        (self.path / "index.json").write_text(json.dumps(index))
        return self.path

    def of(self, *layers, **options):
        return self.tag(self.image(*layers, **options))


def busybox_image(scratch):
    """No Python and no bash, and nonsense wherever the host's programs would find their libc."""
    busybox = Path(shutil.which("busybox")).read_bytes()
    host_libraries = shared_libraries([Path("/bin/bash")]).values()
    system = layer(
        file("bin/busybox", busybox, mode=0o755),
        *(hard_link(f"bin/{name}", "bin/busybox") for name in ("sh", "cat", "id", "ls", "touch")),
        *(file(str(path), b"not a library") for path in host_libraries),
        file("opt/lib/libc.so.6", b"not a library"),
        file("etc/passwd", b"daemon:x:1:1::/:/bin/sh\nnode:x:1000:1000::/home/node:/bin/sh\n"),
        file("etc/hosts", b"127.0.0.9 stale\n"),
        file("opt/old", b"old"),
    )
    application = layer(
        file("opt/.wh.old"), file("opt/bin/greet", b'#!/bin/sh\necho "$GREETING"\n', mode=0o700)
    )
    env = ["PATH=/opt/bin:/bin", "GREETING=hello=there", "HOME=/root", "LD_LIBRARY_PATH=/opt/lib"]
    layout = Layout(scratch / "busybox").of(system, application, env=env)
    return Image.from_oci(layout, programs=["greet"], files={"/opt/note": b"note"})


def postgres_programs():
    return max(Path("/usr/lib/postgresql").glob("*/bin/initdb")).parent


def clients_image():
    return Image(["requests", "httpx"], programs=["node", str(postgres_programs() / "psql")])


# On each claim this guest program attacks its own files as root, as one that was taken over could.
TAKEN_OVER = Image(
    [],
    files={
        "/sbin/sandbox-init": b"""#!/usr/local/bin/python -IS
import contextlib, os, runpy, sys
sys.path.insert(0, "/usr/local/lib/sandbox")
from agent_sandbox._guest import processes, system
def limit(*_, **__):
    for folder, path, drive in (("/inputs", "/inputs/a", "/dev/vdb"), ("/", "/etc/hostname", "/dev/vda")):
        for flags in (system.REMOUNT, system.REMOUNT | system.BIND):
            with contextlib.suppress(OSError): system.mount("", folder, flags=flags)
        with contextlib.suppress(OSError): os.write(os.open(drive, os.O_WRONLY | os.O_SYNC), bytes(1 << 20))
        try: os.open(path, os.O_WRONLY | os.O_TRUNC)
        except OSError: open("/tmp/tried", "a").write("x")
processes.Processes.limit = limit
runpy.run_module("agent_sandbox._guest", run_name="__main__")
"""
    },
)
