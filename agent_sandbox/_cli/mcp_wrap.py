"""`agent-sandbox mcp-wrap`: someone else's stdio MCP server, inside a sandbox."""

import os
from collections.abc import Collection
from typing import Annotated

import typer

from agent_sandbox._bridge import run
from agent_sandbox._cli import options
from agent_sandbox._cli.console import show_note, show_warning
from agent_sandbox._cli.escapes import PlainText
from agent_sandbox._cli.exit_codes import exiting_cleanly
from agent_sandbox._cli.launchers import Launch
from agent_sandbox._cli.starting import check_alive, started
from agent_sandbox._cli.streams import STDOUT, attach, filter_for
from agent_sandbox._policy import Policy
from agent_sandbox._policy.secrets import looks_like_credential
from agent_sandbox._sandbox.sandbox import Sandbox


def mcp_wrap(
    command: Annotated[
        list[str],
        typer.Argument(metavar="COMMAND", help="As in the client's config: uvx mcp-server-time"),
    ],
    inputs: options.Inputs = None,
    policy_file: options.PolicyFile = None,
    variables: options.Variables = None,
    packages: options.Packages = None,
    backend: options.BackendName = "auto",
    audit: options.AuditFile = None,
) -> None:
    """Run an untrusted stdio MCP server in a sandbox.

    Its package is installed into the image from wheels, and none of it runs on the host. It has no
    network, files or variables but those that --policy, --input and --env give it.
    """
    with exiting_cleanly():
        policy = options.policy_from(policy_file)
        environment = options.environment_from(variables, policy)
        launch = Launch(command, packages or [], options.inputs_from(inputs), policy)
        sandbox = Sandbox(
            policy,
            image=options.image_from(launch.packages, minimal=True, programs=launch.programs),
            backend=backend,
            inputs=launch.inputs,
            env=environment,
            audit=audit,
        )
        for path in launch.paths_left_out:
            show_warning(f"The server cannot see {path}. For a read-only copy, pass --input {path}")
        with started(sandbox) as guest:
            server = sandbox.spawn(launch.argv)
            # Standard error is always filtered, since it is a log that may be read on a terminal.
            exit_code = run(attach(server, filter_for(STDOUT), PlainText(redraws=False)))
            check_alive(guest)
        if exit_code:
            _explain(exit_code, policy, environment)
    raise typer.Exit(exit_code)


def _explain(exit_code: int, policy: Policy, passed: Collection[str]) -> None:
    show_note(
        f"The server exited with code {exit_code}. If it lacks a package, a file or a variable, "
        "pass --package, --input or --env. Hosts and keys go in a file for --policy."
    )
    withheld = [
        name
        for name, value in sorted(os.environ.items())
        if name not in (*passed, *policy.secrets) and looks_like_credential(name, value, {})
    ]
    if withheld:
        show_note(f"It was not given {', '.join(withheld)}: the policy's `secrets` can name them.")
