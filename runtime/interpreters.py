"""Keeps one interpreter for each language alive between calls."""

import asyncio
import json
import os
import shlex
import signal

from agent_sandbox._protocol.frames import Kind, Note
from agent_sandbox._protocol.stream import Stream

from .calls import Outcome, Reporter, shell_status, why_not_started
from .glances import ProcessGlance
from .languages import LONGEST_REPLY, Interpreter
from .output import Output
from .processes import Processes

_INTERRUPT_SECONDS = 2.0
_INTERRUPT_TRIES = 4


class Interpreters:
    def __init__(self, processes: Processes, reporter: Reporter) -> None:
        self._processes, self._reporter = processes, reporter
        self._running: dict[str, Interpreter] = {}
        self._loss_untold: set[str] = set()
        self._turn = asyncio.Lock()
        self._outputs: dict[str, Output] = {}
        self._pids = ProcessGlance()
        self._last_used: str | None = None
        """The language whose call has ended and not yet been checked for processes."""

    async def preload(self, modules: list[str]) -> Note:
        python = await self._ready("python", complaints=2)
        python.ask("preload", json.dumps(modules).encode())
        if (reply := await python.reply) is None:
            return {"problem": "the interpreter died, perhaps for lack of memory"}
        return reply

    def claim(self, environment: dict[str, str]) -> None:
        python = self._running["python"]
        if any(name.startswith(("PYTHON", "LD_")) for name in environment):
            self._running.pop("python").process.signal(signal.SIGKILL)  # read only at start-up
        else:
            python.ask("claim", json.dumps(environment).encode())

    async def wake(self, changed: dict[str, str]) -> None:
        """Their next request waits for this, so its answer need not be waited for here."""
        async with self._turn:
            exports = "".join(f"export {shlex.quote(f'{n}={v}')};" for n, v in changed.items())
            for name, verb, body in (
                ("python", "wake", json.dumps(changed)),
                ("bash", "run /dev/null /dev/null", exports),
            ):
                if body and name in self._running:
                    (await self._ready(name, complaints=2)).ask(verb, os.fsencode(body))

    def waiting(self) -> set[int]:
        """The process ids of those that have no request."""
        return {one.process.pid for one in self._running.values() if one.reply.done()}

    async def run(self, stream: Stream, request: Note) -> None:
        name = request["language"]
        transcript = self._reporter.transcripts.begin()
        async with self._turn:
            self._start_afresh_if_processes_are_left()  # if this call has overtaken that
            if (output := self._outputs.get(name)) is None:
                output = self._outputs[name] = Output()
            try:
                with output.sent_to(stream, transcript):
                    outcome = await self._start_and_run(request, stream, output)
                self._retire_if_dead(name)
                outcome.state_lost = name in self._loss_untold
                self._loss_untold.discard(name)
                self._reporter.report(stream, outcome, transcript)
            finally:
                # The report leaves first, so that the caller does not wait for this.
                self._last_used = name
                asyncio.get_running_loop().call_soon(self._start_afresh_if_processes_are_left)

    async def _start_and_run(self, request: Note, stream: Stream, output: Output) -> Outcome:
        try:
            interpreter = await self._ready(request["language"], output.stderr.write_end)
        except OSError as error:
            stream.write(Kind.STDERR, why_not_started(error))
            return Outcome(exit_code=126)
        return await self._run(interpreter, request, stream, output)

    def _start_afresh_if_processes_are_left(self) -> None:
        """A process that outlives its call keeps that call's pipes and mark to itself."""
        name, self._last_used = self._last_used, None
        if name is not None and self._pids.any_new():
            self._outputs.pop(name).close()
            if interpreter := self._running.get(name):
                interpreter.mark_anew()

    async def _ready(self, name: str, complaints: int) -> Interpreter:
        self._retire_if_dead(name)
        if name not in self._running:
            self._running[name] = Interpreter(self._processes, name, complaints)
        interpreter = self._running[name]
        if not interpreter.reply.done():
            await asyncio.wait([interpreter.reply])
        return interpreter

    def _retire_if_dead(self, name: str) -> None:
        interpreter = self._running.get(name)
        if interpreter is not None and not interpreter.alive:
            del self._running[name]
            if not interpreter.saved_its_state:
                self._loss_untold.add(name)

    async def _run(
        self, interpreter: Interpreter, request: Note, stream: Stream, output: Output
    ) -> Outcome:
        def send_display(mime: str, data: bytes) -> None:
            if stream.backlog_bytes < LONGEST_REPLY:
                stream.write(Kind.BLOB, data)
                stream.write_note({"display": mime})

        verb = f"run {output.stdout.path} {output.stderr.path}"
        interpreter.ask(verb, request["code"].encode(errors="replace"), send_display)
        try:
            await interpreter.answered(within=request["timeout"])
        finally:
            if timed_out := not interpreter.reply.done():  # or the caller gave up
                try:
                    await self._interrupt(interpreter)
                except asyncio.CancelledError:  # the caller gave up meanwhile, which it does once
                    await self._interrupt(interpreter)
                    raise
        if (reply := interpreter.reply.result()) is None:
            code = interpreter.process.exited.result()
            died = code < 0 or not interpreter.exits_by_design
            return Outcome(shell_status(code), timed_out=timed_out, died=died)
        error = reply.get("error")
        return Outcome(
            exit_code=int(reply.get("exit_code", 1)),
            value=reply.get("value"),
            error={key: error.get(key) for key in ("name", "message", "traceback")}
            if isinstance(error, dict)
            else None,
            timed_out=timed_out,
        )

    async def _interrupt(self, interpreter: Interpreter) -> None:
        """Stop the code but keep its variables, if it lets itself be interrupted."""
        process, mark = interpreter.process, interpreter.mark
        for _ in range(_INTERRUPT_TRIES):
            interpreter.interrupt()
            await self._processes.kill_marked(mark, spare=process.pid)
            await interpreter.answered(within=_INTERRUPT_SECONDS / _INTERRUPT_TRIES)
            if interpreter.reply.done():
                break
        else:
            process.signal(signal.SIGKILL)
            await asyncio.wait([process.exited])
        await self._processes.kill_marked(mark, spare=process.pid)
