"""`agent-sandbox images`: what the cache holds, and how to free it."""

import math
import time
from typing import Annotated

import typer
from rich.filesize import pick_unit_and_suffix
from rich.table import Column, Table
from rich.text import Text

from agent_sandbox import _settings
from agent_sandbox._cache import pruning
from agent_sandbox._cache.cache import writing_cache
from agent_sandbox._cache.pruning import Entry
from agent_sandbox._cli.console import showing_progress, stdout
from agent_sandbox._errors import InvalidArgumentError

_ID_LENGTH = 12

images = typer.Typer(name="images", help="List the cached images, or remove them.")


@images.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_images()


@images.command("list")
def list_images() -> None:
    """Show each image, with the size of its drive and snapshots included, latest first."""
    with showing_progress("Measuring"):
        entries = pruning.entries()
        total = pruning.size(entries)
    table = Table(
        Column("ID", style="cyan", no_wrap=True),
        Column("Image", overflow="fold"),
        Column("Snapshots", justify="right", no_wrap=True),
        Column("Size", justify="right", no_wrap=True),
        Column("Last used", no_wrap=True),
        box=None,
        pad_edge=False,
    )
    for image in reversed(_images(entries)):
        made = _made_from(image, entries)
        table.add_row(
            image.path.name[:_ID_LENGTH],
            Text(image.record.label or "(no description)"),
            str(sum(entry.name.startswith("snapshots/") for entry in made)),
            _format_size(pruning.size([image, *made])),
            Text("in use", "green") if image.in_use else _ago(time.time() - image.last_used),
        )
    if table.row_count:
        stdout.print(table, soft_wrap=False)
    limit = pruning.size_limit()
    bound = "no bound" if limit == math.inf else f"bound {_format_size(limit)}"
    count = (_pluralize(table.row_count, "image"), "bold")
    stdout.print(Text.assemble(count, f" in {_settings.home()}: {_format_size(total)} ({bound})"))


@images.command()
def prune(
    ids: Annotated[
        list[str] | None,
        typer.Argument(help="Only these images: IDs, or their first characters.", metavar="ID"),
    ] = None,
    keep_gb: Annotated[
        float | None,
        typer.Option(min=0, metavar="GIB", help="Keep this much of what was used last."),
    ] = None,
) -> None:
    """Remove what no running sandbox uses. It is built again when it is next needed."""
    if ids and keep_gb is not None:
        raise typer.BadParameter("give either IDs or --keep-gb, not both.")
    with showing_progress("Pruning"), writing_cache():
        entries = pruning.entries()
        before = pruning.size(entries)
        wanted = [_find_by_prefix(prefix, _images(entries)) for prefix in ids or ()]
        if wanted:
            gone = {entry.name for entry in _remove(wanted, entries)}
        else:
            gone = {entry.name for entry in pruning.shrink((keep_gb or 0) * pruning.GIB)}
    left = [entry for entry in entries if entry.name not in gone]
    removed = [image for image in _images(entries) if image.name in gone]
    if gone:
        what = _pluralize(len(removed), "image") if removed else _pluralize(len(gone), "part")
        freed = _format_size(before - pruning.size(left))
        stdout.print(Text.assemble("Removed ", (what, "bold"), " (", (freed, "green"), ")"))
    else:
        stdout.print("Nothing to remove")
    for image in removed:
        stdout.print(Text.assemble((" - ", "red"), _line(image)))
    candidates = wanted or _images(left)
    busy = [image for image in candidates if image.name not in gone and image.in_use]
    for image in busy:
        stdout.print(Text.assemble((" = ", "yellow"), _line(image), (" is in use", "yellow")))
    if wanted and busy:
        raise typer.Exit(1)


def _images(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.name.startswith("images/")]


def _made_from(image: Entry, entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if image.name in entry.record.sources]


def _find_by_prefix(prefix: str, known: list[Entry]) -> Entry:
    matches = [image for image in known if prefix and image.path.name.startswith(prefix)]
    if len(matches) != 1:
        which = "Several images have" if matches else "No image has"
        raise InvalidArgumentError(
            f"{which} an ID that starts with {prefix!r}. `agent-sandbox images` lists them."
        )
    return matches[0]


def _remove(wanted: list[Entry], entries: list[Entry]) -> list[Entry]:
    """Remove these images, what was built from them, and the layers that no other image uses."""
    sources = {image: set(image.record.sources) for image in _images(entries)}
    made = {image: _made_from(image, entries) for image in wanted}
    gone = [image for image in made if image.remove()]
    unshared = set()
    for image in gone:
        unshared |= sources.pop(image)
    unshared.difference_update(*sources.values())
    parts = [entry for image in gone for entry in made[image]]
    parts += [entry for entry in entries if entry.name in unshared]
    return gone + [part for part in parts if part.remove()]


def _line(image: Entry) -> Text:
    return Text.assemble((image.path.name[:_ID_LENGTH], "bold"), f" {image.record.label}".rstrip())


def _format_size(count: float) -> str:
    unit, suffix = pick_unit_and_suffix(int(count), ["B", "KiB", "MiB", "GiB", "TiB"], 1024)
    return f"{count / unit:.{0 if unit == 1 else 1}f} {suffix}"


def _ago(seconds: float) -> str:
    for unit, length in {"day": 86400, "hour": 3600, "minute": 60}.items():
        if seconds >= length:
            return f"{_pluralize(int(seconds // length), unit)} ago"
    return "just now"


def _pluralize(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
