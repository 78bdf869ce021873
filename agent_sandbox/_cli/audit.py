"""`agent-sandbox audit`: shows a log, or checks its chain."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from agent_sandbox._audit.reading import Line, read
from agent_sandbox._cli.audit_tree import Tree
from agent_sandbox._cli.console import stderr, stdout
from agent_sandbox._errors import InvalidArgumentError


def audit(
    file: Annotated[Path, typer.Argument(help="The file that was given as audit=.")],
    verify: Annotated[
        bool, typer.Option("--verify", help="Check the hash chain, and show no tree.")
    ] = False,
    full: Annotated[bool, typer.Option("--full", help="Show all code and every field.")] = False,
) -> None:
    """Show an audit log as a tree of agents, calls and denials.

    Times are in UTC.
    """
    if verify:
        _verify(file)
    else:
        _show(file, Tree(full=full))


def _verify(file: Path) -> None:
    count = 0
    last_hash = None
    for line in read(file):
        if line.problem or line.event is None:
            raise InvalidArgumentError(_broken(file, line))
        if line.event["event"] == "torn":
            stderr.print(f"A write was cut short before line {line.number}.", style="yellow")
        count += 1
        last_hash = line.event["hash"]
    if not count:
        raise InvalidArgumentError(f"{file} holds no events, so there is no chain to check.")
    events = "1 event" if count == 1 else f"{count} events"
    stdout.print(f"The chain holds: {events}. The last hash is {last_hash}.")


def _show(file: Path, tree: Tree) -> None:
    count = 0
    first_flawed = None
    first_unreadable = None
    for line in read(file):
        if line.problem and first_flawed is None:
            first_flawed = line
        if line.event is None:
            first_unreadable = first_unreadable or line
        else:
            tree.add(line.event)
            count += 1
    # The terminal's encoding may lack some of the characters that a guest wrote.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    for text in tree.lines(ascii_only=stdout.options.ascii_only):
        stdout.print(text)
    if first_unreadable:
        problem = _broken(file, first_unreadable)
        raise InvalidArgumentError(f"{problem} Only what can be read is shown.")
    if first_flawed:  # This is only a warning, since an excerpt made with grep is worth showing.
        stderr.print(_broken(file, first_flawed), style="yellow")
    if not count:
        stderr.print(f"{file} holds no events.")


def _broken(file: Path, line: Line) -> str:
    return f"The chain of {file} breaks at line {line.number}: {line.problem}."
