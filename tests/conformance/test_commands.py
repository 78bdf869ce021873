import asyncio
import socket
import urllib.request

import pytest

from agent_sandbox import SandboxTimeoutError


@pytest.mark.contract
def test_a_string_goes_to_bash_and_a_list_is_argv(shared):
    result = shared.exec("echo $((1 + 1)); echo oops >&2; exit 4")
    assert (result.status, result.exit_code) == ("error", 4)
    assert (result.stdout, result.stderr) == ("2\n", "oops\n")
    assert shared.exec(["echo", "$HOME; *"]).stdout == "$HOME; *\n"


def test_exec_keeps_no_state(shared):
    shared.exec("cd /tmp; export A=1")
    assert shared.exec('pwd; echo "[$A]"').stdout == "/workspace\n[]\n"


def test_exec_takes_a_folder_variables_and_input(shared):
    result = shared.exec("pwd; echo $V; cat /dev/stdin", cwd="/tmp", env={"V": "é"}, stdin="in")
    assert result.stdout == "/tmp\né\nin"


def test_large_input_arrives_whole_or_may_go_unread(shared):
    assert shared.exec(["wc", "-c"], stdin=bytes(3_000_000)).stdout == "3000000\n"
    assert shared.exec(["true"], stdin=bytes(3_000_000)).ok


def test_a_script_longer_than_an_argument_may_be_runs(shared):
    assert shared.exec(f"x={'a' * 140_000}; echo ${{#x}}").stdout == "140000\n"


def test_what_cannot_start_is_a_result(shared):
    assert (result := shared.exec(["nosuch"])).exit_code == 127
    assert result.stderr == "nosuch: No such file or directory\n"
    assert "/nowhere" in shared.exec("true", cwd="/nowhere").stderr


def test_a_killed_command_has_the_shells_exit_code(shared):
    assert shared.exec("kill -TERM $$").exit_code == 143


@pytest.mark.contract
def test_a_spawned_process_talks_through_its_pipes(shared):
    process = shared.spawn("while read line; do echo got $line; done; echo bye >&2; exit 5")
    process.stdin.write("a\n")
    assert process.stdout.readline() == b"got a\n"
    assert process.exit_code is None
    process.stdin.write(b"b\nc\n")
    process.stdin.close()
    assert list(process.stdout) == [b"got b\n", b"got c\n"]
    assert (process.stderr.read(), process.wait(), process.exit_code) == (b"bye\n", 5, 5)


@pytest.mark.contract
def test_killing_a_process_ends_all_that_it_started(shared, sleepers):
    process = shared.spawn("setsid sleep 4001 & echo started; sleep 4002")
    process.stdout.readline()
    with pytest.raises(SandboxTimeoutError):
        process.wait(timeout=0.05)
    process.kill()
    assert process.wait() == 137
    assert sleepers(shared) == []


def test_unread_output_holds_the_process_back_and_none_is_lost(make_sandbox):
    sandbox = make_sandbox(max_output_bytes=1000)
    process = sandbox.spawn("head -c 4000000 /dev/zero")
    assert sandbox.run_code("1").ok
    assert process.exit_code is None
    assert sum(map(len, iter(lambda: process.stdout.read(1 << 20), b""))) == 4_000_000
    flood = sandbox.spawn(["yes"])
    assert flood.stdout.read(1) == b"y"
    flood.kill()
    assert flood.wait() == 137


def test_a_process_ends_with_its_sandbox(sandbox):
    process = sandbox.spawn(["sleep", "300"])
    sandbox.close()
    assert (process.wait(), process.stdout.read()) == (137, b"")


@pytest.mark.contract
def test_the_application_can_open_a_server_in_the_guest(sandbox):
    page = bytes(range(256)) * 8000
    sandbox.files.write("page.bin", page)
    server = sandbox.spawn(["python", "-m", "http.server", "8000", "--bind", "127.0.0.1"])
    assert b"Serving" in server.stdout.readline()
    port = sandbox.forward(8000)
    assert sandbox.forward(8000) == port
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(2):
        with direct.open(f"http://127.0.0.1:{port}/page.bin") as response:
            assert response.read() == page
    sandbox.close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_a_forward_passes_a_half_close_on(shared):
    server = shared.spawn(
        [
            "python",
            "-c",
            "import socket; s = socket.create_server(('127.0.0.1', 8001)); print()\n"
            "c = s.accept()[0]; c.sendall(c.makefile('rb').read().upper())",
        ]
    )
    server.stdout.readline()
    with socket.create_connection(("127.0.0.1", shared.forward(8001))) as client:
        client.sendall(b"abc")
        client.shutdown(socket.SHUT_WR)
        assert client.recv(10, socket.MSG_WAITALL) == b"ABC"


def test_a_forward_to_a_port_that_nobody_serves_closes_the_connection(shared):
    with socket.create_connection(("127.0.0.1", shared.forward(9))) as client:
        assert client.recv(1) == b""
    assert not shared.run_code("1").state_lost


async def test_processes_and_forwards_have_async_twins(shared):
    process = await shared.aspawn(["cat"])
    await process.stdin.awrite("a\nb\n")
    await process.stdin.aclose()
    assert [line async for line in process.stdout] == [b"a\n", b"b\n"]
    assert await process.await_() == 0
    reader, writer = await asyncio.open_connection("127.0.0.1", await shared.aforward(9))
    assert await reader.read() == b""
    writer.close()


def test_half_of_an_emoji_in_a_command_does_no_harm(shared):
    assert shared.exec("echo \ud83d $V", env={"V": "\ud83d"}).stdout == "\ufffd \ufffd\n"
    assert shared.exec(["echo", "\ud83d"]).stdout == "\ufffd\n"


def test_output_that_is_not_text_keeps_its_bytes(shared):
    result = shared.exec(r"printf 'caf\351'")
    assert (result.stdout, result.stdout_bytes) == ("caf\ufffd", b"caf\xe9")
    assert type(result).model_validate_json(result.model_dump_json()) == result
    text = shared.exec("printf café")
    assert (text.stdout_bytes, text.raw_stdout) == ("café".encode(), None)


def test_protocols_and_services_have_their_names(shared):
    code = "import socket; socket.getprotobyname('tcp'), socket.getservbyname('https')"
    assert shared.run_code(code).value == "(6, 443)"
