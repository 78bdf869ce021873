import asyncio
import json
import threading
from pathlib import Path

import pytest

from agent_sandbox import Result


def resident_mb(field):
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def peak_growth_mb(action):
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_mb("VmRSS")
    return action(), resident_mb("VmHWM") - before


@pytest.mark.parametrize(
    ("code", "text"),
    [
        (r'os.write(1, b"\xff\xfeok");', "\ufffd\ufffdok"),
        (r'os.write(1, b"\xe2\x82"); time.sleep(0.1); os.write(1, b"\xac");', "€"),
        (r'os.write(1, b"cut \xe2\x82");', "cut \ufffd"),
        (r'print("a\ud800b")', "a\ufffdb\n"),
        (r'print("a\0b")', "a\0b\n"),
        (r'"\ud800"', r"'\ud800'"),
    ],
)
def test_any_bytes_become_valid_text(shared, code, text):
    live = []
    result = shared.run_code(f"import os, time; {code}", on_output=live.append)
    assert (result.status, result.text) == ("ok", text)
    assert "".join(live) == result.stdout
    assert json.loads(result.model_dump_json())["text"] == text


def test_a_result_survives_a_json_round_trip(make_sandbox, tmp_path):
    result = make_sandbox(outputs=tmp_path).run_code(
        "class Picture:\n    def _repr_png_(self): return bytes(range(256))\n"
        "display(Picture()); open(b'/outputs/\\xff', 'w'); raise ValueError('\\ud800')"
    )
    assert result.displays[0].data == bytes(range(256))
    assert result.files[0].host_path == tmp_path / "\ufffd"
    assert Result.model_validate_json(result.model_dump_json()) == result


@pytest.mark.contract
def test_output_arrives_while_the_code_runs_on_the_callers_thread(sandbox):
    seen = []

    def on_output(chunk):
        seen.append((chunk.stream, str(chunk), threading.current_thread()))
        sandbox.files.write("seen", "")

    result = sandbox.run_code(
        "import os, sys, time; sys.stdout.write('first')\n"
        "while not os.path.exists('seen'): time.sleep(0.02)\n"
        "sys.stderr.write('second');",
        on_output=on_output,
    )
    here = threading.current_thread()
    assert result.ok
    assert seen == [("stdout", "first", here), ("stderr", "second", here)]


async def test_an_async_callback_runs_on_the_callers_loop(shared):
    seen = []

    async def on_output(chunk):
        seen.append((chunk, asyncio.get_running_loop()))

    await shared.aexec("printf a", on_output=on_output)
    assert seen == [("a", asyncio.get_running_loop())]
    shared.exec("printf b", on_output=on_output)
    assert seen[1][0] == "b"


def test_a_callback_that_raises_stops_the_code(shared):
    with pytest.raises(ZeroDivisionError):
        shared.run_code("x = 1; print()\nwhile True: pass", on_output=lambda _: 1 / 0, timeout=600)
    assert shared.run_code("x").value == "1"


def test_output_past_the_limit_keeps_its_head_and_tail(make_sandbox):
    result = make_sandbox(max_output_bytes=100).run_code("print('a' + '€' * 1000 + 'z')")
    assert result.stdout == "a" + "€" * 32 + "z\n"
    assert result.dropped_bytes == 3 * (1000 - 32)
    assert f"[... {result.dropped_bytes} bytes dropped ...]" in result.text


@pytest.mark.slow
def test_an_endless_flood_times_out_in_flat_memory(make_sandbox):
    sandbox = make_sandbox(max_output_bytes=100_000)
    assert sandbox.exec("yes | head -c 200000").dropped_bytes == 100_000
    flood = lambda: sandbox.run_code("echo first; yes", language="bash", timeout=5)  # noqa: E731
    result, growth = peak_growth_mb(flood)
    assert result.status == "timeout"
    assert result.stdout.startswith("first\ny\n")
    assert len(result.stdout) == 100_000
    assert result.dropped_bytes > 1_000_000
    assert growth < 20


@pytest.mark.slow
def test_a_gigabyte_of_output_raises_the_hosts_memory_by_less_than_100_mb(sandbox):
    # An emulated host moves 3 MB a second, and this much would show a leak too.
    megabytes = 150 if "QEMU TCG" in Path("/proc/cpuinfo").read_text() else 1000
    assert sandbox.exec("yes | head -c 17M").dropped_bytes == 2**20
    code = f"for _ in range({megabytes}): print(('x' * 99 + '\\n') * 10_000, end='')"
    result, growth = peak_growth_mb(lambda: sandbox.run_code(code, timeout=800))
    print(f"the host's peak memory grew by {growth:.0f} MB")
    assert (result.status, result.dropped_bytes) == ("ok", megabytes * 10**6 - 16 * 2**20)
    assert growth < 100


@pytest.mark.slow
def test_what_a_budget_cuts_can_be_searched_in_the_sandbox(shared):
    result = shared.run_code(
        "print(*range(100_000), sep='\\n'); raise KeyError('the end')", timeout=600
    )
    shown = result.render(200)
    assert result.output_path in shown
    assert "54321" not in shown
    assert "KeyError: 'the end'" in shown
    assert shared.exec(["grep", "-c", "^54321$", result.output_path]).stdout == "1\n"
    assert shared.files.read(result.output_path).decode() == result.text


def test_short_output_has_no_file(shared):
    assert shared.run_code("print(1)").output_path is None


@pytest.mark.slow
def test_output_files_are_capped_and_the_oldest_go_first(sandbox):
    results = [sandbox.exec("echo head; head -c 9M /dev/zero; echo tail") for _ in range(3)]
    assert sum(entry.size for entry in sandbox.files.list("/run/sandbox/output")) <= 16 * 2**20
    kept = sandbox.files.read(results[-1].output_path)
    assert kept.startswith(b"head\n")
    assert kept.endswith(b"tail\n")
    assert b"bytes not kept" in kept
    with pytest.raises(FileNotFoundError):
        sandbox.files.read(results[0].output_path)


def test_a_huge_value_is_bounded(shared):
    value = shared.run_code("'a' + 'x' * 5_000_000 + 'z'").value
    assert len(value) < 2_200_000
    assert (value[:3], value[-3:]) == ("'ax", "xz'")


def test_rich_forms_become_displays_and_their_number_is_bounded(shared):
    result = shared.run_code(
        "class Rich:\n"
        "    def _repr_html_(self): return '<b>é</b>'\n"
        "    def _repr_latex_(self): raise ValueError\n"
        "    def __repr__(self): return 'plain'\n"
        "Rich()"
    )
    assert result.value == "plain"
    assert [(d.mime, d.data) for d in result.displays] == [("text/html", "<b>é</b>".encode())]
    many = shared.run_code("for _ in range(40): display(Rich())")
    assert len(many.displays) == 32
    assert "8 displays were left out" in many.render()


def test_a_callback_that_raises_stop_iteration_does_not_hang(shared):
    with pytest.raises(RuntimeError, match="StopIteration"):
        shared.run_code("print()", on_output=lambda _: next(iter(())))
