"""`agent-sandbox shell`: bash in a fresh sandbox, on the user's terminal."""

import os
import sys

import typer

from agent_sandbox._bridge import run
from agent_sandbox._cli import options
from agent_sandbox._cli.console import show_note
from agent_sandbox._cli.exit_codes import exiting_cleanly
from agent_sandbox._cli.starting import check_alive, show_files, started
from agent_sandbox._cli.streams import STDIN, STDOUT, attach
from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._sandbox.sandbox import Sandbox

_PROMPT = r"\[\e[1;33m\]sandbox\[\e[0m\]:\[\e[1;34m\]$PWD\[\e[0m\]\$ "


def shell(
    inputs: options.Inputs = None,
    outputs: options.Outputs = None,
    policy_file: options.PolicyFile = None,
    variables: options.Variables = None,
    image_name: options.ImageName = None,
    apt: options.AptPackages = None,
    packages: options.Packages = None,
    minimal: options.Minimal = False,
    backend: options.BackendName = "auto",
    audit: options.AuditFile = None,
) -> None:
    """Open a terminal in a fresh sandbox.

    It has no time limit but the policy's max_lifetime. Its exit code is passed on.
    """
    with exiting_cleanly():
        if sys.platform == "win32":
            raise InvalidArgumentError(
                "shell needs a Unix terminal, which Windows lacks. Run it in WSL 2, or use "
                "`agent-sandbox run --language bash -c COMMAND`."
            )
        from agent_sandbox._cli import terminal

        if not (os.isatty(STDIN) and os.isatty(STDOUT)):
            raise InvalidArgumentError(
                "shell needs a terminal. In a pipeline, use `agent-sandbox run --language bash -`."
            )
        policy = options.policy_from(policy_file)
        environment = options.environment_from(variables, policy)
        sandbox = Sandbox(
            policy,
            image=options.image_from(packages, minimal, image_name, apt),
            backend=backend,
            inputs=options.inputs_from(inputs),
            outputs=outputs,
            env=environment,
            audit=audit,
        )
        with started(sandbox) as guest:
            show_note(f"A sandbox on {sandbox.backend} ({sandbox.isolation}). `exit` discards it.")
            shell_environment = {"PS1": _PROMPT, **terminal.terminal_type(), **environment}
            argv = ["/bin/bash", "--norc"]
            bash = sandbox.spawn(argv, env=shell_environment, pty=terminal.size())
            with terminal.raw_mode() as screen, terminal.forwarding_resizes(bash):
                exit_code = run(attach(bash, screen, screen))
            check_alive(guest)
            show_files(sandbox.exec(": collect /outputs"), outputs)
    raise typer.Exit(exit_code)
