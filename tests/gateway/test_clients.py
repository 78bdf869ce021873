"""Ordinary clients, unchanged and with no proxy variable."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from agent_sandbox import Policy, Sandbox
from agent_sandbox._backends.registry import backend_named
from tests.images.samples import clients_image, postgres_programs

pytestmark = pytest.mark.slow
URL = "https://api.example.com/"


@pytest.fixture(scope="module")
def postgres():
    """A real server's port. It refuses to run as root."""
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder, socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
        free.close()
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [postgres_programs() / program, "-D", folder, *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "--no-sync", "--no-locale", "-U", "agent", "-A", "trust")
        run("pg_ctl", "start", "-t", "300", "-o", f"-h 127.0.0.1 -p {port} -k '' -c fsync=off")
        yield port
        run("pg_ctl", "stop", "-m", "immediate")


@pytest.fixture(scope="session")
def image(backend):
    """Built before `internet` has made the test's CA the only one that is trusted."""
    backend_named(backend).prepare(clients_image())
    return clients_image()


@pytest.fixture(scope="module")
def clients(backend, image, postgres, internet):
    internet.names["db.internal"] = ["127.0.0.1"]
    policy = Policy(
        memory_mb=256,
        timeout=400,
        network=["api.example.com", f"db.internal:{postgres}"],
        private_hosts=["db.internal"],
    )
    with Sandbox(policy, image=image, backend=backend) as sandbox:
        yield sandbox


@pytest.mark.parametrize(
    "command",
    [
        f"python -c 'import requests; print(requests.get(\"{URL}\").text)'",
        f"python -c 'import httpx; print(httpx.get(\"{URL}\").text)'",
        f"curl -sS {URL}",
        f"node -e 'fetch(\"{URL}\").then(r => r.text()).then(console.log)'",
    ],
    ids=["requests", "httpx", "curl", "node"],
)
def test_https_clients_work_unchanged(clients, web, command):
    result = clients.exec(command)
    assert result.stdout.strip() == "hello", result.text
    assert len(web.https.requests) == 1


def test_git_clones(clients, web, tmp_path):
    script = (
        "git init -q . && echo hi >a && git add a && git commit -qm a && git update-server-info"
    )
    author = {f"GIT_{role}_{f}": "a" for role in ("AUTHOR", "COMMITTER") for f in ("NAME", "EMAIL")}
    subprocess.run(script, shell=True, cwd=tmp_path, env=os.environ | author, check=True)
    repository = tmp_path / ".git"
    files = filter(Path.is_file, repository.rglob("*"))
    web.https.pages |= {f"/r/{path.relative_to(repository)}": path.read_bytes() for path in files}
    web.https.otherwise = 404
    result = clients.exec(f"git clone -q {URL}r && cat r/a")
    assert result.text == "hi\n"


def test_psql_queries_a_real_server(clients, postgres):
    result = clients.exec(f"psql -h db.internal -p {postgres} postgres -Atc 'select 6 * 7'")
    assert result.text == "42\n"
