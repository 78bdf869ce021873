"""Kubeconfigs as people have them. The server only says which credentials it was sent."""

import json
import os
import sys

import pytest
from aiohttp import web

from agent_sandbox._backends.kubernetes.api import Api, ApiError


@pytest.fixture
async def server():
    async def answer(request):
        credentials = request.headers.get("Authorization", "")
        status = 401 if "expired" in credentials else 200
        return web.json_response({"credentials": credentials}, status=status)

    application = web.Application()
    application.router.add_get("/", answer)
    runner = web.AppRunner(application)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    await runner.cleanup()


def kubeconfig(path, server, **user):
    name = path.name
    settings = {
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "clusters": [{"name": name, "cluster": {"server": server}}],
        "users": [{"name": name, "user": user}],
    }
    path.write_text(json.dumps(settings))
    return str(path)


@pytest.fixture
async def connect():
    made = []

    def connect(paths):
        made.append(Api(paths, None))
        return made[-1]

    yield connect
    for api in made:
        await api.close()


async def sent_by(api):
    return (await api.request("GET", "/"))["credentials"]


async def test_the_first_of_several_files_names_the_context(server, connect, tmp_path):
    paths = [kubeconfig(tmp_path / name, server, token=name) for name in ("dev", "prod")]
    assert await sent_by(connect(os.pathsep.join(paths))) == "Bearer dev"


async def test_a_tokens_newline_and_a_netrc_do_no_harm(server, connect, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("made-up\n")
    (tmp_path / "netrc").write_text("default login a password b")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    path = kubeconfig(tmp_path / "config", server, tokenFile=str(tmp_path / "token"))
    assert await sent_by(connect(path)) == "Bearer made-up"


async def test_expired_credentials_are_loaded_again_until_that_works(server, connect, tmp_path):
    api = connect(kubeconfig(tmp_path / "config", server, token="expired"))
    with pytest.raises(ApiError, match="401"):
        await sent_by(api)
    (tmp_path / "config").write_text("half: [written")
    with pytest.raises(ApiError, match="no credentials from"):
        await sent_by(api)
    kubeconfig(tmp_path / "config", server, token="new")
    assert await sent_by(api) == "Bearer new"


async def test_a_plugin_that_fails_is_named_and_nothing_is_sent(server, connect, tmp_path):
    plugin = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": sys.executable,
        "args": ["-c", "exit(1)"],
    }
    path = kubeconfig(tmp_path / "config", server.replace("http", "https"), exec=plugin)
    with pytest.raises(ApiError, match="credential plugin failed"):
        await sent_by(connect(path))
