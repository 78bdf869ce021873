"""`agent-sandbox doctor`: checks each backend by starting a sandbox on it."""

from typing import Annotated

import typer
from rich.text import Text

from agent_sandbox import _settings
from agent_sandbox._backends.base import Backend
from agent_sandbox._backends.registry import automatic_backend_names, backend_named, backend_names
from agent_sandbox._cli import options
from agent_sandbox._cli.console import showing_progress, stdout
from agent_sandbox._errors import InvalidArgumentError, SandboxError
from agent_sandbox._images.image import Image
from agent_sandbox._policy import Isolation, Policy
from agent_sandbox._sandbox.sandbox import Sandbox
from agent_sandbox._templates.probe_cache import forget_failures
from agent_sandbox._templates.selection import candidates


def doctor(
    only: Annotated[
        str | None,
        typer.Option("--backend", help=f"Try only this one: {', '.join(backend_names())}."),
    ] = None,
    full: Annotated[
        bool,
        typer.Option(
            "--full", help="Prove isolation, limits, the gateway, fork and save, for a bug report."
        ),
    ] = False,
    image_name: options.ImageName = None,
) -> None:
    """Say what this host can run, why not the rest, and the remedy.

    It exits 0 where `auto` works or, with a backend named, where that one does. It starts the
    minimal image, unless --image names another.
    """
    name = "auto" if only is None else only
    Sandbox(backend=name)  # This raises if no backend has that name.
    if full and image_name:
        raise InvalidArgumentError("--full always uses the minimal image. Leave --image out.")
    image = options.image_from(None, False, image_name or "minimal")
    if name != "auto" and not full:
        raise typer.Exit(0 if _report(backend_named(name), image) else 1)
    choices = candidates(name)
    forget_failures()
    if full:
        # This is imported late to keep it out of every other command's start.
        from agent_sandbox._cli.host_report import report

        raise typer.Exit(0 if report(name) else 1)
    names = dict.fromkeys((*automatic_backend_names(), *choices))
    isolations = {each: _report(backend_named(each), image) for each in names}
    stdout.print(f"The cache is at {_settings.home()}")
    usable = [choice for choice in choices if isolations[choice]]
    if usable:
        title = backend_named(usable[0]).title.replace("A ", "a ", 1)
        stdout.print(f'backend="auto" uses {title}, with isolation "{isolations[usable[0]]}".')
    else:
        stdout.print('backend="auto" has nothing to use. Apply one of the remedies above.')
        raise typer.Exit(1)


def _report(backend: Backend, image: Image) -> Isolation | None:
    """Try a backend, print the outcome, and return its isolation if it works."""
    isolation = backend.isolation
    works = False
    try:
        with showing_progress(f"Trying {backend.title}"):
            isolation, details = _try(backend, image)
        works = True
    except SandboxError as error:
        details = error._reason or str(error)
    name = f"{backend.title} ({isolation}) " if isolation else f"{backend.title} "
    mark = ("works", "green") if works else ("cannot start", "red")
    stdout.print(Text.assemble((name, "bold"), mark, f": {details}"))
    return isolation if works else None


def _try(backend: Backend, image: Image) -> tuple[Isolation, str]:
    backend.check_host()
    programs = backend.provision()
    policy = Policy(memory_mb=256) if image == Image.minimal() else Policy()
    with Sandbox(policy, image=image, backend=backend.name) as sandbox:
        result = sandbox.run_code("import os; print(os.uname().release)")
    if not result.ok:
        raise SandboxError(f"a guest started, but its code failed: {result.error or result.text!r}")
    kernel = result.stdout.strip()[:80]
    return sandbox.isolation, f"{programs}; the guest's kernel says it is {kernel!r}"
