"""Commands as MCP clients' configs have them."""

import shlex

import pytest

from agent_sandbox import InvalidArgumentError, Policy
from agent_sandbox._cli.launchers import Launch


@pytest.fixture(autouse=True)
def host(tmp_path, monkeypatch):
    site = "venv/lib/python3.12/site-packages"
    files = {
        "venv/pyvenv.cfg": "",
        "venv/bin/python": "",
        "venv/bin/weather": "#!/venv/bin/python\n",
        f"{site}/the_weather-1.2.dist-info/METADATA": "Name: the-weather\nVersion: 1.2\n",
        f"{site}/the_weather-1.2.dist-info/RECORD": "forecast/__main__.py,,\n",
        f"{site}/the_weather-1.2.dist-info/entry_points.txt": "[console_scripts]\nweather=a:b\n",
        f"{site}/forecast/__main__.py": "",
        f"{site}/mine-1.dist-info/METADATA": "Name: mine\nVersion: 1\n",
        f"{site}/mine-1.dist-info/RECORD": "mine.py,,\n",
        f"{site}/mine-1.dist-info/direct_url.json": "{}",
        f"{site}/mine.py": "",
        "app/server.py": '# /// script\n# dependencies = ["mcp>=2"]\n# ///\n',
        "app/cli": "#!/usr/bin/env node\n",
        "app/binary": "\x7fELF",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.chdir(tmp_path)


def launch(command, packages=(), inputs=()):
    return Launch(shlex.split(command), list(packages), list(inputs), Policy())


@pytest.mark.parametrize(
    ("command", "argv", "needs"),
    [
        ("uvx a-b --zone UTC", "a-b --zone UTC", ["a-b"]),
        ("/opt/uvx -q a@latest", "a", ["a"]),
        ("uv tool run a[x]@1.2", "a", ["a[x]==1.2"]),
        ("uvx --with b[x,y],c>1,<3 --from=a==1 serve", "serve", ["b[x,y]", "c>1,<3", "a==1"]),
        ("pipx run --spec a serve", "serve", ["a"]),
        ("uv run --with a serve", "serve", ["a"]),
        ("venv/bin/python -u -m forecast x", "python -u -m forecast x", ["the-weather==1.2"]),
        ("venv/bin/weather x", "weather x", ["the-weather==1.2"]),
        ("python3 app/server.py", "python /inputs/server.py", ["mcp>=2"]),
        ("uv run app/server.py", "python /inputs/server.py", ["mcp>=2"]),
        ("node app/cli", "node /inputs/cli", ["node"]),
        ("app/cli", "node /inputs/cli", ["node"]),
        ("app/binary stdio", "/inputs/binary stdio", []),
    ],
)
def test_a_command_becomes_the_guests(command, argv, needs):
    made = launch(command)
    assert (made.argv, made.packages + made.programs) == (argv.split(), needs)


def test_a_script_comes_without_its_folder_unless_that_is_named(tmp_path):
    alone = launch(f"python app/server.py --root={tmp_path}/app")
    assert alone.inputs == [tmp_path / "app/server.py"]
    assert alone.paths_left_out == [f"{tmp_path}/app"]
    whole = launch(f"python app/server.py --root={tmp_path}/app", inputs=[tmp_path / "app"])
    assert whole.argv == ["python", "/inputs/app/server.py", "--root=/inputs/app"]


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("npx -y @scope/server", "npm install --ignore-scripts"),
        ("docker run -i image", "the command that the container runs"),
        ("env A=1 uvx a", "--env NAME=VALUE"),
        ("uv --directory app run server.py", "--input DIR"),
        ("uvx --from git+https://example.com/a a", "would run its code on the host"),
        ("uvx --python 3.13 a", "Leave it out"),
        ("uvx --from", "Name the server"),
        ("venv/bin/python -m absent", "--package NAME"),
        ("venv/bin/python -m mine", "PYTHONPATH"),
        ("python gone.py", "absolute path"),
        ("'uvx a'", "separate words"),
    ],
)
def test_what_cannot_work_says_what_to_pass(command, remedy):
    with pytest.raises(InvalidArgumentError, match=remedy):
        launch(command)
