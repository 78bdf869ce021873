"""`agent-sandbox mcp --workspace`: the host's folder changes only when the user says so."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters, types


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/a.txt").write_text("old\n")
    return tmp_path / "project"


def connect(project, **options):
    command = str(Path(sys.executable).with_name("agent-sandbox"))
    arguments = ["mcp", "--image", "minimal", "--backend", "gvisor", "--workspace", str(project)]
    env = os.environ | {"TMPDIR": str(project.parent)}
    return Client(StdioServerParameters(command=command, args=arguments, env=env), **options)


async def use(client, name, **arguments):
    return (await client.call_tool(name, arguments)).content[0].text


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_changes_are_applied_only_after_a_yes(project, mode):
    async def answer(_, form):
        asked.append(form.message)
        return types.ElicitResult(action="accept" if len(asked) > 1 else "decline")

    asked = []
    async with connect(project, mode=mode, elicitation_callback=answer) as client:
        assert len((await client.list_tools()).tools) == 8
        assert "no changes" in await use(client, "apply_changes")
        await use(client, "edit_file", path="a.txt", old_text="old", new_text="new")
        await use(client, "write_file", path=".envrc", content="harm")
        assert "did not approve" in await use(client, "apply_changes")
        assert (project / "a.txt").read_text() == "old\n"
        assert "held back: ['.envrc']" in await use(client, "apply_changes")
    assert asked[0].endswith("added '.envrc'\nmodified 'a.txt'")
    assert {path.name: path.read_text() for path in project.iterdir()} == {"a.txt": "new\n"}


@pytest.mark.slow
async def test_a_client_that_cannot_ask_gets_a_patch_for_the_user(project):
    subprocess.run(["git", "init", "-q", project.parent], check=True)
    async with connect(project) as client:
        await use(client, "run_command", command="echo new > a.txt; echo harm > .envrc")
        await use(client, "apply_changes")
        reply = await use(client, "apply_changes")
    assert (project / "a.txt").read_text() == "old\n" and "held back: ['.envrc']" in reply
    assert len(list(project.parent.glob("*.patch"))) == 1
    subprocess.run(reply.partition("their folder: ")[2], shell=True, cwd=project, check=True)
    assert {path.name: path.read_text() for path in project.iterdir()} == {"a.txt": "new\n"}
