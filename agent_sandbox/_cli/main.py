"""The table of commands."""

import os
from typing import Annotated

import typer

from agent_sandbox._cli.audit import audit
from agent_sandbox._cli.console import show_error
from agent_sandbox._cli.doctor import doctor
from agent_sandbox._cli.images import images
from agent_sandbox._cli.kubernetes import kubernetes
from agent_sandbox._cli.mcp import mcp
from agent_sandbox._cli.mcp_wrap import mcp_wrap
from agent_sandbox._cli.prepare import prepare
from agent_sandbox._cli.run import run
from agent_sandbox._cli.shell import shell
from agent_sandbox._cli.store import store
from agent_sandbox._errors import SandboxError

app = typer.Typer(
    help="Run code in Firecracker microVMs, or under gVisor, on this host.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command()(run)
app.command()(shell)
app.command()(mcp)
app.command(context_settings={"allow_interspersed_args": False})(mcp_wrap)
app.command()(doctor)
app.command()(prepare)
app.command()(audit)
app.add_typer(images)
app.add_typer(store)
app.add_typer(kubernetes)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"agent-sandbox {version('agent-microvm')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", "-V", callback=_show_version, help="Show the version.")
    ] = False,
) -> None: ...


def main() -> None:
    _open_standard_streams()
    try:
        app()
    except SandboxError as error:
        show_error(error)
        raise SystemExit(1) from None


def _open_standard_streams() -> None:
    """Point closed standard streams at /dev/null, so none of our files or sockets gets their fd."""
    while True:
        fd = os.open(os.devnull, os.O_RDWR)
        if fd > 2:
            os.close(fd)
            return
        os.set_inheritable(fd, True)
