import pytest


@pytest.fixture
def sh(shared):
    return lambda code, **options: shared.run_code(code, language="bash", **options)


@pytest.mark.contract
def test_the_folder_variables_and_functions_last(sh):
    sh("cd /tmp; export A=1; f() { echo $A; }")
    assert sh("f; pwd").stdout == "1\n/tmp\n"


@pytest.mark.parametrize(
    ("code", "exit_code"),
    [("exit 3", 3), ("set -e; false; echo no", 1), ("set -u; echo $NOPE", 127)],
)
def test_ending_the_shell_ends_only_the_call(sh, code, exit_code):
    sh("mkdir -p '/tmp/a b'; cd '/tmp/a b'; B=(1 '2 3'); export C=$'x\\ny'; g() { echo g; }")
    result = sh(code)
    assert (result.status, result.exit_code, result.stdout) == ("error", exit_code, "")
    assert (result.state_lost, result.error) == (False, None)
    after = sh('false; pwd; echo "${B[1]}"; printenv C; g')
    assert (after.text, after.state_lost) == ("/tmp/a b\n2 3\nx\ny\ng\n", False)


def test_a_replaced_shell_says_that_its_variables_are_gone(sh):
    sh("cd /outputs; D=1")
    result = sh("exec echo gone")
    assert (result.status, result.stdout, result.state_lost) == ("ok", "gone\n", True)
    assert sh('pwd; echo "[$D]"').stdout == "/outputs\n[]\n"


def test_strict_mode_does_not_outlast_its_call(sh):
    assert sh("set -eux; true").ok
    assert sh("false; echo on$NOPE").text == "on\n"


@pytest.mark.parametrize(("code", "exit_code"), [("cat", 0), ("read x", 1)])
def test_reading_meets_the_end_at_once(sh, code, exit_code):
    assert sh(code).exit_code == exit_code


def test_a_here_document_runs(sh):
    assert sh("cat <<'END'\n$a é\nEND").stdout == "$a é\n"


def test_an_unclosed_quote_is_a_syntax_error_at_once(sh):
    result = sh("echo 'a")
    assert result.exit_code == 2
    assert "unexpected EOF" in result.stderr
    assert sh("echo b").stdout == "b\n"


def test_output_is_exact(sh):
    result = sh("printf a; printf b >/dev/stderr")
    assert (result.stdout, result.stderr) == ("a", "b")


def test_an_error_names_bash_and_the_line_within_the_code(sh):
    assert sh("true\nnosuch").stderr == "bash: line 2: nosuch: command not found\n"


@pytest.mark.parametrize(
    "code", ["break", "continue", "return", "IFS=:", "exec >/dev/null", "echo a\0b"]
)
def test_stray_statements_leave_the_shell_working(sh, code):
    sh(code)
    assert sh("unset IFS; echo fine").stdout == "fine\n"


def test_a_background_job_returns_at_once_and_lives_on(sh):
    assert sh("sleep 300 & echo up").stdout == "up\n"
    assert sh("kill -0 $! && kill %% && echo alive").stdout == "alive\n"


def test_a_background_jobs_output_is_not_the_next_calls(sh):
    sh("mkfifo /tmp/go; { read x </tmp/go; echo late; } &")
    assert sh("echo >/tmp/go; wait $!; echo $?").text == "0\n"


def test_git_needs_no_name_pager_or_editor(sh):
    history = "commit refs/heads/main\\ncommitter a <a@b> %d +0000\\ndata 1\\nm\\n"
    assert sh(
        f"git init -q /tmp/repo && cd /tmp/repo && printf '{history}' {{1..200}} | git fast-import --quiet"
    ).ok
    assert sh("touch f && git add f && git commit -qm new && git commit -q --amend").ok
    assert sh("git log").stdout.count("\nAuthor: ") == 201


def test_state_survives_an_exit_whatever_the_field_separator(sh):
    sh("IFS=,; export SEPARATED=1")
    sh("exit 1")
    assert sh('unset IFS; echo "$SEPARATED"').stdout == "1\n"


def test_an_exit_trap_runs_when_its_call_ends(sh):
    result = sh("""E=2; trap 'echo "cleanup $?"' EXIT; echo work; false""")
    assert (result.stdout, result.exit_code) == ("work\ncleanup 1\n", 1)
    assert not sh("exit 1").state_lost
    assert sh("echo $E").text == "2\n"
