"""Where code goes wrong in a way that a model cannot see, its reply says so."""

import pytest

from agent_sandbox import Image, Policy, Sandbox
from agent_sandbox._agents.tool import CodeTool


@pytest.fixture(scope="module")
def notebook(backend):
    with Sandbox(Policy(memory_mb=512, timeout=600), backend=backend) as sandbox:
        yield sandbox


def test_a_wrong_column_costs_few_tokens_and_the_error_keeps_every_frame(notebook):
    result = notebook.run_code("import pandas as pd\npd.DataFrame({'a': [1]})['Revenue']")
    lines = result.render().splitlines()
    assert lines[-2:] == ["  [2 frames in pandas]", "KeyError: 'Revenue'"]
    assert len(lines) <= 6
    assert "pandas/core/frame.py" in result.error.traceback


def test_saving_an_empty_figure_is_reported(notebook):
    code = "import matplotlib.pyplot as plt; plt.plot([1]); plt.close(); plt.savefig('empty.png')"
    assert "empty.png is blank" in notebook.run_code(code).stderr


def test_autoreload_works_without_its_extension_loaded(notebook):
    notebook.files.write("rules.py", "def limit(): return 1")
    assert notebook.run_code("%autoreload 2\nimport rules\nrules.limit()").value == "1"
    notebook.exec("echo 'def limit(): return 22' >rules.py; touch -d '+1 minute' rules.py")
    assert notebook.run_code("rules.limit()").value == "22"
    notebook.run_code("%autoreload 0")


def test_state_survives_a_timeout_on_ipython(notebook):
    result = notebook.run_code("kept = 1\nwhile True: pass", timeout=1)
    assert (result.status, result.state_lost) == ("timeout", False)
    assert notebook.run_code("kept").value == "1"


def test_a_package_installed_over_a_loaded_one_is_reported_with_a_way_out(make_sandbox):
    sandbox = make_sandbox()
    install = (
        "site=$(python -m site --user-site); rm -rf $site/lib-*; mkdir -p $site/lib-{0}.dist-info;"
        "echo \"__version__ = '{0}'\" >$site/lib.py; echo lib.py,, >$site/lib-{0}.dist-info/RECORD"
    )
    sandbox.exec(install.format("1.0"))
    assert sandbox.run_code("import lib; lib.__version__").text == "'1.0'"
    sandbox.exec(install.format("2.0.1"))
    result = sandbox.run_code("import lib")
    assert "lib 2.0.1 is installed, but this interpreter has 1.0 loaded" in result.stderr
    sandbox.run_code(result.stderr.split("`")[1])
    assert sandbox.run_code("import lib; lib.__version__").text == "'2.0.1'"


@pytest.mark.parametrize("code", ["%autoreload 2", "%load_ext autoreload", "%%capture out\n1"])
def test_a_magic_that_needs_ipython_says_so_in_an_image_without_it(sandbox, code):
    assert "is not available here" in sandbox.run_code(code).error.message


def test_without_ipython_too_a_failed_script_fails_and_a_local_name_wins(sandbox):
    assert sandbox.run_code("%%bash\nexit 3").error.name == "CalledProcessError"
    code = "path = 'keep'\ndef f(path):\n    !echo $path\nf('own')"
    assert sandbox.run_code(code).stdout == "own\n"


def test_a_missing_module_gets_what_is_there_and_whether_pip_works(notebook, make_sandbox):
    refused = notebook.run_code("import seaborn").render()
    assert "There is numpy, pandas" in refused
    assert "Packages cannot be installed" in refused
    allowed = make_sandbox(allow_install=["seaborn"]).run_code("import seaborn").render()
    assert "`pip install` works only for seaborn" in allowed


@pytest.mark.parametrize(
    ("code", "language"), [("open('/mnt/data/Sales.csv')", "python"), ("cat sales.csv", "bash")]
)
def test_a_file_sought_in_the_wrong_folder_gets_its_place(make_sandbox, code, language):
    sandbox = make_sandbox(inputs={"sales.csv": b"a"})
    assert "/inputs/sales.csv" in sandbox.run_code(code, language=language).render()


def test_a_document_saved_outside_outputs_gets_one_note(make_sandbox, tmp_path):
    sandbox = make_sandbox(outputs=tmp_path)
    save = "open('report.xlsx', 'w').close()"
    assert sandbox.run_code(save).notes == [
        "Only files in /outputs reach the user, and this is in /workspace: report.xlsx."
    ]
    assert sandbox.run_code(save).notes == []
    assert make_sandbox().run_code(save).notes == []


@pytest.mark.slow
def test_a_kill_for_memory_is_told_to_the_call_that_it_hit(make_sandbox):
    sandbox = make_sandbox(timeout=300)
    sandbox.files.write(
        "hog.py", "import time; a = [b'x' * 2**20 for _ in range(300)]; time.sleep(60)"
    )
    assert "memory" in sandbox.run_code("python hog.py; echo done", language="bash").render()
    assert "memory" not in sandbox.run_code("false", language="bash").render()


def test_pipefail_does_not_outlast_its_call(sandbox):
    sandbox.run_code("set -euo pipefail", language="bash")
    assert sandbox.run_code("seq 300000 | head -1", language="bash").exit_code == 0


def test_the_words_of_one_print_arrive_as_one_chunk(sandbox, monkeypatch):
    monkeypatch.setattr("agent_sandbox._client.capture._LINE_SECONDS", 60)
    chunks = []
    code = "import time\nfor word in '1', ' 2', ' 3\\n': print(word, end='', flush=True); time.sleep(0.01)"
    sandbox.run_code(code, on_output=chunks.append)
    assert chunks == ["1 2 3\n"]


@pytest.mark.slow
@pytest.mark.only_on("gvisor")
def test_a_plotly_chart_is_a_display_and_the_model_reads_that_it_cannot_see_it(make_sandbox):
    sandbox = make_sandbox(image=Image.data_science(), memory_mb=1024, timeout=300)
    result = sandbox.run_code("import plotly.graph_objects as go; go.Figure(go.Bar(y=[1])).show()")
    assert [display.mime for display in result.displays] == ["application/vnd.plotly.v1+json"]
    assert "You cannot see such a chart" in result.render()


def test_the_description_gives_the_major_versions_of_a_built_image(notebook, backend):
    major = notebook.run_code("import pandas; print(pandas.__version__.split('.')[0])").stdout
    assert f" pandas {int(major)}, " in CodeTool(backend=backend).descriptions.here()


@pytest.mark.slow
@pytest.mark.only_on("gvisor")
def test_the_data_science_image_has_its_libraries(make_sandbox):
    sandbox = make_sandbox(image=Image.data_science(), memory_mb=1024, timeout=300)
    result = sandbox.run_code(
        "import docx, plotly, pypdf, seaborn, sklearn.linear_model, statsmodels.api, sympy\n"
        "seaborn.histplot([1, 1, 2]); print(sympy.sqrt(8))"
    )
    assert (result.status, result.stdout) == ("ok", "2*sqrt(2)\n")
    assert [display.mime for display in result.displays] == ["image/png"]


def test_a_missing_part_of_a_package_is_not_blamed_on_the_package(notebook):
    assert (
        "pandas is there, but has no module old" in notebook.run_code("import pandas.old").render()
    )


def test_saving_an_earlier_calls_figure_is_reported(notebook):
    assert notebook.run_code("import matplotlib.pyplot as plt; plt.plot([1]);").stderr == ""
    assert "an earlier call's is saved" in notebook.run_code("plt.savefig('old.png')").stderr


def test_a_script_that_fails_in_run_fails_the_call_with_its_own_frames(notebook):
    notebook.files.write("fails.py", "def f():\n    return {}['k']\nf()")
    result = notebook.run_code("%run fails.py\nprint('went on')")
    assert (result.error.name, result.stdout) == ("KeyError", "")
    assert 'fails.py", line 2, in f' in result.error.traceback
    notebook.files.write("exits.py", "raise SystemExit(3)")
    assert notebook.run_code("%run exits.py").exit_code == 3


@pytest.mark.slow
@pytest.mark.parametrize("line", ["%run sleeps.py", "x = !sleep 600", "!sleep 600"])
def test_a_timeout_in_a_magic_ends_the_cell(notebook, line):
    notebook.files.write("sleeps.py", "import time; time.sleep(600)")
    result = notebook.run_code(f"{line}\nprint('went on')", timeout=2)
    assert (result.status, result.stdout) == ("timeout", "")


def test_a_cells_text_reaches_its_strings_and_files_unchanged(notebook):
    text = ">>> 1 + 1\n... more\n  \nIn [1]: x\n"
    assert notebook.run_code(f"!true\n'''\n{text}'''").value == repr("\n" + text)
    notebook.run_code(f"%%writefile exact.txt\n{text}")
    assert notebook.files.read("exact.txt").decode() == text


def test_a_write_to_a_missing_folder_gets_no_hint_about_inputs(make_sandbox):
    sandbox = make_sandbox(inputs={"a.csv": b"a"})
    assert sandbox.run_code("open('/outputs/missing/a.csv', 'w')").notes == []
