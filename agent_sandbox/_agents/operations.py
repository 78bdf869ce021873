"""Calls and files in a caller's sandbox, for the tool and the frameworks' slots. On the core."""

import posixpath
import shlex
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from agent_sandbox._agents.call_context import CallContext
from agent_sandbox._agents.replies import failure
from agent_sandbox._errors import DeniedError, SandboxClosedError, SandboxTimeoutError
from agent_sandbox._gate import Approved, Ask, Decision, GateRequest
from agent_sandbox._result import Result
from agent_sandbox._sandbox import files
from agent_sandbox._sandbox.execution import denied_result, exec_command
from agent_sandbox._sandbox.session import Session


async def call_if_allowed(
    context: CallContext,
    request: GateRequest,
    decision: Decision,
    work: Callable[[Session], Awaitable[Result]],
) -> Result:
    """A denial, or a problem that a retry may solve, is a Result. A host's fault is raised."""
    refusal = await context.enforce(request, decision)
    if refusal is not None:
        return context.record(denied_result(refusal, scope=context.path))
    pool = context.tool.pool
    summary = f"{request.kind} {request.path}" if request.code is None else request.code
    try:
        return await context.call(work, summary)
    except SandboxTimeoutError:
        await context.audit_log.record("limit", limit="max_live")
        reply = failure("Busy", "No sandbox is free, so nothing ran. Try again.", context.path)
    except SandboxClosedError:
        pool._leases.check_open()
        reply = failure("Closed", "The sandbox was closed before the code ran.", context.path)
    return context.record(reply.result)


def exec_request(
    command: str | list[str], scope: tuple[str, ...], env: Mapping[str, str] | None = None
) -> GateRequest:
    command_line = command if isinstance(command, str) else shlex.join(command)
    return GateRequest("exec", command_line, "bash", env=env or None, scope=scope)


def write_request(path: str, scope: tuple[str, ...]) -> GateRequest:
    # The gate must see the very path that is written.
    return GateRequest("write", path="/" + posixpath.normpath(path).lstrip("/"), scope=scope)


async def execute(
    context: CallContext,
    command: str | list[str],
    timeout: float | None,
    *,
    env: Mapping[str, str] | None = None,
    approved: bool = False,
    decision: Decision | None = None,
) -> Result:
    """Run a command. A model chooses `timeout`, so it can only shorten the policy's.

    A caller that has already had `exec_request` decided passes the `decision`.
    """
    request = exec_request(command, context.path, env)
    if decision is None:
        decision = await context.adecide(request)
    if approved and isinstance(decision, Ask):
        decision = Approved()

    work = partial(run_command, context, command, timeout, env)
    return await call_if_allowed(context, request, decision, work)


async def run_command(
    context: CallContext,
    command: str | list[str],
    timeout: float | None,
    env: Mapping[str, str] | None,
    session: Session,
) -> Result:
    seconds = context.provisions.policy.timeout
    if timeout is not None and timeout > 0:
        seconds = min(timeout, seconds)
    result = await exec_command(
        session,
        command,
        env=env,
        timeout=seconds,
        on_output=context.on_output,
        provisions=context.provisions,
    )
    if result.status == "timeout" and timeout is not None and timeout > seconds:
        result.notes.append(
            f"You asked for {timeout:g} s, but the policy allows a command {seconds:g} s."
        )
    return result


def format_notices(result: Result) -> str:
    """A result's error and notes, for a slot that passes the output on without rendering it."""
    notices = list(result.notes)
    if result.error and result.error.message:
        notices.insert(0, result.error.message)
    return "".join(f"\n[{notice}]" for notice in notices)


async def read_file(context: CallContext, path: str) -> bytes:
    return await context.perform(lambda session: files.read_file(session, path))


async def write_file(
    context: CallContext, path: str, content: bytes, *, decision: Decision | None = None
) -> None:
    request = write_request(path, context.path)
    assert request.path is not None
    path = request.path
    if decision is None:
        decision = await context.adecide(request)
    refusal = await context.enforce(request, decision)
    if refusal is not None:
        raise DeniedError(refusal)
    await context.perform(lambda session: files.write_file(session, path, content), f"write {path}")
