"""Serves the host. Each stream that it opens starts with a request, whose type picks a handler."""

import asyncio
import errno
import gc
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from agent_sandbox._protocol import messages
from agent_sandbox._protocol.channel import GuestChannel
from agent_sandbox._protocol.messages import Configured, Done, Failure, GuestSettings, ToGuest
from agent_sandbox._protocol.splice import splice
from agent_sandbox._protocol.stream import ChannelBroken, Stream, StreamClosed

from . import installers, system
from .calls.commands import Commands
from .calls.interpreters import Interpreters
from .calls.languages import LANGUAGES
from .calls.reports import Reporter
from .calls.tools import Tools
from .calls.transcripts import Transcripts
from .confinement import programs
from .confinement.seccomp import forbid_user_namespaces
from .files import archives, operations, trees, workspace
from .files.inputs import Inputs
from .files.volumes import Volumes
from .host_link import HostLink
from .layout import HAS_ROOT, PRIVILEGED
from .network import Network
from .processes import Processes, are_the_only_threads, has_other_processes

RequestT = TypeVar("RequestT", bound=messages.Request[Any])
Handler = Callable[[Stream, RequestT], Awaitable[None]]
_MAX_PROBLEM_LENGTH = 4096
# A warm guest gets these before any sandbox has taken it. None of them runs the code's processes.
_SENT_WHILE_WARM = (messages.Configure, messages.CheckIdle, messages.RelieveMemory)


class Server:
    def __init__(self, channel: GuestChannel, *, own_kernel: bool) -> None:
        self._own_kernel = own_kernel
        self._loop = asyncio.get_running_loop()
        self._noexec_is_partial = False
        if PRIVILEGED and not own_kernel:
            forbid_user_namespaces()
        self._network = Network(channel)
        self._processes = Processes(forks_slowly=PRIVILEGED and not own_kernel)
        self._processes.environment |= installers.ENVIRONMENT
        if HAS_ROOT:
            from .root import Sudo

            self._sudo = Sudo(self._processes)
        self._reporter = Reporter(self._processes)
        self._tools = Tools()
        self._interpreters = Interpreters(self._processes, self._reporter, self._tools)
        self._commands = Commands(self._processes, self._reporter, self._tools)
        self._volumes = Volumes(are_drives=own_kernel)
        self._inputs = Inputs(self._volumes, self._interpreters)
        self._tasks: set[asyncio.Task[None]] = set()
        self._handlers: dict[type[ToGuest], Handler[Any]] = {}
        self._add_handlers()

    def accept(self, stream: Stream) -> None:
        task = self._loop.create_task(self._serve(stream))
        stream.on_peer_close = task.cancel
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: stream.close())

    async def preload(self, modules: list[str]) -> str | None:
        """Returns what went wrong, if anything did."""
        problem = await self._interpreters.preload(modules)
        gc.collect()
        gc.freeze()  # A collection would copy every page that the clones could share.
        return problem and problem[:_MAX_PROBLEM_LENGTH]

    def kill_largest(self) -> None:
        self._processes.kill_largest()

    def _add_handlers(self) -> None:
        def add(request_type: type[RequestT], handler: Handler[RequestT]) -> None:
            self._handlers[request_type] = handler

        add(messages.Ping, _ping)
        add(messages.Preload, self._preload)
        add(messages.WarmUpInterpreter, self._warm_up_interpreter)
        add(messages.Configure, self._configure)
        add(messages.Reconfigure, self._reconfigure)
        add(messages.Provide, self._provide)
        add(messages.ServeTools, self._tools.serve)
        add(messages.CheckIdle, self._check_idle)
        add(messages.CheckJobs, self._check_jobs)
        add(messages.RelieveMemory, self._relieve_memory)
        if self._own_kernel:
            from . import balloon

            add(messages.CheckMemory, balloon.check)
            add(messages.AwaitBalloon, balloon.wait)
        add(messages.RunCode, self._interpreters.run)
        add(messages.Exec, self._commands.exec)
        add(messages.ReportOutputsAgain, self._reporter.report_outputs_again)
        add(messages.Spawn, self._commands.spawn)
        add(messages.ListProcesses, self._commands.list_processes)
        add(messages.Attach, self._commands.attach)
        add(messages.Kill, self._commands.kill)
        add(messages.Connect, _connect)
        add(messages.ReadFile, operations.read)
        add(messages.WriteFile, self._write)
        add(messages.ListFolder, operations.list_folder)
        add(messages.Stat, operations.status_of)
        add(messages.Move, operations.move)
        add(messages.UnpackTree, trees.unpack)
        add(messages.Remove, operations.remove)
        add(messages.UnpackWorkspace, workspace.unpack)
        add(messages.PackChanges, workspace.pack_changes)
        add(messages.MarkApplied, workspace.mark_applied)
        add(messages.PackFiles, archives.pack)
        add(messages.UnpackFiles, self._unpack)
        add(messages.ListVolumes, self._inputs.list_volumes)
        add(messages.MountVolume, self._inputs.mount_volume)
        add(messages.AddInputFile, self._inputs.add_file)
        add(messages.AddInputFolder, self._inputs.add_folder)
        add(messages.PublishInputs, self._inputs.publish)

    async def _serve(self, stream: Stream) -> None:
        with stream, suppress(StreamClosed, ChannelBroken):
            try:
                request = await stream.receive_message(ToGuest)
                if not isinstance(request, _SENT_WHILE_WARM):
                    self._processes.harden_limit()
                await self._handlers[type(request)](stream, request)
            except (StreamClosed, ChannelBroken):
                raise
            except OSError as error:
                stream.write_message(_failure(error.errno, str(error)))
            except Exception:
                stream.write_message(_failure(errno.EIO, traceback.format_exc()))
            await stream.drain()

    async def _preload(self, stream: Stream, request: messages.Preload) -> None:
        problem = await self.preload(request.modules)
        stream.write_reply(request, messages.Preloaded(problem=problem))

    async def _warm_up_interpreter(
        self, stream: Stream, request: messages.WarmUpInterpreter
    ) -> None:
        # A thread of the code's could keep the interpreter from ever answering.
        if are_the_only_threads(self._interpreters.idle_pids()):
            await self._interpreters.warm_up()
        stream.write_reply(request, Done())

    async def _configure(self, stream: Stream, request: messages.Configure) -> None:
        changed_variables = {}
        if request.has_workspace:
            home = workspace.home_outside(self._processes.environment["PATH"])
            changed_variables = self._set_variables(home)
        if request.uses_apt:
            changed_variables |= self._set_variables(installers.configure_apt())
        changed_variables |= self._apply_settings(request.settings)
        if request.inputs is not None:
            await self._volumes.mount(request.inputs)
        # gVisor cannot raise a hard limit for the interpreter, as the next request may need.
        is_soft = request.is_ahead and not self._own_kernel
        self._processes.limit(request.max_processes, is_soft=is_soft)
        if request.allow_programs is not None:
            self._restrict_programs(request.allow_programs)
        self._reporter.transcripts = Transcripts(request.transcript_bytes)
        self._interpreters.configure(changed_variables)
        if request.is_ahead:
            await self._interpreters.wait_for_python()
        stream.write_reply(request, Configured(noexec_is_partial=self._noexec_is_partial))

    async def _reconfigure(self, stream: Stream, request: messages.Reconfigure) -> None:
        changed_variables = self._apply_settings(request.settings)
        self._reporter.forget_reports()
        await self._interpreters.reconfigure(changed_variables)
        stream.write_reply(request, Configured(noexec_is_partial=self._noexec_is_partial))

    def _apply_settings(self, settings: GuestSettings) -> dict[str, str]:
        """Returns the environment variables that have changed."""
        if self._own_kernel:
            system.set_clock_and_reseed(settings.time, bytes.fromhex(settings.entropy))
        wanted = settings.env
        if settings.network is not None:
            wanted = self._network.configure(settings.network) | wanted
        return self._set_variables(wanted)

    async def _provide(self, stream: Stream, request: messages.Provide) -> None:
        if request.tools or self._tools.folder is not None:
            await self._tools.define(request.tools)
        self._interpreters.provide(self._set_variables(request.env))
        stream.write_reply(request, Done())

    def _set_variables(self, wanted: dict[str, str]) -> dict[str, str]:
        """Returns those that have changed."""
        environment = self._processes.environment
        if self._tools.folder is not None:
            folders = (environment | wanted).get("PYTHONPATH", "").split(":")
            folders = [folder for folder in folders if folder not in ("", self._tools.folder)]
            wanted = wanted | {"PYTHONPATH": ":".join([*folders, self._tools.folder])}
        changed = {name: value for name, value in wanted.items() if environment.get(name) != value}
        environment |= changed
        return changed

    def _restrict_programs(self, allowed: list[str]) -> None:
        interpreters = [LANGUAGES[name].argv[0] for name in ("python", "bash")]
        self._processes.hidden_interpreters = programs.restrict(allowed, interpreters)
        self._volumes.forbids_programs = True
        self._noexec_is_partial = programs.noexec_files_can_be_mapped()

    async def _write(self, stream: Stream, request: messages.WriteFile) -> None:
        await operations.write(stream, request)
        if request.is_delivered:
            self._reporter.ignore_output(request.path)

    async def _unpack(self, stream: Stream, request: messages.UnpackFiles) -> None:
        await archives.unpack(stream, request)
        self._reporter.ignore_existing_outputs()

    async def _check_idle(self, stream: Stream, request: messages.CheckIdle) -> None:
        is_idle = are_the_only_threads(self._interpreters.idle_pids())
        stream.write_reply(request, messages.IdleStatus(is_idle=is_idle))

    async def _check_jobs(self, stream: Stream, request: messages.CheckJobs) -> None:
        has_jobs = has_other_processes(self._interpreters.idle_pids())
        has_jobs = has_jobs or await self._interpreters.has_working_threads()
        stream.write_reply(request, messages.JobStatus(has_jobs=has_jobs))

    async def _relieve_memory(self, stream: Stream, request: messages.RelieveMemory) -> None:
        self._processes.kill_largest()
        stream.write_reply(request, Done())


async def _ping(stream: Stream, request: messages.Ping) -> None:
    stream.write_reply(request, Done())


async def _connect(stream: Stream, request: messages.Connect) -> None:
    try:
        reader, writer = await asyncio.open_connection("127.0.0.1", request.port)
    except OSError:
        reader, writer = await asyncio.open_connection("::1", request.port)
    stream.on_peer_close = None  # What the host sent before it closed must still arrive.
    stream.write_reply(request, Done())
    await splice(stream, reader, writer)


def _failure(number: int | None, problem: str) -> Failure:
    """Stay within the message's bounds, because the host ends a guest that exceeds them."""
    if number is None or not 0 < number <= messages.MAX_ERRNO:
        number = errno.EIO
    return Failure(errno=number, problem=problem[-_MAX_PROBLEM_LENGTH:])


async def serve(
    link: HostLink,
    *,
    own_kernel: bool,
    prepare: Callable[[Server], Awaitable[None]] | None = None,
) -> None:
    """`prepare` runs before the host is heard."""
    broken = asyncio.Event()
    channel = GuestChannel(link)
    server = Server(channel, own_kernel=own_kernel)
    if prepare is not None:
        await prepare(server)
    channel.on_stream = server.accept
    channel.on_broken = lambda _: broken.set()
    channel.listen()
    await broken.wait()
