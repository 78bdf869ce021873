"""The tools of `sandbox_tools`, without a framework."""

import re
from contextlib import ExitStack

import pytest

from agent_sandbox import Allow, Deny, Policy, count_tokens, scope
from agent_sandbox._agents.coding_tools import all_tools
from agent_sandbox._agents.replies import Reply
from agent_sandbox._agents.runs import APPLICATION


@pytest.fixture
def make_tools(options):
    with ExitStack() as stack:

        def make(**more):
            tools = {tool.name: tool for tool in all_tools(**options | more)}
            stack.enter_context(scope())

            def use(name, **arguments):
                call = tools[name].parse(arguments, APPLICATION)
                return (call if isinstance(call, Reply) else call.finish(call.decide())).text

            return use

        yield make


@pytest.fixture
def use(make_tools):
    return make_tools()


@pytest.mark.contract
def test_the_tools_share_one_sandbox(backend, use):
    assert use("write_file", path="src/a: b.py", content="x = 1\ny = 'é'\n").startswith("Wrote 15")
    assert use("edit_file", path="src/a: b.py", old_text="1", new_text="$(2)").endswith("line 1.")
    assert use("read_file", path="src/a: b.py") == "1\tx = $(2)\n2\ty = 'é'"
    assert use("search", pattern="é") == "src/a: b.py:2:y = 'é'"
    assert use("run_code", code="len(open('src/a: b.py').read())") == "17"
    assert "Job 1 has started" in use("run_command", command="ls src; exit 3", background=True)
    assert use("job_output", job=1, wait=40) == "a: b.py\n[Job 1 has ended with exit code 3.]"


@pytest.mark.slow
def test_a_long_file_is_read_in_whole_lines_within_the_budget(make_tools):
    use = make_tools(max_tokens=200)
    use("run_command", command="yes same | head -n 300 > a")
    seen = []
    offset = 1
    while offset:
        page = use("read_file", path="a", offset=offset)
        assert count_tokens(page) <= 200
        seen += re.findall(r"(?m)^(\d+)\tsame$", page)
        more = re.search(r"300 lines. Go on with offset=(\d+)", page)
        offset = more and int(more[1])
    assert seen == [str(number) for number in range(1, 301)]
    assert use("read_file", path="a", offset=7, limit=1).startswith("7\tsame\n[The file has 300")
    assert use("read_file", path="a", offset=400) == "[The file has 300 lines.]"
    found = use("search", pattern="sam")
    shown = len(found.splitlines()) - 1
    assert count_tokens(found) <= 200 and f"[{300 - shown} more lines match." in found
    use("run_command", command="seq 1000000 | tr -d '\\n' > b")
    assert count_tokens(use("read_file", path="b")) <= 200


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"a\r\nb\r\nc\r\n", b"x\r\ny\r\nz\r\nc\r\n"),
        (b"\xef\xbb\xbfa\nb\n\xe9", b"\xef\xbb\xbfx\ny\nz\n\xe9"),
        (b"a\nb", b"x\ny\nz"),
    ],
)
def test_an_edit_keeps_every_other_byte_and_the_mode(use, before, after):
    use("run_code", code=f"import os; open('f', 'wb').write({before}); os.chmod('f', 0o750)")
    assert use("read_file", path="f").startswith("1\ta\n2\tb")
    use("edit_file", path="f", old_text="a\nb", new_text="x\ny\nz")
    assert use("run_code", code="open('f', 'rb').read(), os.stat('f').st_mode") == str(
        (after, 0o100750)
    )


@pytest.mark.slow
def test_a_mistake_changes_nothing_and_says_what_to_do(use):
    use("run_command", command=r"printf 'a  b\nc\nc\n' > f; mkfifo p; printf '\0' > z; mkdir d")
    edit = {"path": "f", "new_text": ""}
    for reply, words in [
        (use("edit_file", **edit, old_text="c"), "2 times, at lines 2, 3"),
        (use("edit_file", **edit, old_text="a b"), "with other white space"),
        (use("edit_file", **edit, old_text=""), "`old_text`"),
        (use("edit_file", path="f"), "`new_text`: Field required"),
        (use("read_file", path="none"), "/workspace/none: No such file"),
        (use("read_file", path="p"), "not a regular file"),
        (use("read_file", path="z"), "not UTF-8 text"),
        (use("read_file", path="."), "is a folder, with 4 entries: d/, f, p, z"),
        (use("read_file", path="a\0"), "`path`"),
        (use("read_file", path="/run/sandbox/disk/tmp"), "Permission denied"),
        (use("write_file", path="/etc/passwd", content=""), "/etc/passwd: "),
        (use("search", pattern="("), "not a regular expression"),
        (use("job_output", job=9), "There is no job 9"),
        (use("run_command", command="\0"), "NUL"),
        (use("run_command", command="sleep 60", timeout=0.5), "time limit of 0.5 s"),
    ]:
        assert words in reply
    assert use("run_command", command="cat f") == "a  b\nc\nc"
    assert use("edit_file", **edit, old_text="c", replace_all=True).startswith("Edited 2 places")


def test_a_write_of_any_length_passes_through_no_shell(use):
    use("write_file", path="big", content="'\"$x`\\\n" * 300_000)
    assert use("run_command", command="wc -c < big") == "2100000"


@pytest.mark.slow
def test_a_search_skips_what_git_ignores_and_takes_globs(use):
    script = """mkdir -p src/deep out .git node_modules; echo out > .gitignore
    for f in a.py src/b.py src/c.ts src/deep/d.py out/e.py .git/f node_modules/g; do echo hit > $f; done"""
    use("run_command", command=script)

    def files(**arguments):
        return re.findall(r"(?m)^(.*):1:hit$", use("search", pattern="hit", **arguments))

    assert files() == ["a.py", "src/b.py", "src/c.ts", "src/deep/d.py"]
    assert files(glob="**/*.py") == files(glob="*.py") == ["a.py", "src/b.py", "src/deep/d.py"]
    assert files(glob="./src/*.ts") == files(path="src", glob="src/**/*.ts") == ["src/c.ts"]
    assert files(path="src", glob="*.{ts,js}") == ["src/c.ts"]
    assert files(path="out") == files(path="out/e.py") == ["out/e.py"]
    assert use("search", pattern="absent") == "[Nothing matches.]"


@pytest.mark.slow
def test_a_job_gives_each_line_once_and_can_be_stopped(use, eventually):
    use(
        "run_command",
        command="echo one; until [ -e go ]; do sleep 0.05; done; echo two; timeout 900 sleep 600",
        background=True,
    )
    running = "[Job 1 is still running.]"
    eventually(lambda: use("job_output", job=1) == f"one\n{running}")
    assert use("job_output", job=1) == running
    use("write_file", path="go", content="")
    eventually(lambda: use("job_output", job=1) == f"two\n{running}")
    assert use("job_output", job=1, stop=True).endswith("[Job 1 has ended with exit code 143.]")
    use("run_command", command="sleep 600 &", background=True)
    use("job_output", job=2, wait=30, stop=True)
    eventually(lambda: "sleep" not in use("run_command", command="cat /proc/[0-9]*/comm"))


def test_the_gate_sees_commands_and_writes_and_no_reads(make_tools):
    def gate(request):
        seen.append((request.kind, request.code or request.path))
        return Deny("not that") if request.path == "/workspace/.env" else Allow()

    seen = []
    use = make_tools(gate=gate)
    assert "not that" in use("write_file", path="a/../.env", content="1")
    assert "not that" in use("edit_file", path="//workspace/.env", old_text="1", new_text="2")
    use("run_command", command="true")
    use("run_command", command="false", background=True)
    assert "No such file" in use("read_file", path=".env")
    assert seen == [*[("write", "/workspace/.env")] * 2, ("exec", "true"), ("spawn", "false")]


def test_the_tools_need_no_program_of_the_images(make_tools):
    use = make_tools(policy=Policy(memory_mb=256, allow_programs=[]))
    use("write_file", path="a", content="b")
    assert use("search", pattern="b") == "a:1:b"
    use("run_command", command="echo hi; ls", background=True)
    assert re.match(r"hi\n.*ls: command not found\n.* 127", use("job_output", job=1, wait=30))
