"""A real S3 server on loopback: SeaweedFS, from conda-forge."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

_PREFIX = Path(__file__).parents[2] / ".cache/seaweedfs"
_KEYS = {"accessKey": "made-up", "secretKey": "made-up-too"}
_START_SECONDS = 180


def _program():
    if found := shutil.which("weed"):
        return found
    _PREFIX.parent.mkdir(exist_ok=True)
    with FileLock(f"{_PREFIX}.lock"):
        if not (_PREFIX / "bin/weed").exists():
            assert shutil.which("micromamba"), "Put SeaweedFS's `weed`, or micromamba, on the PATH."
            install = [
                "micromamba",
                "create",
                "-qy",
                "-p",
                _PREFIX,
                "-c",
                "conda-forge",
                "seaweedfs",
            ]
            subprocess.run(install, check=True)
    return _PREFIX / "bin/weed"


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def s3_server(folder):
    """Yields the variables with which a client reaches its bucket, which is named `bucket`."""
    services = ("master", "volume", "filer", "s3")
    names = [f"{service}.port{kind}" for service in services for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    identity = {
        "name": "tests",
        "credentials": [_KEYS],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [_program(), "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=.", "-s3"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-s3.config=s3.json"]
    command += ["-master.volumeSizeLimitMB=1000", "-volume.max=100"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with (folder / "log").open("wb") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        _wait_for(ports["s3.port"], server, folder / "log")
        shell = [
            _program(),
            "shell",
            f"-master=127.0.0.1:{ports['master.port']}.{ports['master.port.grpc']}",
        ]
        subprocess.run(
            shell, input=b"s3.bucket.create -name bucket", cwd=folder, check=True, timeout=60
        )
        yield {
            "AWS_ENDPOINT": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": _KEYS["accessKey"],
            "AWS_SECRET_ACCESS_KEY": _KEYS["secretKey"],
        }
    finally:
        server.kill()
        server.wait()


def _wait_for(port, server, log):
    deadline = time.monotonic() + _START_SECONDS
    while True:
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                return
        assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-2000:]
        time.sleep(0.1)
