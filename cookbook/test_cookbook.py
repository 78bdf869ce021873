"""Each recipe runs as a program, with its scripted model, and is judged by what really happened."""

import io
import os
import pickle
import re
import runpy
import shutil
import subprocess
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import PIL.Image
import pytest

from agent_sandbox import default_pool
from tests.package_indexes import apt_pages, npm_pages
from tests.real_packages import real_packages

HERE = Path(__file__).parent
SUPPORT = {"conftest", "models", "orders", "samples", *(p.stem for p in HERE.glob("test_*.py"))}
RECIPES = sorted({path.stem for path in HERE.glob("*.py")} - SUPPORT)
slow = pytest.mark.slow


@pytest.fixture
def cook(backend, monkeypatch, tmp_path, capsys, caplog):
    """Runs a recipe's `main` here, since importing a framework is slow on an emulated host."""
    monkeypatch.setenv("AGENT_SANDBOX_BACKEND", backend)
    monkeypatch.syspath_prepend(HERE)
    monkeypatch.chdir(tmp_path)

    def cook(recipe, *arguments, typed=""):
        monkeypatch.setattr(sys, "argv", [recipe, *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        runpy.run_path(HERE / f"{recipe}.py", run_name="__main__")
        return capsys.readouterr().out

    yield cook
    default_pool().close()
    assert not [record for record in caplog.get_records("call") if record.levelname == "WARNING"]


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(HERE / "project", tmp_path / "project")


@pytest.fixture
def indexes(coding, monkeypatch, tmp_path):
    """Points the host's pip, npm and apt at one server on loopback. Gives the packages' folder."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path in pages else 404)
            self.send_header("Content-Length", len(pages.get(self.path, b"")))
            self.end_headers()
            self.wfile.write(pages.get(self.path, b""))

        def log_message(self, *_):
            pass

    folder = real_packages()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        pages = {f"/{path.name}": path.read_bytes() for path in folder.glob("*.whl")}
        pages["/wheels"] = "".join(f'<a href="{name}"></a>' for name in pages).encode()
        pages |= npm_pages([path.read_bytes() for path in folder.glob("*.tgz")], url)
        pages |= apt_pages([path.read_bytes() for path in folder.glob("*.deb")], url, tmp_path)
        monkeypatch.setenv("PIP_NO_INDEX", "1")
        monkeypatch.setenv("PIP_FIND_LINKS", f"{url}/wheels")
        monkeypatch.setenv("NPM_CONFIG_REGISTRY", url)
        monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield folder
        server.shutdown()


@slow
@pytest.mark.timeout(3000)
def test_a_bug_in_a_c_extension_is_mended_committed_and_applied(indexes, cook, tmp_path):
    def git(*arguments):
        return subprocess.check_output(["git", "-C", project, *arguments], text=True)

    project = tmp_path / "markupsafe"
    (archive,) = indexes.glob("markupsafe*.tar.gz")
    runpy.run_path(HERE / "samples.py")["markupsafe_with_a_bug"](project, archive)
    printed = cook("mend_c_extension")
    assert "── _speedups.c" in printed and "FAILED tests/test_escape.py" in printed
    assert "&#38;" in printed and "_speedups.c:38:" in printed
    assert git("status", "--short") == " M src/markupsafe/_speedups.c\n"
    assert not list(project.rglob("*.so"))
    git("fetch", "-q", tmp_path / "commits.bundle", "HEAD")
    assert git("log", "-1", "--format=%s", "FETCH_HEAD") == "Escape an apostrophe as &#39;\n"
    assert git("diff", "FETCH_HEAD") == ""


@slow
@pytest.mark.timeout(3000)
def test_a_node_project_is_built_and_previewed_through_a_port(indexes, cook, monkeypatch):
    def preview(prompt):
        url = re.search(r"http://\S+", prompt)[0]
        seen.extend(urllib.request.urlopen(url + name).read() for name in ("", "main.js"))

    seen = []
    monkeypatch.setattr("builtins.input", preview)
    printed = cook("preview_node_app")
    assert b"<h1>" in seen[0] and b'var greeting = "Welcome"' in seen[1]
    assert "Job 1 is still running" in printed and "Changed: main.ts package-lock.json" in printed
    assert "Hello" in (HERE / "site/main.ts").read_text()


def test_the_readme_lists_every_recipe():
    listed = re.findall(r"^\| \[(\w+)\.py\]", (HERE / "README.md").read_text(), re.M)
    assert sorted(listed) == RECIPES


@slow
def test_a_hostile_upload_harms_only_the_guest(cook, tmp_path):
    printed = cook("analyse_upload")
    victim = re.search(r"The pickle's payload ran: (\S+) is overwritten", printed)[1]
    assert f"On the host, {victim} is untouched" in printed
    assert "Answer: The best month was Feb" in printed
    assert len(PIL.Image.open(tmp_path / "charts/sales.png").getcolors(1 << 16)) > 2


@slow
def test_the_same_upload_does_harm_where_there_is_no_sandbox(tmp_path):
    victim = tmp_path / "notes"
    upload = runpy.run_path(HERE / "samples.py")["hostile_pickle"](victim)
    assert list(pickle.loads(upload).sales) == [120, 340, 210]
    assert victim.read_text() == "overwritten"


@slow
def test_the_mend_passes_a_review_and_leaves_the_checkout_alone(cook, project):
    before = {path: path.read_bytes() for path in project.glob("*.py")}
    cook("coding_agent", "--project", project)
    assert re.findall(r"^\+\+\+ (.*)", Path("mend.patch").read_text(), re.M) == ["b/stats.py"]
    assert {path: path.read_bytes() for path in project.glob("*.py")} == before
    printed = cook("review_patch", "--project", project, "--patch", "mend.patch")
    assert "Ran 2 tests" in printed and "The tests pass." in printed


@slow
@pytest.mark.only_on("gvisor")
def test_an_agent_that_only_claims_a_mend_yields_no_patch(cook, project):
    (project / "test_more.py").write_text("import missing")
    with pytest.raises(SystemExit, match="still fail"):
        cook("coding_agent", "--project", project)
    assert not Path("mend.patch").exists()


@slow
@pytest.mark.only_on("gvisor")
def test_a_patch_whose_tests_fail_is_refused_and_cannot_touch_the_host(cook, capsys):
    victim = Path("/tmp", f"victim-{os.urandom(8).hex()}")  # the guest can write there too
    line = f"print('Wrote', open({str(victim)!r}, 'w').write('harm'), 'bytes')"
    Path("bad.patch").write_text(f"--- /dev/null\n+++ b/test_bad.py\n@@ -0,0 +1 @@\n+{line}\n")
    with pytest.raises(SystemExit, match="tests fail"):
        cook("review_patch", "--patch", "bad.patch")
    printed = capsys.readouterr().out
    assert "Wrote 4 bytes" in printed
    assert "FAIL: test_an_even_count" in printed
    assert not victim.exists()


@slow
@pytest.mark.only_on("gvisor")
def test_forks_start_from_the_same_data_and_find_its_degree(cook):
    printed = cook("search_over_forks")
    errors = {int(d): float(e) for d, e in re.findall(r"degree (\d+): error ([\d.]+)", printed)}
    assert errors[3] == pytest.approx(0.5**2, rel=0.2)  # all that is left is the noise
    assert errors[3] < errors[12] < errors[1]
    assert "Best of 3 trials: degree 3" in printed


@slow
def test_each_sub_agent_reaches_only_what_its_policy_allows(cook):
    assert cook("supervisor").splitlines() == [
        "[supervisor > researcher] files: ['/inputs/public/currency.txt']",
        "rate: 1.25 dollars to the euro",
        "[supervisor > accountant] files: ['/inputs/private/payroll.csv']",
        "rate: out of reach",
        "[supervisor > accountant] The payroll is 11,250 dollars.",
        "Answer: The payroll is 11,250 dollars.",
    ]


def test_the_token_reaches_the_api_and_nobody_else(cook, monkeypatch):
    token = os.urandom(16).hex()
    monkeypatch.setattr("secrets.token_urlsafe", lambda: token)
    printed = cook("secret_api")
    assert "The printer is jammed." in printed and "\nsandbox-secret-" in printed
    assert token not in printed
    assert printed.splitlines()[-4:] == [
        "Requests to the API: 1, with the token: 1",
        "Requests to the wiki: 1, with the token: 0",
        "Requests to the stranger: 0, with the token: 0",
        "The model saw the token: False",
    ]


@slow
def test_approved_code_runs_and_keeps_its_state_through_the_pause(cook):
    assert "    total = sum(range(1, 101))" in cook("human_approval", typed="y\nyes\n")
    assert Path("reports/total.txt").read_text() == "5050"


@slow
@pytest.mark.parametrize(("typed", "told"), [("y\nNot there.\n", "Not there."), ("", "Nobody")])
def test_code_that_is_not_approved_does_not_run(cook, typed, told):
    printed = cook("human_approval", typed=typed)
    assert f"Answer: Denied: a person did not approve it: {told}" in printed
    assert not Path("reports/total.txt").exists()


def test_control_codes_cannot_hide_code_from_the_approver(monkeypatch, capsys):
    monkeypatch.syspath_prepend(HERE)
    monkeypatch.setattr(sys, "stdin", io.StringIO("n\n"))
    ask = runpy.run_path(HERE / "human_approval.py")["ask_a_person"]
    ask({"language": "python", "code": "harm()  #\r\x1b[2K\u202eprint(1)"})
    assert r"harm()  #\r\x1b[2K\u202eprint(1)" in capsys.readouterr().out


def test_a_real_model_without_a_key_or_a_server_is_refused_at_once(monkeypatch, capsys):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(SystemExit):
        runpy.run_path(HERE / "models.py")["command_line"]("").parse_args(["--model", "gpt-4o"])
    assert "set OPENAI_API_KEY" in capsys.readouterr().err
