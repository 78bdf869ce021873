import os
import shutil
import signal

import pytest

from agent_sandbox import Result


def test_a_script_is_a_filter_with_exact_bytes_and_its_own_exit_code(cli, backend, tmp_path):
    (tmp_path / "my filter.sh").write_text(
        'cat; echo "$1 $(cat /inputs/in.txt)" >&2; echo made >/outputs/out.txt; exit 7'
    )
    (tmp_path / "in.txt").write_text("given")
    data = bytes(range(256)) * 6000
    done = cli("run", "my filter.sh", "--input", "in.txt", "--outputs", "o", "--", "-x", input=data)
    assert (done.returncode, done.stdout == data) == (7, True)
    assert done.stderr.endswith(f"-x given\nSaved {tmp_path}/o/out.txt\n".encode())
    assert (tmp_path / "o/out.txt").read_text() == "made\n"


def test_the_value_of_code_stays_off_stdout(cli):
    done = cli("run", "-", input=b"import os; os.write(1, b'\\xff\\r\\n\\x1b')\n6 * 7")
    assert (done.returncode, done.stdout, done.stderr) == (0, b"\xff\r\n\x1b", b"42\n")


def test_an_exception_is_a_traceback_and_exit_code_1(cli):
    done = cli("run", "-c", "open('/outputs/a', 'w').close(); 1 / 0", input=b"unread")
    assert (done.returncode, done.stdout) == (1, b"")
    assert b"ZeroDivisionError: division by zero\n" in done.stderr
    assert b"pass --outputs DIR" in done.stderr
    assert b"Standard input was not read" in done.stderr


def test_an_exit_adds_no_words_of_ours(cli):
    done = cli("run", "-c", "raise SystemExit(4)")
    assert (done.returncode, done.stderr) == (4, b"")


def test_a_closed_standard_input_is_an_empty_one(cli, tmp_path):
    (tmp_path / "count.sh").write_text("wc -c; test ! -t 0")
    done = cli("run", "count.sh", preexec_fn=lambda: os.close(0))
    assert (done.returncode, done.stdout) == (0, b"0\n")


def test_json_is_the_result_and_nothing_else(cli):
    code = "import os; print('hi'); [os.environ.get(name) for name in 'ABC']"
    done = cli("run", "--json", "--env", "A", "--env", "B=2", "-c", code, env={"A": "1", "C": "3"})
    result = Result.model_validate_json(done.stdout)
    assert (result.stdout, result.value, done.stderr) == ("hi\n", "['1', '2', None]", b"")


def test_a_slow_reader_loses_nothing_beyond_the_output_limit(cli):
    cli.policy("max_output_bytes = 1000")
    process = cli.start("run", "--language", "bash", "-c", "seq 500000")
    lines = b"".join(iter(lambda: process.stdout.raw.read(64), b"")).split()
    assert lines == [b"%d" % number for number in range(1, 500001)]
    assert process.wait() == 0


def test_a_timeout_is_124_and_names_the_remedy(cli):
    cli.policy("timeout = 0.5")
    done = cli("run", "-c", "while True: pass")
    assert done.returncode == 124
    assert b"Raise `timeout`" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGPIPE])
@pytest.mark.slow
def test_a_signal_or_a_closed_pipe_ends_the_guest_quietly(cli, number, running_guests):
    # A shell's background job ignores this signal, and the command would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    process = cli.start("run", "-c", "import time\nwhile True: print('on'); time.sleep(0.05)")
    assert process.stdout.readline() == b"on\n"
    [guest] = running_guests(process.pid)
    if number == signal.SIGPIPE:
        process.stdout.close()
    else:
        process.send_signal(number)
    assert (process.wait(), process.stderr.read()) == (128 + number, b"")
    assert not os.path.exists(f"/proc/{guest}")


def test_a_full_disk_is_an_error(cli):
    with open("/dev/full", "wb") as full:
        done = cli("run", "-c", "print(1)", stdout=full)
    assert done.returncode == 125
    assert b"No space left" in done.stderr


def test_a_terminal_gets_no_control_codes(cli):
    ours, device = os.openpty()
    cli("run", "-c", r"import os; os.write(1, b'\x1b]0;title\x07\n');", stdout=device)
    assert os.read(ours, 4096) == b"\\x1b]0;title\\x07\r\n"
    os.close(ours), os.close(device)


@pytest.mark.slow
def test_the_suffix_brings_node_into_the_image(cli, tmp_path):
    assert shutil.which("node")
    (tmp_path / "a.mjs").write_text("console.log(process.argv[2])")
    assert cli("run", "a.mjs", "word").stdout == b"word\n"


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        ((), 2, "give one of FILE, - and -c CODE"),
        (("gone.py",), 125, "gone.py does not exist"),
        (("policy.toml",), 125, "Pass --language"),
        (("-c", "1", "--input", "gone"), 125, "--input gone does not exist"),
        (("-c", "1", "--env", "API_KEY=hunter2"), 125, 'secrets.API_KEY = { env = "API_KEY"'),
    ],
)
def test_a_mistake_says_what_to_pass(cli, arguments, exit_code, message):
    done = cli("run", *arguments)
    assert (done.returncode, done.stdout) == (exit_code, b"")
    assert message in done.stderr.decode()
    assert b"hunter2" not in done.stderr
