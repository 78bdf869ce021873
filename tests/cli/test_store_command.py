import os

from typer.testing import CliRunner

from agent_sandbox import InvalidArgumentError, Store
from agent_sandbox._cli.main import app
from agent_sandbox._store.layout import Conversation


def command(*arguments):
    return CliRunner().invoke(app, ["store", *map(str, arguments)])


def test_list_delete_and_collect(tmp_path):
    store = Store(tmp_path)
    store._objects.open()
    for key in ("ann", "old", "[red]\x1b[2J"):
        Conversation.named(store._objects, key).register()
    os.utime(tmp_path / Conversation.named(store._objects, "old").name("key"), (0, 0))

    listing = command("list", tmp_path).output
    assert "3 conversations" in listing
    assert "1970-01-01" in listing
    assert r"'[red]\x1b[2J'" in listing

    assert isinstance(command("delete", tmp_path, "ann", "anne").exception, InvalidArgumentError)
    assert command("collect", tmp_path).output == "Removed 1 conversation, and kept 2.\n"
    assert command("delete", tmp_path, "ann").output == "Deleted 1 conversation.\n"
    assert [conversation.key for conversation in store.conversations()] == ["[red]\x1b[2J"]


def test_a_misspelt_location_is_an_error_and_is_not_made(tmp_path):
    assert "There is no store" in str(command("list", tmp_path / "sandboxs").exception)
    assert not any(tmp_path.iterdir())
