"""`agent-sandbox run`: one script or piece of code in a fresh sandbox, as a part of a pipeline."""

import os
from pathlib import Path
from typing import Annotated

import typer

from agent_sandbox import _bridge
from agent_sandbox._cli import changes, options, scripts
from agent_sandbox._cli.console import show_error, show_note, show_warning
from agent_sandbox._cli.exit_codes import KILLED, SANDBOX_FAILED, TIMED_OUT, exiting_cleanly
from agent_sandbox._cli.starting import show_files, started
from agent_sandbox._cli.streams import (
    STDERR,
    STDOUT,
    CallPipes,
    filter_for,
    input_is_waiting,
    read_input,
    write_all,
)
from agent_sandbox._client.calls import describe_interpreter_death
from agent_sandbox._client.guest import Guest
from agent_sandbox._client.state_loss import describe_loss
from agent_sandbox._errors import InvalidArgumentError
from agent_sandbox._result import Result
from agent_sandbox._sandbox.execution import exec_command, run_code
from agent_sandbox._sandbox.sandbox import Sandbox

_EXIT_CODES = {"timeout": TIMED_OUT, "out_of_memory": KILLED}


def run(
    file: Annotated[
        str | None,
        typer.Argument(metavar="FILE", help="A script, or - for code on standard input."),
    ] = None,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="ARGS", help="The script's. Put -- before its options."),
    ] = None,
    code: Annotated[
        str | None, typer.Option("-c", metavar="CODE", help="Run this instead of a file.")
    ] = None,
    language: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="python, bash, javascript or r. By default, as FILE's suffix says."
        ),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the Result as JSON instead of the output.")
    ] = False,
    workspace: options.Workspace = None,
    apply: changes.Apply = False,
    patch: changes.PatchFile = None,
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
    """Run a script or a piece of code in a fresh sandbox.

    Only its standard output goes to standard output, and its exit code is passed on. A timeout is
    124, a failure of this command's own 125, and running out of memory 137.
    """
    if (file is None) == (code is None):
        raise typer.BadParameter("give one of FILE, - and -c CODE.")
    if arguments and file == "-":
        raise typer.BadParameter("only a FILE takes arguments.")
    if workspace is None and (apply or patch):
        raise typer.BadParameter("--apply and --patch need --workspace.")
    with exiting_cleanly():
        policy = options.policy_from(policy_file)
        input_paths = options.inputs_from(inputs)
        script = None if file is None or file == "-" else _script(file)
        language = scripts.language_of(script, language)
        command = None
        if script is not None:
            place = scripts.add_as_input(script, input_paths, policy)
            command = [scripts.INTERPRETERS[language], place, *(arguments or ())]
        sandbox = Sandbox(
            policy,
            image=options.image_from(
                packages, minimal, image_name, apt, scripts.programs_for(language)
            ),
            backend=backend,
            workspace=workspace,
            inputs=input_paths,
            outputs=outputs,
            env=options.environment_from(variables, policy),
            audit=audit,
        )
        cell = _code_from_input() if file == "-" else code or ""
        pipes = CallPipes(policy.max_output_bytes, shown=not as_json)
        with started(sandbox) as guest:
            if command is None:
                call = run_code(sandbox._session, cell, language, pipes=pipes)
            else:
                call = exec_command(sandbox._session, command, pipes=pipes)
            result = _bridge.run(pipes.stream(call))
            made = None if workspace is None or guest.lost else sandbox.changes()
        if as_json:
            write_all(STDOUT, filter_for(STDOUT)(f"{result.model_dump_json()}\n".encode()))
        else:
            _report(result, guest, outputs)
        if made is not None:
            changes.bring_back(made, patch, apply=apply, has_succeeded=result.ok)
        if code is not None and input_is_waiting():
            show_warning("Standard input was not read: only a FILE gets it.")
    fallback = SANDBOX_FAILED if result.exit_code is None else result.exit_code
    raise typer.Exit(_EXIT_CODES.get(result.status, fallback))


def _script(file: str) -> Path:
    if not os.path.isfile(file):
        problem = "is not a regular file" if os.path.exists(file) else "does not exist"
        raise InvalidArgumentError(
            f"{file[:200]} {problem}. Give a script, or pass code by -c CODE or by - and a pipe."
        )
    return Path(file)


def _code_from_input() -> str:
    try:
        return b"".join(iter(read_input, b"")).decode()
    except UnicodeError:
        raise InvalidArgumentError("The code on standard input is not UTF-8. Convert it.") from None


def _report(result: Result, guest: Guest, outputs: Path | None) -> None:
    error = result.error
    traceback = error.traceback if error else None
    summary = traceback or result.value
    if summary:
        write_all(STDERR, filter_for(STDERR)(summary.removesuffix("\n").encode() + b"\n"))
    if result.status == "timeout":
        show_error("The code ran past its time limit. Raise `timeout` in a file for --policy.")
    elif result.status == "out_of_memory":
        show_error("The code ran out of memory. Raise `memory_mb` in a file for --policy.")
    elif result.status == "lost":
        show_error(describe_loss(guest.loss_reason))
    elif error and error.name == "InterpreterDied":
        show_error(describe_interpreter_death(result.exit_code))
    if any(display.mime.startswith("image/") for display in result.displays):
        show_note("Images are not shown. Save them in /outputs and pass --outputs, or use --json.")
    show_files(result, outputs)
