"""Keeps one interpreter for each language alive between calls."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from agent_sandbox._protocol.frames import Kind
from agent_sandbox._protocol.messages import MAX_BLOB_BYTES, CallDisplay, CallEnded, RunCode
from agent_sandbox._protocol.stream import Stream

from ..change_detection import NewProcessDetector
from ..drivers import messages as driver_messages
from ..processes import Processes
from .driver_process import MAX_REPLY_BYTES, DriverProcess
from .languages import CHANGE_FOLDER, SET_VARIABLE
from .output import Output
from .reports import CANNOT_EXECUTE, Outcome, Reporter, shell_status, why_not_started
from .tools import Tools

_INTERRUPT_SECONDS = 2.0
_INTERRUPT_TRIES = 4
_OUR_STDERR = 2
_CHECK_THREADS_SECONDS = 2.0
_CHANGE_FOLDER_SECONDS = 5.0
_WARM_UP_SECONDS = 0.5
# The host leaves out a display whose type is this long, so nothing valid is cut.
_MAX_MIME_LENGTH = 256


class Interpreters:
    def __init__(self, processes: Processes, reporter: Reporter, tools: Tools) -> None:
        self._tools = tools
        self._processes = processes
        self._reporter = reporter
        self._drivers: dict[str, DriverProcess] = {}
        self._outputs: dict[str, Output] = {}
        self._unreported_losses: set[str] = set()
        """The languages that have lost their state since their last result."""
        self._loop = asyncio.get_running_loop()
        self._lock = asyncio.Lock()
        self._new_processes = NewProcessDetector()
        self._unchecked_language: str | None = None
        """The language whose call has ended and not yet been checked for leftover processes."""

    async def preload(self, modules: list[str]) -> str | None:
        """Returns what went wrong, if anything did."""
        python = await self._ready_driver("python", _OUR_STDERR)
        python.send(driver_messages.Preload(modules))
        reply = await python.reply
        if reply is None:
            return "the interpreter died, perhaps for lack of memory"
        return reply["message"] if reply["type"] == "problem" else None

    def configure(self, environment: dict[str, str]) -> None:
        python = self._drivers["python"]
        if any(name.startswith(("PYTHON", "LD_")) for name in environment):
            # These are read only at start-up, so the next call must start a new interpreter.
            del self._drivers["python"]
            python.process.signal(signal.SIGKILL)
        else:
            python.send(driver_messages.Configure(environment))

    async def wait_for_python(self) -> None:
        await self._ready_driver("python", _OUR_STDERR)

    async def reconfigure(self, environment: dict[str, str]) -> None:
        """This does not wait for the drivers' replies, because their next requests do."""
        async with self._lock:
            if "python" in self._drivers:
                python = await self._ready_driver("python", _OUR_STDERR)
                python.send(driver_messages.Reconfigure(environment))
            for language, driver in self._drivers.items():
                if language != "python":
                    driver.pending_variables |= environment

    def provide(self, environment: dict[str, str]) -> None:
        """Note new variables and tools. An interpreter may be busy, so each gets them later."""
        for driver in self._drivers.values():
            driver.pending_variables |= environment
            driver.has_current_tools = False

    async def warm_up(self) -> None:
        """An interpreter that is busy is left alone."""
        python = self._drivers.get("python")
        if python is not None and python.reply.done() and not self._lock.locked():
            python.send(driver_messages.WarmUp())
            await python.wait_for_reply(seconds=_WARM_UP_SECONDS)
        self._new_processes.warm_up()

    def idle_pids(self) -> set[int]:
        """The process ids of the interpreters that are waiting for a request."""
        return {driver.process.pid for driver in self._drivers.values() if driver.reply.done()}

    async def has_working_threads(self) -> bool:
        """An interpreter that is busy, or slow to answer, counts as having one."""
        python = self._drivers.get("python")
        if python is None or not python.alive:
            return False
        if self._lock.locked() or not python.reply.done():
            return True
        python.send(driver_messages.CheckThreads())
        answer = python.reply
        await python.wait_for_reply(seconds=_CHECK_THREADS_SECONDS)
        if not answer.done():
            return True
        reply = answer.result()
        return reply is not None and reply["type"] == "threads" and reply["are_working"]

    @asynccontextmanager
    async def outside_of(self, top: str) -> AsyncIterator[None]:
        """Have the interpreters leave a folder while it is mounted anew, and enter it again.

        Otherwise relative paths would still lead to the earlier files.
        """
        folders = {}
        for language, driver in self._drivers.items():
            with suppress(OSError):
                folder = os.readlink(f"/proc/{driver.process.pid}/cwd")
                if f"{folder}/".startswith(f"{top}/"):
                    folders[language] = folder
        try:
            for language in folders:
                await self._change_folder(language, "/")
            yield
        finally:
            for language, folder in folders.items():
                while not os.path.isdir(folder):
                    folder = os.path.dirname(folder)
                await self._change_folder(language, folder)

    async def run(self, stream: Stream, request: RunCode) -> None:
        language = request.language
        transcript = self._reporter.transcripts.begin()
        async with self._lock:
            # This call may have begun before the check that the last one scheduled.
            self._detach_leftover_processes()
            setups = self._setups_of(language)
            lacks_setup = request.needs_setup and not setups
            if lacks_setup or request.setup_id in setups:
                stream.write_reply(request, CallEnded(exit_code=0, lacks_setup=lacks_setup))
                return
            if language not in self._outputs:
                self._outputs[language] = Output()
            output = self._outputs[language]
            try:
                with output.sent_to(stream, transcript):
                    outcome = await self._start_and_run(stream, request, output)
                self._remove_if_dead(language)
                if request.setup_id is not None:
                    if outcome.exit_code == 0:
                        self._setups_of(language).add(request.setup_id)
                    # The call that follows reports any lost state, and the files.
                    self._reporter.report(stream, request, outcome, transcript, lists_files=False)
                    return
                state_lost = language in self._unreported_losses
                self._unreported_losses.discard(language)
                self._reporter.report(stream, request, outcome, transcript, state_lost=state_lost)
            finally:
                # The report is sent first, so that the caller does not wait for the check.
                self._unchecked_language = language
                self._loop.call_soon(self._detach_leftover_processes)

    def _setups_of(self, language: str) -> set[str]:
        driver = self._drivers.get(language)
        return driver.setups if driver is not None and driver.alive else set()

    async def _change_folder(self, language: str, folder: str) -> None:
        """An interpreter that is busy stays where it is."""
        driver = self._drivers.get(language)
        if driver is not None and driver.reply.done():
            code = CHANGE_FOLDER[language](folder).encode(errors="replace")
            driver.send(driver_messages.Run(os.devnull, os.devnull, code))
            await driver.wait_for_reply(seconds=_CHANGE_FOLDER_SECONDS)

    async def _start_and_run(self, stream: Stream, request: RunCode, output: Output) -> Outcome:
        try:
            driver = await self._ready_driver(request.language, output.stderr.write_end)
        except OSError as error:
            stream.write(Kind.STDERR, why_not_started(error))
            return Outcome(exit_code=CANNOT_EXECUTE)
        await self._catch_up(driver, request.language)
        return await self._run(driver, stream, request, output)

    async def _catch_up(self, driver: DriverProcess, language: str) -> None:
        """Give a waiting interpreter the variables and the tools that it lacks."""
        if variables := driver.pending_variables:
            driver.pending_variables = {}
            driver.send(_request_to_set(variables, language))
            await asyncio.wait([driver.reply])
        if language == "python" and self._tools.folder and not driver.has_current_tools:
            driver.has_current_tools = True
            driver.send(driver_messages.LoadTools(self._tools.folder))
            await asyncio.wait([driver.reply])

    def _detach_leftover_processes(self) -> None:
        """A process that outlives its call keeps that call's pipes and mark. We take new ones."""
        language = self._unchecked_language
        self._unchecked_language = None
        if language is not None and self._new_processes.any_new():
            self._outputs.pop(language).close()
            if language in self._drivers:
                self._drivers[language].renew_mark()

    async def _ready_driver(self, language: str, stderr: int) -> DriverProcess:
        self._remove_if_dead(language)
        if language not in self._drivers:
            self._drivers[language] = DriverProcess(self._processes, language, stderr)
        driver = self._drivers[language]
        while not driver.reply.done():
            await asyncio.wait([driver.reply])
        return driver

    def _remove_if_dead(self, language: str) -> None:
        driver = self._drivers.get(language)
        if driver is not None and not driver.alive:
            del self._drivers[language]
            if not driver.saved_its_state:
                self._unreported_losses.add(language)

    async def _run(
        self, driver: DriverProcess, stream: Stream, request: RunCode, output: Output
    ) -> Outcome:
        def send_display(mime: str, data: bytes) -> None:
            if len(data) <= MAX_BLOB_BYTES and stream.backlog_bytes < MAX_REPLY_BYTES:
                stream.write(Kind.BLOB, data)
                stream.write_message(CallDisplay(mime=mime[:_MAX_MIME_LENGTH]))

        code = request.code.encode(errors="replace")
        driver.send(driver_messages.Run(output.stdout.path, output.stderr.path, code), send_display)
        try:
            with self._tools.in_call(request.tools, driver.mark) as tools:
                if tools is None:
                    await driver.wait_for_reply(seconds=request.timeout)
                else:
                    await tools.wait(driver.reply, request.timeout)
        finally:
            # The code is also stopped if the host has cancelled the call.
            timed_out = not driver.reply.done()
            if timed_out:
                try:
                    await self._interrupt(driver)
                except asyncio.CancelledError:
                    # A call is cancelled at most once, so the second try runs to its end.
                    await self._interrupt(driver)
                    raise
        return _outcome_of(driver, timed_out=timed_out)

    async def _interrupt(self, driver: DriverProcess) -> None:
        """Stop the code but keep its variables. If it cannot be interrupted, kill it."""
        process = driver.process
        mark = driver.mark
        for _ in range(_INTERRUPT_TRIES):
            driver.interrupt()
            await self._processes.kill_marked(mark, except_pid=process.pid)
            await driver.wait_for_reply(seconds=_INTERRUPT_SECONDS / _INTERRUPT_TRIES)
            if driver.reply.done():
                break
        else:
            process.signal(signal.SIGKILL)
            await asyncio.wait([process.exited])
        await self._processes.kill_marked(mark, except_pid=process.pid)


def _outcome_of(driver: DriverProcess, *, timed_out: bool) -> Outcome:
    reply = driver.reply.result()
    if reply is None:
        code = driver.process.exited.result()
        died = code < 0 or not driver.exits_by_design
        return Outcome(exit_code=shell_status(code), timed_out=timed_out, died=died)
    if reply["type"] != "result":
        return Outcome(exit_code=1, timed_out=timed_out)
    return Outcome(
        exit_code=reply["exit_code"],
        value=reply.get("value"),
        error=reply.get("error"),
        timed_out=timed_out,
    )


def _request_to_set(variables: dict[str, str], language: str) -> driver_messages.Request:
    if language == "python":
        return driver_messages.Reconfigure(variables)
    code = "".join(SET_VARIABLE[language](name, value) for name, value in variables.items())
    return driver_messages.Run(os.devnull, os.devnull, os.fsencode(code))
