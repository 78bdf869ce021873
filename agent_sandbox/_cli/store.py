"""`agent-sandbox store`: the conversations in a store, and how to remove them."""

from typing import Annotated

import typer
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from agent_sandbox._cli.console import stdout
from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._store.store import Store

store = typer.Typer(
    name="store", help="List a store's conversations, or remove them.", no_args_is_help=True
)

Location = Annotated[str, typer.Argument(help="The folder or URL that was given as store=.")]


@store.command("list")
def list_conversations(location: Location) -> None:
    """Show each conversation, the latest first. Times are in UTC."""
    conversations = _existing(location).conversations()
    table = Table(
        Column("Key", style="cyan", overflow="fold"),
        Column("Size", justify="right", no_wrap=True),
        Column("Updated", no_wrap=True),
        box=None,
        pad_edge=False,
    )
    for conversation in conversations:
        updated = f"{conversation.updated:%Y-%m-%d %H:%M:%S}"
        table.add_row(Text(_printable(conversation.key)), decimal(conversation.size_bytes), updated)
    if conversations:
        stdout.print(table, soft_wrap=False)
    total = sum(conversation.size_bytes for conversation in conversations)
    stdout.print(f"{_counted(len(conversations))}: {decimal(total)}")


@store.command()
def delete(
    location: Location,
    keys: Annotated[list[str], typer.Argument(help="The conversations' keys.", metavar="KEY")],
) -> None:
    """Remove conversations, and end their live sandboxes in every worker."""
    opened = _existing(location)
    known = {conversation.key for conversation in opened.conversations()}
    if unknown := [key for key in keys if key not in known]:
        raise InvalidArgumentError(
            f"The store has no conversation {unknown[0]!r}, so nothing was deleted."
        )
    for key in keys:
        opened.delete(key)
    stdout.print(f"Deleted {_counted(len(set(keys)))}.")


@store.command()
def collect(
    location: Location,
    retention_days: Annotated[
        float,
        typer.Option(metavar="DAYS", help="Remove what has had no call for this long."),
    ] = 30,
) -> None:
    """Remove the conversations that have expired, and the images that none of the rest uses."""
    opened = _existing(location, retention_days)
    before = {conversation.key for conversation in opened.conversations()}
    opened.collect()
    after = {conversation.key for conversation in opened.conversations()}
    stdout.print(f"Removed {_counted(len(before - after))}, and kept {len(after)}.")


def _existing(location: str, retention_days: float = 30) -> Store:
    """A misspelt location must not become a new store, or look like an empty one."""
    opened = Store(location, retention_days=retention_days)
    if not opened._objects.is_present():
        raise InvalidArgumentError(f"There is no store at {opened.location}.")
    return opened


def _printable(key: str) -> str:
    """A key may come from a client, and must not control the terminal."""
    return key if key.isprintable() else ascii(key)


def _counted(count: int) -> str:
    return "1 conversation" if count == 1 else f"{count} conversations"
