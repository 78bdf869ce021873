"""`agent-sandbox mcp`: the sandbox tool, for any MCP client."""

import asyncio
import os
import signal
import threading
from contextlib import nullcontext, suppress
from typing import Annotated

import typer

from agent_sandbox._agents.scope import scope
from agent_sandbox._cli import options
from agent_sandbox._cli.console import show_note, showing_log
from agent_sandbox._cli.exit_codes import STOPPING_SIGNALS
from agent_sandbox._errors import InvalidArgumentError, SandboxError
from agent_sandbox._pool.pool import Pool

StoreLocation = Annotated[
    str | None,
    typer.Option("--store", metavar="LOCATION", help="Keep the sandbox in this folder or bucket."),
]
ConversationName = Annotated[
    str | None,
    typer.Option("--conversation", metavar="NAME", help="The sandbox's name in the store."),
]


def mcp(
    workspace: options.Workspace = None,
    inputs: options.Inputs = None,
    outputs: options.Outputs = None,
    policy_file: options.PolicyFile = None,
    image_name: options.ImageName = None,
    apt: options.AptPackages = None,
    packages: options.Packages = None,
    minimal: options.Minimal = False,
    backend: options.BackendName = "auto",
    audit: options.AuditFile = None,
    store: StoreLocation = None,
    conversation: ConversationName = None,
) -> None:
    """Serve a run_code tool to an MCP client over stdio.

    The connection has a sandbox of its own, which keeps its state from call to call. With --store
    and --conversation, a restarted server goes on where the last one stopped.

    --workspace adds tools for commands and files, and one that asks before it changes the folder.
    """
    if store is not None and not conversation:
        raise InvalidArgumentError(
            "--store needs --conversation NAME, by which a later server finds the sandbox."
        )
    if conversation is not None and store is None:
        raise InvalidArgumentError("--conversation needs --store LOCATION, which keeps it.")
    policy = options.policy_from(policy_file)
    image = options.image_from(packages, minimal, image_name, apt)
    input_paths = options.inputs_from(inputs)
    try:
        from agent_sandbox.integrations.mcp import serve_stdio
    except ImportError as error:
        raise SandboxError(str(error)) from None

    def prepare() -> None:
        with suppress(SandboxError):  # The first call will report the same error to the client.
            pool.prewarm(policy, image=image, backend=backend)

    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        pool.close()
        os._exit(128 + number)  # A normal exit would wait for the SDK's read of standard input.

    named = nullcontext() if conversation is None else scope(conversation)
    with showing_log(), Pool(warm=0) as pool, named:
        serving = serve_stdio(
            policy,
            image=image,
            backend=backend,
            workspace=workspace,
            inputs=input_paths,
            outputs=outputs,
            audit=audit,
            pool=pool,
            store=store,
        )
        for number in STOPPING_SIGNALS:
            signal.signal(number, stop)
        if os.isatty(0):
            show_note("Waiting for an MCP client on standard input. Ctrl-C stops.")
        threading.Thread(target=prepare, daemon=True).start()
        asyncio.run(serving)
