"""The table of commands."""

import typer

from agent_sandbox._cli.audit import audit
from agent_sandbox._cli.console import show_error
from agent_sandbox._cli.doctor import doctor
from agent_sandbox._cli.images import images
from agent_sandbox._cli.prepare import prepare
from agent_sandbox._errors import SandboxError

app = typer.Typer(
    help="Run code in Firecracker microVMs, or under gVisor, on this host.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (doctor, prepare, audit):
    app.command()(command)
app.add_typer(images)


def main() -> None:
    try:
        app()
    except SandboxError as error:
        show_error(error)
        raise SystemExit(1) from None
