"""Each framework's example and README run as written. A loopback server stands in for OpenAI."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
pytestmark = pytest.mark.parametrize("framework", ["langchain", "llamaindex", "openai_agents"])
# A framework takes seconds to import, so the blocks share a process. They share no names.
RUN_EACH = """
import sys
for block in sys.argv[1:]:
    exec(block, {"__name__": "__main__"})
    print(end="\\0")
"""


@pytest.fixture
def python(openai_server, tmp_path):
    openai_server.code = "print(6 * 7)"
    env = os.environ | {
        "AGENT_SANDBOX_BACKEND": "gvisor",
        "OPENAI_API_KEY": "none",
        "OPENAI_BASE_URL": openai_server.url,
        "OPENAI_API_BASE": openai_server.url,
        "XDG_STATE_HOME": str(tmp_path),
    }

    def run(*arguments, without=()):
        command = [sys.executable, *arguments]
        kept = {name: value for name, value in env.items() if name not in without}
        done = subprocess.run(command, env=kept, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.slow
def test_the_example_answers_from_the_users_csv(framework, python, tmp_path):
    (tmp_path / "pets.csv").write_text("name,kind\nRex,dog\nTom,cat\nFido,dog\n")
    printed = python(HERE / framework / "example.py", "--csv", "pets.csv")
    assert "3 rows. The commonest values of kind: dog (2), cat (1)." in printed
    assert "Isolation: userspace-kernel" in printed


@pytest.mark.slow
def test_the_example_runs_with_a_real_client(framework, python, openai_server):
    assert "Answer: done" in python(HERE / framework / "example.py", "--model", "gpt-4o")
    assert openai_server.requests[-1]["input"][-1]["output"].splitlines()[0] == "42"


@pytest.mark.slow
def test_a_recipe_runs_with_a_local_chat_completions_server(framework, python, openai_server):
    recipe = {
        "langchain": "coding_agent.py",
        "llamaindex": "secret_api.py",
        "openai_agents": "analyse_upload.py",
    }[framework]
    openai_server.code = (
        "open('stats.py', 'w').write('from statistics import median'); print(6 * 7)"
    )
    program = HERE.parent / "cookbook" / recipe
    unset = ("OPENAI_API_KEY", "OPENAI_API_BASE")
    python(program, "--model", "unheard-of", "--chat-completions", without=unset)
    assert openai_server.requests[-1]["messages"][-1]["content"].splitlines()[0] == "42"


@pytest.mark.slow
def test_the_readme_runs_as_written(framework, python, openai_server, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (HERE / framework / "README.md").read_text(), re.S)
    (tmp_path / "sales.csv").write_text("month,total\n1,10\n")
    assert blocks
    answers = python("-c", RUN_EACH, *blocks).split("\0")
    assert ["done" in answer for answer in answers[:-1]] == [True] * len(blocks)
    last_items = [request["input"][-1] for request in openai_server.requests]
    outputs = [item["output"] for item in last_items if isinstance(item, dict) and "output" in item]
    assert len(outputs) >= len(blocks)
    assert [output for output in outputs if "42" not in str(output)] == []
