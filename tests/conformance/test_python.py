import pytest

from agent_sandbox import InvalidArgumentError


@pytest.mark.contract
def test_calls_share_one_namespace_and_the_last_expression_shows(shared):
    shared.run_code("x = 2")
    shared.run_code("def f(): return x")
    result = shared.run_code('[f() for _ in "a"]')
    assert (result.status, result.value, result.text, result.exit_code) == ("ok", "[2]", "[2]", 0)


@pytest.mark.parametrize("code", ["None", "1 + 1;", "1 + 1;  # quiet", "y = 3", "", "# nothing"])
def test_some_code_shows_nothing(shared, code):
    result = shared.run_code(code)
    assert (result.status, result.value, result.text) == ("ok", None, "")


def test_a_semicolon_in_a_string_or_comment_hides_nothing(shared):
    assert shared.run_code("'a;'  # b;").value == "'a;'"


@pytest.mark.contract
def test_a_traceback_has_the_source_line_and_none_of_our_frames(shared):
    result = shared.run_code('print("a"); 1/0')
    assert (result.status, result.exit_code, result.stdout) == ("error", 1, "a\n")
    assert (result.error.name, result.error.message) == ("ZeroDivisionError", "division by zero")
    assert result.text == f"a\n{result.error.traceback}"
    assert 'print("a"); 1/0' in result.error.traceback
    assert result.error.traceback.count('File "') == 1


@pytest.mark.parametrize(
    "code",
    [
        "def f(:",
        "import asyncio\nawait asyncio.sleep(0)\n1/0",
        "try: 1/0\nexcept Exception as e: raise ValueError from e",
        "import sys; sys.stdout.buffer.write('text')",
        "class Odd:\n  def __repr__(self): raise ValueError\nOdd()",
        "%nosuchmagic",
    ],
)
def test_no_kind_of_failure_shows_our_frames(shared, code):
    traceback = shared.run_code(code).error.traceback
    assert "<cell" in traceback
    assert "agent_sandbox" not in traceback
    assert "/usr/local" not in traceback


def test_an_exception_that_cannot_be_printed_is_still_reported(shared):
    result = shared.run_code("class Bad(Exception):\n  def __str__(self): 1/0\nraise Bad()")
    assert (result.status, result.error.name, result.state_lost) == ("error", "Bad", False)


@pytest.mark.parametrize(
    ("call", "status", "exit_code"),
    [
        ("sys.exit(3)", "error", 3),
        ("sys.exit(0)", "ok", 0),
        ("exit()", "ok", 0),
        ("sys.exit('why')", "error", 1),
        ("sys.exit(256)", "error", 1),
    ],
)
def test_exiting_ends_the_call_and_keeps_the_state(shared, call, status, exit_code):
    result = shared.run_code(f'x = 5; print("a"); import sys; {call}')
    assert (result.status, result.exit_code, result.stdout) == (status, exit_code, "a\n")
    assert shared.run_code("x, sys.stdin.read()").value == "(5, '')"


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import os; os._exit(1)", "exited with code 1"),
        ("import ctypes; ctypes.string_at(0)", "SIGSEGV"),
    ],
)
def test_a_dead_interpreter_is_explained_and_replaced(sandbox, code, cause):
    result = sandbox.run_code(f"x = 1; open('kept', 'w').close(); print('last', end='')\n{code}")
    assert (result.status, result.state_lost, result.stdout) == ("error", True, "last")
    assert cause in result.error.message
    after = sandbox.run_code("import os; os.listdir(), 'x' in dir()")
    assert (after.value, after.state_lost) == ("(['kept'], False)", False)


def test_an_interpreter_that_died_between_calls_is_reported_by_the_next(sandbox):
    pid = sandbox.run_code("import os; os.getpid()").value
    sandbox.exec(f"kill -9 {pid}; while [ -e /proc/{pid} ]; do sleep 0.05; done")
    result = sandbox.run_code("1")
    assert (result.value, result.state_lost) == ("1", True)


def test_input_meets_the_end_at_once(shared):
    result = shared.run_code('input("name? ")')
    assert (result.error.name, result.stdout) == ("EOFError", "name? ")


def test_top_level_await_and_asyncio_run_both_work(shared):
    assert shared.run_code("import asyncio; await asyncio.sleep(0, 1)").value == "1"
    assert shared.run_code("asyncio.run(asyncio.sleep(0, 2))").value == "2"
    shared.run_code("await asyncio.sleep(0); task = asyncio.ensure_future(asyncio.sleep(0.01, 3))")
    assert shared.run_code("await task").value == "3"


def test_the_namespace_is_a_real_main(shared):
    shared.run_code(
        "import dataclasses, inspect, pickle\n"
        "@dataclasses.dataclass\nclass P:\n    n: 'int' = 1\n"
        "def f():\n    return 7\n"
    )
    result = shared.run_code("pickle.loads(pickle.dumps(P())), inspect.getsource(f), __name__")
    assert result.value == "(P(n=1), 'def f():\\n    return 7\\n', '__main__')"
    assert "class P:" in shared.run_code("print(inspect.getsource(P))").stdout


def test_a_future_import_holds_for_the_whole_cell(shared):
    code = "from __future__ import annotations\ndef g(a: Missing): pass\ng.__annotations__"
    assert shared.run_code(code).value == "{'a': 'Missing'}"


def test_a_process_pool_runs_a_function_from_an_earlier_call(sandbox):
    sandbox.run_code("def f(n): return n * 2")
    result = sandbox.run_code("import multiprocessing; multiprocessing.Pool(2).map(f, [1, 2])")
    assert result.value == "[2, 4]"


def test_a_forked_copy_does_not_answer_for_the_interpreter(shared):
    assert (
        shared.run_code("import os\nif child := os.fork(): os.waitpid(child, 0)\nchild > 0").value
        == "True"
    )
    assert shared.run_code("2").value == "2"


def test_output_keeps_its_order_across_writers(shared):
    result = shared.run_code('import os; os.system("echo a"); print("b"); os.write(1, b"c\\n");')
    assert result.text == "a\nb\nc\n"


def test_output_keeps_its_order_across_streams(shared):
    result = shared.run_code(
        "import sys\nfor n in range(20): print(n, file=[sys.stdout, sys.stderr][n % 2])"
    )
    assert result.text.split() == [str(n) for n in range(20)]
    assert result.stderr.split() == [str(n) for n in range(1, 20, 2)]


def test_a_module_in_the_working_folder_can_be_imported(sandbox):
    assert sandbox.run_code("import util").error.name == "ModuleNotFoundError"
    sandbox.files.write("util.py", "answer = 42")
    assert sandbox.run_code("import util; util.answer").value == "42"
    assert sandbox.files.list() == ["util.py"]


@pytest.mark.parametrize(
    "code",
    [
        "```python\nif True:\n    z = 4\nz\n```",
        "```\nif True:\n    z = 4\nz```\n",
        "    if True:\n        z = 4\n    z\n",
        "if True:\r\n    z = 4\r\nz\r\n",
        "\ufeff  ```py\r\n  if True:\r\n      z = 4\r\n  z\r\n  ```",
    ],
)
def test_code_runs_however_it_is_wrapped(shared, code):
    assert shared.run_code(code).value == "4"


@pytest.mark.parametrize(
    ("language", "code"),
    [("py", "print(1)"), ("Python", "print(1)"), ("shell", "echo 1"), ("sh", "echo 1")],
)
def test_a_language_goes_by_its_usual_names(shared, language, code):
    assert shared.run_code(code, language=language).stdout == "1\n"


@pytest.mark.parametrize("language", ["cobol", "javascript", None])
def test_an_unknown_language_lists_those_there_are(shared, language):
    with pytest.raises(InvalidArgumentError, match="It has: python, bash"):
        shared.run_code("1", language=language)


def test_a_model_reads_warnings_and_logs_in_every_call(sandbox):
    for _ in range(2):
        result = sandbox.run_code(
            'import logging, warnings; warnings.warn("old"); logging.warning("low"); print("done")'
        )
        assert result.ok
        assert all(words in result.render() for words in ("UserWarning: old", "root:low", "done"))


@pytest.mark.parametrize(
    ("code", "output"),
    [
        ("!echo a | tr a b", "b\n"),
        ("name = 'n'\nfor i in range(2):\n    !echo {name}$i", "n0\nn1\n"),
        ("n = [1]\n!echo {n[0] + 1} x | awk '{print $1}' | awk '{print}'", "2\n"),
        ("lines = !echo a\nprint(lines)", "['a']\n"),
        ("%matplotlib inline\nprint(1)", "1\n"),
        ("display([1], 'a')", "[1]\n'a'\n"),
        ("%%bash\necho $((1 + 1))", "2\n"),
        ("%env COLOUR=red\n!echo $COLOUR", "red\n"),
        ("%%writefile /tmp/s.py\nprint(3)", "Writing /tmp/s.py\n"),
        ("!true\nprint('''\n!kept\n%kept''')\nprint(7\n% 4)", "\n!kept\n%kept\n3\n"),
        ("import asyncio\nawait asyncio.sleep(0)\n!echo after", "after\n"),
    ],
)
def test_notebook_syntax_works(shared, code, output):
    result = shared.run_code(code)
    assert (result.status, result.text) == ("ok", output)


@pytest.mark.parametrize("code", ["%time t = 1 + 1\nt", "%%time\nt = 1 + 1\nt"])
def test_timing_magics_run_the_code_and_time_it(shared, code):
    result = shared.run_code(code)
    assert result.value == "2"
    assert result.stdout.startswith("Wall time: ")


@pytest.mark.parametrize("code", ["%pip install --no-index x", "!pip install --no-index x"])
@pytest.mark.slow
def test_pip_install_fails_in_words(shared, code):
    result = shared.run_code(code)
    assert result.error is None
    assert "No matching distribution found for x" in result.stderr
    assert "exited with code" in result.stderr


@pytest.mark.parametrize(
    "damage",
    [
        "sys.stdout.close(); sys.stderr.close(); sys.stdin.close()",
        "sys.stdout = sys.stderr = None",
        "sys.stdout.detach()",
        "os.close(0); os.close(1); os.close(2)",
        "sys.stdout = io.TextIOWrapper(sys.stdout.buffer)",
    ],
)
def test_each_call_starts_with_working_streams(shared, damage):
    shared.run_code(f"import io, os, sys; {damage}")
    result = shared.run_code(
        "print(1); print(2, file=sys.stderr); os.system('echo 3'); sys.stdin.read()"
    )
    assert (result.stdout, result.stderr, result.value) == ("1\n3\n", "2\n", "''")


def test_late_output_is_never_passed_off_as_the_next_calls(sandbox):
    sandbox.run_code(
        "import subprocess, threading, time\n"
        "go = threading.Event()\n"
        "def work():\n"
        "    while not go.is_set(): time.sleep(0.01)\n"
        "    print('late thread')\n"
        "thread = threading.Thread(target=work)\n"
        "thread.start()\n"
        "child = subprocess.Popen('read x; echo late child', shell=True, stdin=subprocess.PIPE)"
    )
    result = sandbox.run_code(
        "go.set(); thread.join(); child.communicate(b'\\n'); child.returncode"
    )
    assert result.text == "0"


def test_a_thread_pool_prints_for_whichever_call_uses_it(shared):
    shared.run_code(
        "import concurrent.futures as cf; pool = cf.ThreadPoolExecutor(1); pool.submit(int).result()"
    )
    assert shared.run_code("pool.submit(print, 'mine').result()").stdout == "mine\n"


def test_a_background_server_is_reached_on_localhost(sandbox):
    sandbox.files.write("page.txt", "served")
    sandbox.run_code("python -m http.server 8000 &", language="bash")
    result = sandbox.run_code(
        "import time, urllib.request\n"
        "for _ in range(500):\n"
        "    try: page = urllib.request.urlopen('http://localhost:8000/page.txt').read(); break\n"
        "    except OSError: time.sleep(0.1)\n"
        "page"
    )
    assert result.text == "b'served'"


def test_code_larger_than_a_pipe_runs(shared):
    assert shared.run_code(f"len({'é' * 300_000!r})").value == "300000"


def test_python_settings_in_env_take_effect(make_sandbox):
    sandbox = make_sandbox(
        env={"PYTHONPATH": "/inputs", "TZ": "Asia/Tokyo"}, inputs={"m.py": b"n = 1"}
    )
    result = sandbox.run_code("import m, time; m.n, time.strftime('%z')")
    assert (result.value, result.state_lost) == ("(1, '+0900')", False)
