"""JavaScript and R, and the programs that an image takes from the host."""

import uuid
from pathlib import Path

import pytest

from agent_sandbox import Image, ImageError, Policy, Sandbox
from agent_sandbox._images.programs import program_layers

pytestmark = pytest.mark.slow

IMAGE = Image(packages=(), programs=["node", "Rscript"])
JS, R = "javascript", "r"
# Long enough for the code to reach its loop on an emulated host.
SHORT = 3


@pytest.fixture(scope="module")
def shared(backend):
    with Sandbox(Policy(memory_mb=512, timeout=240), image=IMAGE, backend=backend) as sandbox:
        yield sandbox


@pytest.fixture
def run(shared):
    """Runs code in an interpreter that has started, and in which `kept` is 7."""
    ready = set()

    def run(language, code, **options):
        if language not in ready:
            assert shared.run_code("kept = 7", language=language).ok
            ready.add(language)
        return shared.run_code(code, language=language, **options)

    return run


def assert_state_is_kept(run, language):
    after = run(language, "kept")
    assert (after.text, after.state_lost) == ({JS: "7", R: "[1] 7"}[language], False)


@pytest.mark.parametrize(
    ("language", "code", "stdout", "value"),
    [
        (JS, "const f = () => kept * 6\nf();", "", "42"),
        (JS, "console.log('é销'); ({a: ['b']})", "é销\n", "{ a: [ 'b' ] }"),
        (JS, "const quiet = 1", "", None),
        (JS, "// nothing", "", None),
        (JS, "await Promise.resolve(1) + 1", "", "2"),
        (JS, "async function main() { await 0; console.log('a'); return 1 }\nmain()", "a\n", "1"),
        (JS, "pending = new Promise(() => {}), 1", "", "1"),
        (JS, "early()\nfunction early() { console.log('a') }\n[1].length", "a\n", "1"),
        (JS, "if (require.main === module) console.log('a')", "a\n", None),
        (JS, "#!/usr/bin/env node\n'use strict'\n;(function () { return !this })()", "", "true"),
        (JS, "let n = 0; a: for (;;) do if (++n > 2) break a; while (0)\nn", "", "3"),
        (JS, "process.stdout.end('a'); console.log('b')", "ab\n", None),
        (R, "f <- function() kept * 6\nf()", "", "[1] 42"),
        (R, "1:2\ninvisible(3)\nNULL\n'é销\\t\"'", "[1] 1 2\nNULL\n", '[1] "é销\\t\\""'),
        (R, "quiet <- 1", "", None),
        (R, "# nothing", "", None),
        (R, "2\n.Last.value + 1", "[1] 2\n", "[1] 3"),
        (R, "print.own <- function(x) cat('own\\n'); structure(1, class = 'own')", "", "own"),
        (R, "setClass('P', list(a = 'list')); setMethod('show', 'P', \\(object) cat('P'))\n"
            "new('P')", "", "P"),
        (R, "closeAllConnections(); cat('a')", "a", None),
        (R, "unlist(parallel::mclapply(1:2, \\(n) n * kept, mc.cores = 2))", "", "[1]  7 14"),
        (R, "solve(diag(2) * 2)[1]", "", "[1] 0.5"),
        (R, "iconv('\\x80', 'CP1252', 'UTF-8')", "", '[1] "€"'),
        (R, "system('Rscript -e \"cat(1)\"')", "1", None),
    ],
)  # fmt: skip
def test_code_prints_and_shows_its_last_value(run, language, code, stdout, value):
    result = run(language, code)
    assert (result.status, result.stderr) == ("ok", ""), result.text
    assert (result.stdout, result.value) == (stdout, value)


@pytest.mark.parametrize("language", [JS, R])
def test_code_and_values_may_be_larger_than_a_pipe(run, language):
    text = "ab" * 100_000
    assert text in run(language, f"'{text}'").value


def test_javascript_declarations_last_and_may_be_made_again(run):
    run(JS, "let a = 1, b = 1; function sum() { return a + one() }; function one() { return 1 }")
    run(JS, "const {a, c: [c = 3, ...d]} = await {a: 10, c: []}; let b; class K {}")
    run(JS, "const one = () => 2; for (var i = 0; i < 2; i++) var last = i; { let inner }")
    result = run(JS, "class K {}; [sum(), b, c, d, last, new K(), typeof inner]")
    assert result.text == "[ 12, undefined, 3, [], 1, K {}, 'undefined' ]"


def test_javascript_loads_modules_from_the_working_folder(run, shared):
    shared.files.write("old.js", "exports.n = 1")
    shared.files.write("new.mjs", "export default 2; export const n = 3")
    shared.files.write("node_modules/own/index.js", "module.exports = 4")
    code = """
        import two, {n as three} from "./new.mjs"
        import * as url from "node:url"
        [require("./old").n, two, three, require("own"), (await import("own")).default, !url.URL]
    """
    assert run(JS, code).text == "[ 1, 2, 3, 4, 4, false ]"


def test_a_javascript_server_answers_a_later_call(run):
    run(JS, "const server = http.createServer((_, reply) => reply.end('hi')).listen(8123)")
    assert run(JS, "await (await fetch('http://127.0.0.1:8123')).text()").text == "'hi'"
    assert run(JS, "server.close(); server.closeAllConnections()").ok


@pytest.mark.parametrize(
    ("language", "code"),
    [
        (JS, "const process = 1, JSON = 2, Buffer = 3; class Promise {}; kept"),
        (R, "paste <- cat <- file <- print <- function(...) stop(); kept"),
    ],
)
def test_the_code_may_use_any_name(make_sandbox, language, code):
    sandbox = make_sandbox(image=IMAGE, timeout=240)
    sandbox.run_code("kept = 7", language=language)
    assert [sandbox.run_code(code, language=language).text[-1:] for _ in "ab"] == ["7", "7"]


def test_a_javascript_error_shows_only_the_code_s_frames(run):
    result = run(JS, "console.log('a')\nfunction fail() {\n  throw new RangeError('no')\n}\nfail()")
    assert (result.stdout, result.exit_code) == ("a\n", 1)
    assert (result.error.name, result.error.message) == ("RangeError", "no")
    cell = result.error.traceback.split("<")[1].split(">")[0]
    assert result.error.traceback.splitlines() == [
        "RangeError: no",
        f"    at fail (<{cell}>:3)",
        "      throw new RangeError('no')",
        f"    at <{cell}>:5",
        "      fail()",
    ]


def test_an_r_error_shows_only_the_code_s_frames(run):
    result = run(R, "cat('a')\nfail <- function() {\n  stop('no')\n}\nfail()")
    assert (result.stdout, result.exit_code) == ("a", 1)
    assert (result.error.name, result.error.message) == ("simpleError", "no")
    cell = result.error.traceback.split("<")[1].split(">")[0]
    assert result.error.traceback.splitlines() == [
        "Traceback (most recent call last):",
        f"  <{cell}>, line 5: fail()",
        f'  <{cell}>, line 3: stop("no")',
        "Error in fail(): no",
    ]


@pytest.mark.parametrize(
    ("language", "code", "name", "shown"),
    [
        (JS, "kept = 0\n1 +* 2", "SyntaxError", "1 +* 2\n   ^"),
        (JS, "throw 'a'", "Uncaught", "Uncaught 'a'"),
        (JS, "require('absent')", "Error", "Cannot find module 'absent'"),
        (JS, "(function f() { f() })()", "RangeError", "Maximum call stack"),
        (JS, "await new Promise(() => setTimeout(() => null.a))", "TypeError", "null.a"),
        (JS, "void Promise.reject(new URIError('unheard'))", "URIError", "unheard"),
        (R, "kept <- 0\n1 +* 2", "SyntaxError", "1 +*"),
        (R, "stop('\\xff is not text')", "simpleError", "Error: <ff>"),
        (R, "library(absent)", "packageNotFoundError", "there is no package called"),
        (R, "stop(errorCondition('own', class = 'mine'))", "mine", "Error: own"),
        (R, "sink('log'); stop('hidden')", "simpleError", "Error: hidden"),
    ],
)
def test_an_error_is_named_and_keeps_state(run, language, code, name, shown):
    result = run(language, code)
    assert (result.status, result.error.name) == ("error", name)
    assert shown in result.error.traceback
    assert "drivers" not in result.text
    assert_state_is_kept(run, language)


def test_r_survives_endless_recursion(run):
    result = run(R, "again <- function() again(); again()")
    assert "stack" in result.error.message or "recursion" in result.error.message
    assert_state_is_kept(run, R)


def test_r_warnings_and_messages_go_to_stderr(run):
    result = run(R, "message('a'); warning('b'); n <- log(-1); suppressWarnings(warning('c')); 1")
    assert result.ok
    assert result.stderr == "a\nWarning: b\nWarning in log(-1): NaNs produced\n"


@pytest.mark.parametrize(
    ("language", "code", "exit_code"),
    [
        (JS, "process.exit(3); kept = 0", 3),
        (JS, "try { process.exit(3) } catch { console.log('caught') }\nkept = 0", 3),
        (JS, "await new Promise(() => setTimeout(process.exit, 1, 3))", 3),
        (JS, "void (process.exitCode = 3)", 3),
        (JS, "process.exit(); kept = 0", 0),
        (R, "quit(status = 3); kept <- 0", 3),
        (R, "tryCatch(base::q('no', 3), condition = print); kept <- 0", 3),
        (R, "q(); kept <- 0", 0),
    ],
)
def test_exiting_ends_only_the_call(run, language, code, exit_code):
    result = run(language, code)
    assert (result.exit_code, result.ok, result.text) == (exit_code, exit_code == 0, "")
    assert_state_is_kept(run, language)


@pytest.mark.parametrize(
    ("language", "code", "value"),
    [
        (JS, "fs.readFileSync(0).length", "0"),
        (JS, "await new Promise(done => process.stdin.on('end', () => done(1)).resume())", "1"),
        (R, "c(readLines('stdin'), readLines(stdin()), readline())", '[1] ""'),
    ],
)
def test_stdin_is_at_its_end_in_every_call(run, language, code, value):
    assert [run(language, code).value for _ in "ab"] == [value, value]


def test_javascript_timers_still_fire_after_a_callback_was_cut_short(make_sandbox):
    sandbox = make_sandbox(image=IMAGE, timeout=240)
    sandbox.run_code("1", language=JS)
    for _ in range(3):
        stuck = "await new Promise(() => setTimeout(() => { for (;;); }))"
        assert sandbox.run_code(stuck, language=JS, timeout=0.5).status == "timeout"
        waits = "await new Promise(done => setTimeout(done, 50, 1))"
        assert sandbox.run_code(waits, language=JS).value == "1"


def test_a_question_that_nobody_can_answer_fails(make_sandbox):
    code = "await require('readline/promises').createInterface(process.stdin).question('name? ')"
    result = make_sandbox(image=IMAGE, timeout=240).run_code(code, language=JS)
    assert (result.status, result.error.name) == ("error", "UnsettledAwait")


@pytest.mark.parametrize(
    ("language", "code"),
    [
        (JS, "console.log('a'); child_process.execSync(COMMAND, {stdio: 'inherit'})\n"
             "console.log('c')"),
        (R, "cat('a\\n'); system(COMMAND); cat('c\\n')"),
    ],
)  # fmt: skip
@pytest.mark.contract
def test_a_child_s_output_is_captured(run, language, code):
    result = run(language, code.replace("COMMAND", "'echo b; echo e >&2'"))
    assert (result.stdout, result.stderr) == ("a\nb\nc\n", "e\n")


def test_javascript_s_streams_are_in_place_after_the_code_closed_them(run):
    assert run(JS, "for (const fd of [1, 2]) fs.closeSync(fd)").ok
    result = run(JS, "void child_process.execSync('echo a; echo b >&2', {stdio: 'inherit'})")
    assert (result.stdout, result.stderr) == ("a\n", "b\n")


# Each waits for the file GO, which the next call makes, and makes DONE when it has had its say.
LATE_CHILD = "'until [ -e GO ]; do sleep 0.05; done; echo late; echo late >&2; touch DONE'"
LATE_TIMER = """void setInterval(function () {
    if (!fs.existsSync('GO')) return
    clearInterval(this); setTimeout(() => fs.writeFileSync('DONE', '')); %s
}, 20)"""
NEXT_CALL = {
    JS: "fs.writeFileSync('GO', '')\n"
    "while (!fs.existsSync('DONE')) await new Promise(done => setTimeout(done, 20))\n"
    "console.log('own')",
    R: "cat('', file = 'GO'); while (!file.exists('DONE')) Sys.sleep(0.02); cat('own\\n')",
}


@pytest.mark.parametrize(
    ("language", "code"),
    [
        (JS, LATE_TIMER % "console.log('late'); console.error('late')"),
        (JS, LATE_TIMER % "throw new Error('late')"),
        (JS, LATE_TIMER % "Promise.reject(new Error('late'))"),
        (JS, LATE_TIMER % "process.exit(3)"),
        (JS, LATE_TIMER % "child_process.execSync('echo late', {stdio: 'inherit'})"),
        (JS, f"void child_process.spawn({LATE_CHILD}, {{shell: true, stdio: 'inherit'}})"),
        (R, f"system2('sh', c('-c', shQuote({LATE_CHILD})), wait = FALSE)"),
    ],
    ids=["print", "throw", "reject", "exit", "timer's child", "node's child", "R's child"],
)
def test_what_an_earlier_call_does_late_stays_out_of_the_next(run, language, code):
    flag = f"/tmp/{uuid.uuid4().hex}"

    def run_with_flags(code):
        return run(language, code.replace("GO", f"{flag}.go").replace("DONE", f"{flag}.done"))

    assert run_with_flags(code).ok
    result = run_with_flags(NEXT_CALL[language])
    assert (result.status, result.text) == ("ok", "own\n")


@pytest.mark.parametrize(
    ("language", "code"),
    [
        (JS, "while (true) {}"),
        (JS, "await 0; while (true) {}"),
        (JS, "while (true) await 0"),
        (JS, "while (true) process.stdout.write('')"),
        (JS, "await new Promise(() => setTimeout(() => { for (;;); }))"),
        (JS, "await new Promise(done => setTimeout(done, 1e6))"),
        (JS, "child_process.execSync('sleep 1000')"),
        (R, "repeat {}"),
        (R, "repeat try(sum(1:10))"),
        (R, "Sys.sleep(1000)"),
        (R, "system('sleep 1000')"),
    ],
)
def test_a_timeout_interrupts_and_keeps_state(run, language, code):
    start = {JS: "console.log('start')", R: "cat('start\\n')"}[language]
    result = run(language, f"{start}\n{code}", timeout=SHORT)
    assert (result.status, result.stdout, result.state_lost) == ("timeout", "start\n", False)
    assert_state_is_kept(run, language)


@pytest.mark.parametrize(
    "code",
    [
        "(async () => { for (;; turns++) await new Promise(done => setTimeout(done, 1)) })()",
        "for (;;) { await fs.promises.stat('.'); turns++ }",
    ],
)
def test_javascript_that_timed_out_does_not_carry_on(run, code):
    assert run(JS, f"let turns = 0; {code}", timeout=SHORT).status == "timeout"
    wait = "await new Promise(done => setTimeout(done, 200))"
    check = f"{wait}; const before = turns; {wait}; [before > 0, turns - before]"
    assert run(JS, check).value == "[ true, 0 ]"


@pytest.mark.parametrize(
    ("language", "code", "status"),
    [
        (JS, "process.kill(process.pid, 'SIGKILL'); for (;;);", "error"),
        (JS, "const all = []; for (;;) all.push(Array(1e5).fill(0.5))", "out_of_memory"),
        (R, "tools::pskill(Sys.getpid(), 9); Sys.sleep(1000)", "error"),
        (R, "all <- list(); repeat all <- c(all, list(rep(0.5, 1e6)))", "out_of_memory"),
    ],
)
def test_an_interpreter_that_dies_is_replaced(run, language, code, status):
    result = run(language, code)
    assert (result.status, result.state_lost) == (status, True)
    assert run(language, "1 + 1").value.endswith("2")


@pytest.mark.parametrize(
    ("code", "pages"),
    [
        ("plot(1:3); lines(1:3)", 1),
        ("plot(1); hist(1:9); dev.new(); plot(2); dev.off(); barplot(1)", 4),
        ("par(mfrow = c(1, 2)); plot(1); plot(2)", 1),
        ("for (n in 1:2) { grid::grid.newpage(); grid::grid.text(n) }", 2),
        ("plot(1); stop('after')", 1),
        ("par(mar = rep(1, 4))", 0),
        ("png('own.png'); plot(1); dev.off(); pdf('own.pdf'); plot(1); dev.off()", 0),
    ],
)
def test_r_plots_arrive_as_one_png_for_each_page(run, code, pages):
    result = run(R, code)
    assert (result.ok, result.stderr) == ("stop" not in code, "")
    assert [display.mime for display in result.displays] == ["image/png"] * pages
    for display in result.displays:
        assert display.data.startswith(b"\x89PNG")
        assert display.data.endswith(b"IEND\xaeB`\x82")
    assert run(R, "1").displays == []


def test_r_plots_have_real_fonts(run):
    # Without a font every letter is drawn as the same box, whatever the family.
    code = """
        ratio <- function(...) strwidth("WWWW", ...) / strwidth("iiii", ...)
        plot.new(); c(ratio() > 2, ratio(family = "serif") > 2, ratio(family = "mono") < 1.2)
    """
    assert run(R, code).text == "[1] TRUE TRUE TRUE"


def test_nothing_of_the_host_s_settings_or_home_is_copied():
    node, r = program_layers(IMAGE.programs)
    assert {path.name for path in node.iterdir()} <= {"usr", "opt"}
    assert {path.name for path in r.iterdir()} == {"usr", "etc"}
    settings = [path for path in r.rglob("*") if path.parent.name in ("etc", "fonts")]
    ours = {path.name: path for path in settings if path.is_file()}
    assert set(ours) == {"Renviron", "ldpaths", "repositories", "fonts.conf"}
    for name in ours:
        assert not ours[name].is_symlink()
        original = Path("/etc", "fonts" if name == "fonts.conf" else "R", name)
        assert ours[name].read_bytes() != original.read_bytes()


def script(folder, name, content):
    (folder / name).write_text(content)
    (folder / name).chmod(0o755)
    return str(folder / name)


def test_a_script_is_taken_where_the_image_can_run_it(make_sandbox, tmp_path):
    programs = [
        script(tmp_path, "one", "#!/bin/sh\necho 1"),
        script(tmp_path, "two", "#!/usr/bin/env -S python3 -u\nprint(2)"),
        script(tmp_path, "three", "#!/usr/bin/env one"),
    ]
    sandbox = make_sandbox(image=Image(packages=(), programs=programs))
    assert sandbox.exec("one; two; three").text == "1\n2\n1\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tool", "#!/usr/bin/env ruby", "script for ruby, which the image lacks"),
        ("tool", "#!/opt/venv/bin/python", "script for /opt/venv/bin/python"),
        ("tool", "echo 1", "neither a Linux program nor a script"),
        ("node", "#!/bin/sh", "full path of the real node"),
    ],
)
def test_a_script_that_could_not_run_is_refused(tmp_path, name, content, message):
    with pytest.raises(ImageError, match=message):
        program_layers([script(tmp_path, name, content)])


def test_a_missing_program_is_named(make_sandbox):
    with pytest.raises(ImageError, match="'no-such-program', which is not on this host's PATH"):
        make_sandbox(image=Image(packages=(), programs=["no-such-program"])).exec("true")
