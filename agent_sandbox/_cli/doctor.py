"""`agent-sandbox doctor`: tries each backend for real."""

import typer
from rich.text import Text

from agent_sandbox import _settings
from agent_sandbox._backends import NAMES, backend_named
from agent_sandbox._backends.base import Backend
from agent_sandbox._cli.console import showing_progress, stdout
from agent_sandbox._errors import SandboxError
from agent_sandbox._images.image import Image
from agent_sandbox._policy import Policy
from agent_sandbox._sandbox.sandbox import Sandbox
from agent_sandbox._sandbox.selection import candidates, forget_verdicts


def doctor() -> None:
    """Say what this host can run, why not the rest, and the remedy. Exits 0 where `auto` works."""
    automatic = candidates("auto")
    forget_verdicts()
    working = []
    for backend in map(backend_named, NAMES):
        try:
            with showing_progress(f"Trying {backend.title}"):
                mark, details = ("works", "green"), _try(backend)
            working.append(backend.name)
        except SandboxError as error:
            mark = ("cannot start", "red")
            details = str(error).removeprefix(f"{backend.title} cannot start: ")
        name = (f"{backend.title} ({backend.isolation}) ", "bold")
        stdout.print(Text.assemble(name, mark, f": {details}"))
    stdout.print(f"The cache is at {_settings.home()}")
    if chosen := next((backend_named(name) for name in automatic if name in working), None):
        stdout.print(f'backend="auto" uses {chosen.title}, with isolation "{chosen.isolation}".')
    else:
        stdout.print('backend="auto" has nothing to use. Apply one of the remedies above.')
        raise typer.Exit(1)


def _try(backend: Backend) -> str:
    backend.check_host()
    programs = backend.provision()
    with Sandbox(Policy(memory_mb=256), image=Image.minimal(), backend=backend.name) as sandbox:
        result = sandbox.run_code("import os; print(os.uname().release)")
    if not result.ok:
        raise SandboxError(f"a guest started, but its code failed: {result.error or result.text!r}")
    return f"{programs}; the guest's kernel says it is {result.stdout.strip()[:80]!r}"
