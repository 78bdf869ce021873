"""`run_code` and `exec`, from the application's arguments to the Result."""

import asyncio
import json
import shlex
from collections.abc import Coroutine, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from agent_sandbox._audit.events import request_fields, result_fields
from agent_sandbox._client.calls import Call, Pipes
from agent_sandbox._client.capture import LiveOutput, OnOutput
from agent_sandbox._client.guest import Guest
from agent_sandbox._config import arguments
from agent_sandbox._config.source import language_named, plain_code
from agent_sandbox._errors import DeniedError, InvalidArgumentError
from agent_sandbox._gate import READ, GateRequest
from agent_sandbox._protocol.messages import Command, Exec, RunCode
from agent_sandbox._result import ErrorInfo, Result
from agent_sandbox._sandbox import advice, preparing
from agent_sandbox._sandbox.provisions import Provisions
from agent_sandbox._sandbox.session import Session


async def run_code(
    session: Session,
    code: str,
    language: str,
    *,
    timeout: float | None = None,
    on_output: OnOutput | None = None,
    pipes: Pipes | None = None,
    provisions: Provisions | None = None,
) -> Result:
    languages = session.config.image.languages
    code = arguments.of_type("code", code, str)
    code, language = plain_code(code, language_named(language, languages), languages)
    seconds = arguments.seconds(timeout, session.config.policy.timeout)
    request = RunCode(language=language, code=code, timeout=seconds)
    gate_request = GateRequest("code", code=code, language=language, scope=session.scope)
    execution = _Execution(session, provisions, pipes)
    return await execution.call(request, gate_request, on_output)


async def exec_command(
    session: Session,
    command: object,
    *,
    cwd: object = None,
    env: object = None,
    user: object = None,
    stdin: str | bytes | None = None,
    timeout: float | None = None,
    on_output: OnOutput | None = None,
    pipes: Pipes | None = None,
    provisions: Provisions | None = None,
) -> Result:
    checked = checked_command(session, command, cwd, env, user)
    content = b"" if stdin is None else arguments.content("stdin", stdin)
    seconds = arguments.seconds(timeout, session.config.policy.timeout)
    request = Exec(command=checked, timeout=seconds)
    gate_request = gate_request_for(session, "exec", checked, stdin)
    execution = _Execution(session, provisions, pipes, content)
    return await execution.call(request, gate_request, on_output)


async def run_builtin(
    session: Session,
    name: str,
    given: Mapping[str, object],
    gate_request: GateRequest,
    provisions: Provisions,
) -> Result:
    """Run one of the guest program's own commands. `gate_request` says what that amounts to."""
    command = Command(args=[name], cwd=None, env={}, is_builtin=True)
    request = Exec(command=command, timeout=provisions.policy.timeout)
    execution = _Execution(session, provisions, stdin=json.dumps(given).encode())
    return await execution.call(request, gate_request, None)


def checked_command(
    session: Session, command: object, cwd: object, env: object, user: object
) -> Command:
    if user not in (None, "agent", "root"):
        raise InvalidArgumentError(f'user must be "agent" or "root", not {user!r:.100}.')
    if user == "root" and not session.config.policy.allow_root:
        raise DeniedError('Denied: user="root" needs a policy with allow_root=True.')
    return Command(
        args=arguments.command(command),
        env=arguments.environment(env, session.config.policy),
        cwd=None if cwd is None else arguments.path_text("cwd", cwd),
        as_root=user == "root",
    )


def gate_request_for(
    session: Session, kind: str, command: Command, stdin: str | bytes | None = None
) -> GateRequest:
    code = command.args if isinstance(command.args, str) else shlex.join(command.args)
    if command.as_root:
        # The gate and the audit log then see the same as if the code had asked for root itself.
        code = f"sudo bash -c {shlex.quote(code)}"
    # The gate gets a copy, so that it cannot change what runs.
    env = dict(command.env) or None
    return GateRequest(kind, code, "bash", command.cwd, stdin, env, session.scope)


def denied_result(reason: str, *, sandbox_id: str = "", scope: tuple[str, ...] = ()) -> Result:
    error = ErrorInfo(name="Denied", message=reason)
    return Result(status="denied", error=error, exit_code=None, sandbox_id=sandbox_id, scope=scope)


async def start_and_set_up(session: Session, provisions: Provisions | None = None) -> None:
    with session.activity:
        await _Execution(session, provisions).prepare(await session.guest(), has_lock=False)


class _Execution:
    def __init__(
        self,
        session: Session,
        provisions: Provisions | None,
        pipes: Pipes | None = None,
        stdin: bytes | None = None,
    ) -> None:
        self._session = session
        self._provisions = provisions or Provisions.of(session.config)
        self._pipes = pipes
        self._stdin = stdin
        self._live: LiveOutput | None = None
        self._if_cut_short = ExitStack()

    async def call(
        self, request: RunCode | Exec, gate_request: GateRequest, on_output: OnOutput | None
    ) -> Result:
        session = self._session
        if on_output is not None:
            limit = session.config.policy.max_output_bytes
            self._live = LiveOutput(arguments.callback("on_output", on_output), limit)
        session.check_open()
        if gate_request.kind != READ and (
            refusal := await session.gatekeeper.refusal(gate_request)
        ):
            return denied_result(refusal, sandbox_id=session.id, scope=session.scope)
        work = self._run(request, gate_request)
        if self._live is None:
            return await work
        return await _run_with_live_output(work, self._live)

    async def prepare(self, guest: Guest, *, has_lock: bool) -> None:
        await preparing.provide(guest, self._provisions, self._session.config.env)
        if preparing.needs_setup(guest, self._provisions):
            async with nullcontext() if has_lock else self._session.interpreter_lock:
                await preparing.set_up(guest, self._provisions, partial(self._run_setup, guest))

    async def _run(self, request: RunCode | Exec, gate_request: GateRequest) -> Result:
        session = self._session
        has_lock = isinstance(request, RunCode)
        with session.activity:
            async with session.interpreter_lock if has_lock else nullcontext():
                guest = await session.guest()
                with self._if_cut_short:
                    await self.prepare(guest, has_lock=has_lock)
                    result = await self._run_audited(guest, request, gate_request)
                    self._if_cut_short.pop_all()
                return result

    async def _run_audited(
        self, guest: Guest, request: RunCode | Exec, gate_request: GateRequest
    ) -> Result:
        session = self._session
        audit_log = session.audit_log
        fields = request_fields(gate_request)
        async with audit_log.operation("call", timeout=request.timeout, **fields) as recorded:
            call, result = await self._send_after_setup(guest, request)
            result = await _complete_result(session, guest, call, result)
            if audit_log.is_on:
                recorded |= result_fields(result)
                _audit_limits(session, guest, call, result, request.timeout)
            return result

    async def _send_after_setup(self, guest: Guest, request: RunCode | Exec) -> tuple[Call, Result]:
        """Only the guest knows whether its interpreter has died since the setup ran."""
        await self._session.outputs.recover_unread_reports(guest)
        if self._provisions.setup and isinstance(request, RunCode) and request.language == "python":
            call = self._new_call()
            result = await self._send(guest, call, request.replace(needs_setup=True))
            if not call.lacks_setup:
                return call, result
            preparing.forget_setup(guest)
            await self.prepare(guest, has_lock=True)
        call = self._new_call()
        return call, await self._send(guest, call, request)

    def _new_call(self) -> Call:
        session = self._session
        return Call(session.config.policy, self._live, self._pipes, session.state_loss.next_call)

    async def _run_setup(self, guest: Guest, request: RunCode) -> Result:
        fields = {"kind": "setup", "language": request.language, "code": request.code}
        async with self._session.audit_log.operation("call", **fields) as recorded:
            result = await self._send(guest, Call(self._session.config.policy), request)
            recorded |= result_fields(result)
            return result

    async def _send(self, guest: Guest, call: Call, request: RunCode | Exec) -> Result:
        session = self._session
        stdin = self._stdin if isinstance(request, Exec) else None
        try:
            if not self._provisions.tools:
                await call.run(guest, request, stdin)
                return call.result(session.id, session.scope)
            # A program without tools does not pay for this import.
            from agent_sandbox._sandbox.tool_server import ToolServer

            server = ToolServer(session, self._provisions, call.clock)
            self._if_cut_short.callback(server.tell_next_call)
            await server.serve_during(
                guest, lambda tools: call.run(guest, request.replace(tools=tools), stdin)
            )
        except BaseException:
            session.outputs.note_unread_report(call.stream_id)
            raise
        result = call.result(session.id, session.scope)
        server.add_to(result)
        return result


async def _run_with_live_output(work: Coroutine[Any, Any, Result], live: LiveOutput) -> Result:
    running = asyncio.create_task(work)
    running.add_done_callback(lambda _: live.end())
    try:
        await live.deliver()
        return await running
    except asyncio.CancelledError:
        # Whoever holds the sandbox for this call must not let go of it while the call unwinds.
        running.cancel()
        await asyncio.wait([running])
        raise
    finally:
        # If the callback raised, the code stops too.
        running.cancel()


async def _complete_result(session: Session, guest: Guest, call: Call, result: Result) -> Result:
    """Deliver the call's output files, and add what only the sandbox knows."""
    files, copy_notes = await session.outputs.deliver(
        guest, call.changed_outputs, session.audit_log
    )
    result.files.extend(files)
    result.notes.extend(copy_notes)
    result.notes.extend(session.gateway.notes(result.text))
    result.notes.extend(await advice.notes_on(session, result, call.documents))
    result.notes.extend(dict.fromkeys(session.notices))
    session.notices.clear()
    if guest.lost:
        session.state_loss.mark_reported(guest)
    notice = session.state_loss.take_notice()
    if notice is not None:
        result.notes.append(notice)
    if guest.lost or notice is not None:
        return result.model_copy(update={"state_lost": True})
    return result


def _audit_limits(
    session: Session, guest: Guest, call: Call, result: Result, timeout: float
) -> None:
    policy = session.config.policy
    if result.status == "timeout":
        session.audit_log.emit_limit("timeout", timeout)
    # A guest that was ended for its memory says so with its end, since it may have been idle.
    if (result.status == "out_of_memory" or call.memory_ran_out) and not guest.ran_out_of_memory:
        session.audit_log.emit_limit("memory_mb", policy.memory_mb)
    if result.dropped_bytes:
        session.audit_log.emit_limit("max_output_bytes", policy.max_output_bytes)
