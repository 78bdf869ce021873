"""Every block and link of every page is checked. CONTRIBUTING.md says how."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer
from pages import ROOT, Page, every_page
from reader import RUNNABLE

from agent_sandbox import Policy
from agent_sandbox._cli.main import app

PAGES = every_page()
RUN_BY_TEST_EXAMPLES = {
    f"integrations/{name}/README.md" for name in ("langchain", "llamaindex", "openai_agents")
}
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def with_blocks(*languages):
    return [page for page in PAGES if page.blocks_of(*languages)]


def has_examples(page):
    commands = any(RUNNABLE.search(block.text) for block in page.blocks_of("sh"))
    return commands or page.blocks_of("python")


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=str)


@pytest.fixture
def read(tmp_path):
    """Runs a page in an empty folder."""
    settings = {"AGENT_SANDBOX_BACKEND": "gvisor", "OPENAI_API_KEY": "not-a-real-key"}
    env = os.environ | settings | {"no_proxy": "127.0.0.1"}

    def read(path):
        command = [sys.executable, Path(__file__).with_name("reader.py"), path]
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)

    return read


def parse_command_line(arguments):
    command, context = typer.main.get_command(app), None
    while arguments and arguments[0] in getattr(command, "commands", ()):
        command, arguments = command.commands[arguments[0]], arguments[1:]
        context = command.context_class(command, parent=context, **command.context_settings)
    assert context is not None, f"there is no command {arguments}"
    _, left_over, _ = command.make_parser(context).parse_args(list(arguments))
    assert not left_over


@each(PAGES)
def test_each_block_is_of_a_kind_that_is_checked(page):
    known = {"python", "toml", "sh", "console", "json", "text", "mermaid"}
    assert [block for block in page.blocks if block.language not in known] == []
    assert "```" not in page.prose


@pytest.mark.slow
@each([page for page in PAGES if has_examples(page) and page.name not in RUN_BY_TEST_EXAMPLES])
def test_its_examples_run_and_print_what_they_say(page, read):
    done = read(page.path)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("print(6 * 7)  # 41", "page.md:2 printed '42'"),
        ("if False:\n    print(1)  # 1", "page.md:3 printed None"),
        ("import sys; sys.audit('socket.connect', None, ('192.0.2.1', 80))", "tried to reach"),
    ],
)
def test_a_page_that_is_wrong_fails(code, complaint, read, tmp_path):
    (tmp_path / "page.md").write_text(f"```python\n{code}\n```\n")
    done = read(tmp_path / "page.md")
    assert done.returncode == 1 and complaint in done.stderr


def test_a_page_whose_command_fails_fails(read, tmp_path):
    (tmp_path / "page.md").write_text("```sh\nagent-sandbox audit missing.jsonl\n```\n")
    done = read(tmp_path / "page.md")
    assert done.returncode == 1 and "`agent-sandbox audit missing.jsonl` failed" in done.stderr


@each(with_blocks("toml"))
def test_its_toml_loads_as_a_policy(page, tmp_path, monkeypatch):
    for block in page.blocks_of("toml"):
        for variable in re.findall(r'env = "(\w+)"', block.text):
            monkeypatch.setenv(variable, "not-a-real-key")
        (tmp_path / "policy.toml").write_text(block.text)
        assert Policy.from_file(tmp_path / "policy.toml") != Policy()


@each(with_blocks("json"))
def test_its_mcp_configs_are_taken_by_the_command_line(page):
    for block in page.blocks_of("json"):
        for server in json.loads(block.text)["mcpServers"].values():
            assert server["command"] == "agent-sandbox"
            parse_command_line(server["args"])


@each(with_blocks("sh", "console"))
def test_its_commands_name_real_options_and_extras(page):
    for block in page.blocks_of("sh", "console"):
        script = block.text.replace("\\\n", " ")
        if block.language == "console":
            script = "\n".join(re.findall(r"^\$ (.*)", script, re.M))
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)
        for arguments in re.findall(r"(?:^|\| )agent-sandbox ([^<>|\n]*)", script, re.M):
            parse_command_line(shlex.split(arguments, comments=True))
        for extras in re.findall(r"\.\[([\w,-]+)\]", script):
            assert set(extras.split(",")) <= EXTRAS.keys()


@pytest.mark.parametrize("arguments", ["walk", "run --no-such-option", "doctor surplus"])
def test_a_command_that_is_wrong_fails(arguments):
    with pytest.raises(Exception, match=arguments.split()[-1]):
        parse_command_line(arguments.split())


@each(PAGES)
def test_its_links_lead_somewhere(page):
    def resolves(link):
        name, _, anchor = link.partition("#")
        target = page.path.parent / name if name else page.path
        return target.exists() and (not anchor or Page(target).has_anchor(anchor))

    relative = [link for link in page.links() if "://" not in link]
    assert [link for link in relative if not resolves(link)] == []


@each(PAGES)
def test_the_files_that_it_names_exist(page):
    ours = r"(?<![\w/])(?:agent_sandbox|scripts|tests|integrations|cookbook|benchmarks|runtime)/[\w./-]*\w"
    named = re.findall(ours, page.path.read_text())
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_readme_leads_to_every_page_of_the_manual():
    manual = {page.name for page in PAGES if page.name.startswith("docs/")}
    reference = {f"docs/reference/{link}" for link in Page("docs/reference/index.md").links()}
    assert manual - set(Page("README.md").links()) - reference == set()
