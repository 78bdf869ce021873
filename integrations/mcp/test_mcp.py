"""Both MCP commands, as the official SDK's client uses them."""

import asyncio
import base64
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from mcp import Client, MCPError, StdioServerParameters

from agent_sandbox import InvalidArgumentError
from agent_sandbox.integrations.mcp import serve_stdio

# scripts/test-releases sets this, to serve this client from an older SDK.
COMMAND = os.environ.get("TEST_MCP_COMMAND") or str(Path(sys.executable).with_name("agent-sandbox"))
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="  # noqa: E501


@pytest.fixture
def connect(request, tmp_path):
    backend = request.getfixturevalue("backend") if "backend" in request.fixturenames else "gvisor"
    policy = tmp_path / "policy.toml"
    policy.write_text("memory_mb = 256")

    def client(name, *arguments, env=None, **options):
        words = [name, "--backend", backend, "--policy", *map(str, (policy, *arguments))]
        env = os.environ | (env or {})
        return Client(StdioServerParameters(command=COMMAND, args=words, env=env), **options)

    return client


async def run(client, code, **more):
    return await client.call_tool("run_code", {"code": code, **more})


async def test_a_client_runs_code_keeps_state_and_sees_images(connect, backend, tmp_path):
    async with connect("mcp", "--minimal", "--outputs", tmp_path / "out") as client:
        [tool] = (await client.list_tools()).tools
        assert (tool.name, tool.input_schema["required"]) == ("run_code", ["code"])
        await run(client, "x = 21; open('/outputs/a.txt', 'w').write('kept')")
        reply = await run(client, "x * 2")
        assert (reply.content[0].text.strip(), reply.is_error) == ("42", False)
        plot = f"class Plot:\n def _repr_png_(self): return {base64.b64decode(PNG)}\nPlot()"
        image = (await run(client, plot)).content[1]
        assert (image.mime_type, image.data) == ("image/png", PNG)
    assert (tmp_path / "out/a.txt").read_text() == "kept"


@pytest.mark.slow
async def test_connections_share_nothing_and_mistakes_are_told(connect):
    async with (
        connect("mcp", "--minimal") as one,
        connect("mcp", "--minimal", mode="legacy") as two,
    ):
        await run(one, "x = 1")
        reply = await run(two, "x")
        assert reply.is_error
        assert "NameError" in reply.content[0].text
        assert "`code` is missing" in (await one.call_tool("run_code")).content[0].text
        with pytest.raises(MCPError, match="The only tool here is run_code"):
            await one.call_tool("other")


@pytest.mark.slow
async def test_a_cancelled_call_stops_its_code(connect):
    async with connect("mcp", "--minimal") as client:
        await run(client, "x = 1")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run(client, "import time; time.sleep(50); x = 2"), 1)
        assert (await run(client, "x")).content[0].text.strip() == "1"


@pytest.mark.slow
async def test_a_host_that_cannot_run_guests_tells_the_client_why(connect):
    async with connect("mcp", "--minimal", env={"AGENT_SANDBOX_RUNSC": "/gone"}) as client:
        reply = await run(client, "1")
    assert reply.is_error
    assert "Correct it, or unset it" in reply.content[0].text


@pytest.mark.parametrize(("ending", "exit_code"), [("input", 0), ("signal", 143)])
@pytest.mark.slow
def test_the_server_ends_with_its_guest_in_mid_call(
    ending, exit_code, tmp_path, running_guests, eventually
):
    policy = tmp_path / "policy.toml"
    policy.write_text("memory_mb = 256\ntimeout = 2000")
    client = {"name": "test", "version": "1"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
    call = {"name": "run_code", "arguments": {"code": "import time; time.sleep(2000)"}}
    log = tmp_path / "audit.jsonl"
    argv = [COMMAND, "mcp", "--minimal", "--backend", "gvisor", "--policy", policy, "--audit", log]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        for message in (
            {"id": 1, "method": "initialize", "params": hello},
            {"method": "notifications/initialized"},
            {"id": 2, "method": "tools/call", "params": call},
        ):
            print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)
        eventually(lambda: log.exists() and "time.sleep" in log.read_text())
        [guest] = running_guests(server.pid)
        server.stdin.close() if ending == "input" else server.terminate()
        assert server.wait() == exit_code
    assert not os.path.exists(f"/proc/{guest}")


@pytest.mark.slow
async def test_the_readmes_config_wraps_a_third_party_server(connect):
    blocks = re.findall(
        r"```json\n(.*?)```", Path(__file__).with_name("README.md").read_text(), re.S
    )
    servers = {k: v for block in blocks for k, v in json.loads(block)["mcpServers"].items()}
    async with connect(*servers["time"]["args"]) as client:
        noon = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
        reply = await client.call_tool("convert_time", noon)
    assert "T21:00:00+09:00" in reply.content[0].text


COUNT = "n = globals().get('n', 0) + 1; n"
OWN_SERVER = """
import asyncio, sys
from agent_sandbox import Image, Policy, scope
from agent_sandbox.integrations.mcp import serve_stdio

with scope("ann"):
    options = {"image": Image.minimal(), "backend": "gvisor", "store": sys.argv[1]}
    asyncio.run(serve_stdio(Policy(memory_mb=256), **options))
"""


@pytest.mark.slow
async def test_a_restarted_server_goes_on_with_its_own_conversation(connect, store, monkeypatch):
    # The client would kill a server that takes four seconds over its last checkpoint.
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 120)

    async def count(name):
        async with connect("mcp", "--minimal", "--store", store, "--conversation", name) as client:
            return (await run(client, COUNT)).content[0].text.strip()

    assert [await count(name) for name in ("ann", "bob", "ann")] == ["1", "1", "2"]


@pytest.mark.slow
@pytest.mark.parametrize("program", ["command", "own"])
def test_a_server_that_is_ended_right_after_a_reply_loses_nothing(program, store, tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text("memory_mb = 256")
    argv = [COMMAND, "mcp", "--minimal", "--backend", "gvisor", "--policy", policy]
    argv += ["--store", store, "--conversation", "ann"]
    if program == "own":
        argv = [sys.executable, "-c", OWN_SERVER, store]

    def count(*, closes_input):
        client = {"name": "test", "version": "1"}
        hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
        code = f"import os; noise = os.urandom(30_000_000); {COUNT}"
        call = {"name": "run_code", "arguments": {"code": code}}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(argv, **pipes, start_new_session=True) as server:
            for message in (
                {"id": 1, "method": "initialize", "params": hello},
                {"method": "notifications/initialized"},
                {"id": 2, "method": "tools/call", "params": call},
            ):
                print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)
            reply = next(m for m in map(json.loads, server.stdout) if m.get("id") == 2)
            if closes_input:
                server.stdin.close()
                # The server is then ending, and has its checkpoint still to write.
                with suppress(subprocess.TimeoutExpired):
                    server.wait(0.1)
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)
            server.wait()
        return reply["result"]["content"][0]["text"].strip()

    assert [count(closes_input=closes) for closes in (True, False, True)] == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("given", "missing"), [("--store", "--conversation"), ("--conversation", "--store")]
)
def test_a_store_and_a_name_need_each_other(given, missing, tmp_path):
    argv = [COMMAND, "mcp", given, "ann"]
    done = subprocess.run(argv, cwd=tmp_path, input="", capture_output=True, text=True)
    assert done.returncode != 0 and f"{given} needs {missing}" in done.stderr


async def test_a_server_with_a_store_needs_a_scope_with_a_key(store):
    with pytest.raises(InvalidArgumentError, match=r"scope\(name\)"):
        await serve_stdio(store=store)
