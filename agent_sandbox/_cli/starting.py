"""The messages that a command prints when its sandbox starts and ends."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from agent_sandbox._bridge import run
from agent_sandbox._cli.console import show_note, show_warning, showing_progress
from agent_sandbox._client.guest import Guest
from agent_sandbox._errors import SandboxLostError
from agent_sandbox._result import Result
from agent_sandbox._sandbox.sandbox import Sandbox

_MAX_LISTED = 10


@contextmanager
def started(sandbox: Sandbox) -> Iterator[Guest]:
    with ExitStack() as stack:
        with showing_progress("Starting a sandbox"):
            stack.enter_context(sandbox)
        yield run(sandbox._session.guest())


def check_alive(guest: Guest) -> None:
    if guest.lost:
        why = guest.loss_reason
        raise SandboxLostError(f"The sandbox ended because {why}. --policy sets its limits.")


def show_files(result: Result, outputs: Path | None) -> None:
    copies = [file.host_path for file in result.files if file.host_path]
    for copy in copies[:_MAX_LISTED]:
        show_note(f"Saved {copy}")
    if len(copies) > _MAX_LISTED:
        show_note(f"Saved {len(copies) - _MAX_LISTED} more in {outputs}")
    if result.files and outputs is None:
        show_warning("The files in /outputs were not kept. To keep them, pass --outputs DIR.")
    for note in result.notes:
        show_warning(note)
