"""`run_code` and `exec`, from the application's arguments to the Result."""

import asyncio
import shlex
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext

from agent_sandbox._audit.events import request_fields, result_fields
from agent_sandbox._client.calls import Call, Pipes
from agent_sandbox._client.capture import LiveOutput, OnOutput
from agent_sandbox._client.guest import Guest
from agent_sandbox._config import arguments
from agent_sandbox._config.source import language_named, plain_code
from agent_sandbox._gate import GateRequest
from agent_sandbox._result import ErrorInfo, Result
from agent_sandbox._sandbox.session import Session


async def run_code(
    session: Session,
    code: str,
    language: str,
    timeout: float | None,
    on_output: OnOutput | None,
    pipes: Pipes | None = None,
) -> Result:
    languages = session.config.image.languages
    code = arguments.of_type("code", code, str)
    code, language = plain_code(code, language_named(language, languages), languages)
    request = GateRequest("code", code=code, language=language, scope=session.scope)

    def send(call: Call, guest: Guest) -> Awaitable[None]:
        return call.run(guest, "run_code", None, code=code, language=language)

    return await _call(session, request, send, timeout, on_output, session.code_turn, pipes)


async def exec_command(
    session: Session,
    command: object,
    cwd: object,
    env: object,
    stdin: str | bytes | None,
    timeout: float | None,
    on_output: OnOutput | None,
    pipes: Pipes | None = None,
) -> Result:
    fields, request = command_request(session, "exec", command, cwd, env, stdin)
    data = b"" if stdin is None else arguments.content("stdin", stdin)

    def send(call: Call, guest: Guest) -> Awaitable[None]:
        return call.run(guest, "exec", data, **fields)

    return await _call(session, request, send, timeout, on_output, nullcontext(), pipes)


def command_request(
    session: Session,
    kind: str,
    command: object,
    cwd: object,
    env: object,
    stdin: str | bytes | None = None,
) -> tuple[dict[str, object], GateRequest]:
    """What the guest is sent, and what the gate is shown."""
    command, env = arguments.command(command), arguments.environment(env, session.config.policy)
    cwd = None if cwd is None else arguments.path_text("cwd", cwd)
    shown = command if isinstance(command, str) else shlex.join(command)
    request = GateRequest(kind, shown, "bash", cwd, stdin, dict(env) or None, session.scope)
    return {"command": command, "cwd": cwd, "env": env}, request


async def _call(
    session: Session,
    request: GateRequest,
    send: Callable[[Call, Guest], Awaitable[None]],
    timeout: float | None,
    on_output: OnOutput | None,
    turn: AbstractAsyncContextManager[object],
    pipes: Pipes | None,
) -> Result:
    policy = session.config.policy
    seconds = arguments.seconds(timeout, policy.timeout)
    live = None
    if on_output is not None:
        live = LiveOutput(arguments.callback("on_output", on_output), policy.max_output_bytes)
    session.check_open()
    if refusal := await session.refusal(request):
        return denial(refusal, sandbox_id=session.id, scope=session.scope)

    async def run() -> Result:
        async with turn:
            guest = await session.guest()
            fields = request_fields(request)
            async with session.audit_log.operation("call", timeout=seconds, **fields) as recorded:
                await send(call := Call(policy, seconds, live, pipes), guest)
                result = await _result(session, guest, call)
                if session.audit_log.is_on:
                    recorded |= result_fields(result)
                    _emit_limits(session, guest, call, result, seconds)
                return result

    if live is None:
        return await run()
    running = asyncio.create_task(run())
    running.add_done_callback(lambda _: live.end())
    try:
        await live.deliver()
        return await running
    finally:
        running.cancel()  # if the callback raised, the code stops too


def denial(reason: str, *, sandbox_id: str = "", scope: tuple[str, ...] = ()) -> Result:
    error = ErrorInfo(name="Denied", message=reason)
    return Result(status="denied", error=error, exit_code=None, sandbox_id=sandbox_id, scope=scope)


def _emit_limits(
    session: Session, guest: Guest, call: Call, result: Result, seconds: float
) -> None:
    audit_log, policy = session.audit_log, session.config.policy
    if result.status == "timeout":
        audit_log.emit_limit("timeout", seconds)
    # A guest that was ended for its memory says so with its end, since it may have been idle.
    if (result.status == "out_of_memory" or call.memory_ran_out) and not guest.ran_out_of_memory:
        audit_log.emit_limit("memory_mb", policy.memory_mb)
    if result.dropped_bytes:
        audit_log.emit_limit("max_output_bytes", policy.max_output_bytes)


async def _result(session: Session, guest: Guest, call: Call) -> Result:
    fields = call.outcome()
    fields["files"], copy_notes = await session.outputs.collect(
        guest, call.files.entries, session.audit_log
    )
    fields["notes"] += copy_notes + session.gateway.notes(fields["text"])
    if guest.lost:
        fields["state_lost"] = True
        session.told_of_loss(guest)
    if reason := session.loss_untold:
        session.loss_untold = None
        fields["state_lost"] = True
        fields["notes"].append(
            f"This call ran in a fresh sandbox. The one before ended because {reason}, "
            "and its variables and files are gone."
        )
    return Result(**fields, sandbox_id=session.id, scope=session.scope)
