"""The pipes of mcp-wrap. integrations/mcp has it with real servers and the SDK's client."""

import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest


def test_bytes_pass_both_ways_and_the_log_is_plain_text(cli, backend):
    cli.policy("max_output_bytes = 1000")
    data = bytes(range(256)) * 12_000
    server = r"cat; printf '\e[31mred\e]0;title\a\r.%s\n' $ON_THE_HOST >&2; exit 9"
    host = {"ON_THE_HOST": "leaked", "SOME_API_KEY": "hunter2"}
    done = cli("mcp-wrap", "--", "bash", "-c", server, input=data, env=host)
    assert (done.returncode, done.stdout == data) == (9, True)
    assert b"red\\x1b]0;title\\x07\\r.\n" in done.stderr
    assert b"SOME_API_KEY" in done.stderr
    assert b"hunter2" not in done.stderr


@pytest.mark.slow
def test_a_key_from_the_env_block_reaches_its_api_and_not_the_server(cli):
    seen = []

    class Api(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["Authorization"])
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Api) as api:
        threading.Thread(target=api.handle_request, daemon=True).start()
        host = f"127.0.0.1:{api.server_port}"
        cli.policy(f'network = ["{host}"]\nsecrets.KEY = {{ env = "KEY", hosts = ["{host}"] }}')
        server = f"import os, urllib.request as u; print(key := os.environ['KEY']); u.urlopen(u.Request('http://{host}/', headers={{'Authorization': key}}))"
        done = cli("mcp-wrap", "python", "-c", server, env={"KEY": "hunter2"})
    assert (done.returncode, seen) == (0, ["hunter2"])
    assert done.stdout.startswith(b"sandbox-secret-")


@pytest.mark.slow
def test_a_server_that_ignores_the_end_of_input_ends_with_its_client(cli, running_guests):
    process = cli.start("mcp-wrap", "bash", "-c", "echo up; sleep 1000")
    assert process.stdout.readline() == b"up\n"
    [guest] = running_guests(process.pid)
    process.stdin.close()
    process.stdout.close()
    assert process.wait() == 141
    assert not os.path.exists(f"/proc/{guest}")


@pytest.mark.slow
def test_a_signal_ends_it_while_its_output_is_stuck(cli):
    process = cli.start("mcp-wrap", "bash", "-c", "seq 1000000; sleep 1000")
    assert process.stdout.readline() == b"1\n"
    process.terminate()
    assert (process.wait(), process.stderr.read()) == (143, b"")


@pytest.mark.slow
def test_it_says_which_limit_ended_the_sandbox(cli):
    cli.policy("max_lifetime = 2")
    done = cli("mcp-wrap", "bash", "-c", "sleep 1000")
    assert done.returncode == 125
    assert b"max_lifetime" in done.stderr
