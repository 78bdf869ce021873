"""What `run --workspace` does with the changes: lists them, and applies them if it is told to."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from agent_sandbox._cli.console import show_note, show_warning
from agent_sandbox._errors import host_files

if TYPE_CHECKING:
    from agent_sandbox._sandbox.changes import Changes

Apply = Annotated[
    bool, typer.Option("--apply", help="If the code succeeds, apply its changes to the workspace.")
]
PatchFile = Annotated[
    Path | None,
    typer.Option("--patch", metavar="FILE", help="Write the workspace's changes to this file."),
]
_MAX_LISTED = 20


def bring_back(changes: "Changes", patch: Path | None, *, apply: bool, has_succeeded: bool) -> None:
    if patch is not None:
        with host_files(f"write {patch}"):
            patch.write_bytes(changes.patch)
        for path in changes._sorted_out()[1]:
            show_warning(f"The patch changes {path!r}, which could act on this host by itself.")
    for change in changes.files[:_MAX_LISTED]:
        show_note(f"{change.kind} {change.path!r}")
    if len(changes.files) > _MAX_LISTED:
        show_note(f"and {len(changes.files) - _MAX_LISTED} more")
    if not changes.files:
        return
    if apply and has_succeeded:
        for path in changes.apply():
            show_warning(f"{path!r} was held back, since it could act on this host by itself.")
    elif apply:
        show_warning("The code failed, so its changes were not applied.")
    elif patch is None:
        show_warning("These changes were not kept. To keep them, pass --apply or --patch FILE.")
