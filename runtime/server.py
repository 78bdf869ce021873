"""Serves the host: each stream that it opens is one request, named by `op` in its first note."""

import asyncio
import errno
import gc
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress

from agent_sandbox._protocol.channel import GuestChannel
from agent_sandbox._protocol.frames import Note
from agent_sandbox._protocol.splice import splice
from agent_sandbox._protocol.stream import ChannelBroken, Stream, StreamClosed

from . import archives, files, inputs, programs, system
from .calls import Reporter
from .commands import Commands
from .interpreters import Interpreters
from .languages import LANGUAGES
from .layout import PRIVILEGED
from .links import Link
from .namespaces import forbid_user_namespaces
from .network import PIP_ENVIRONMENT, Network
from .processes import Processes, are_the_only_threads
from .transcripts import Transcripts

Handler = Callable[[Stream, Note], Awaitable[None]]


class Server:
    def __init__(self, channel: GuestChannel, *, own_kernel: bool) -> None:
        self._own_kernel = own_kernel
        self._loop = asyncio.get_running_loop()
        self._disk_mb = 0
        self._noexec_is_partial = False
        if PRIVILEGED and not own_kernel:
            forbid_user_namespaces()
        self._network = Network(channel)
        self._processes = Processes()
        self._processes.environment |= PIP_ENVIRONMENT
        self._reporter = Reporter(self._processes)
        self._interpreters = Interpreters(self._processes, self._reporter)
        commands = Commands(self._processes, self._reporter)
        self._tasks: set[asyncio.Task[None]] = set()
        self._handlers: dict[str, Handler] = {
            "ping": _ping,
            "preload": self._preload,
            "rehearse": self._rehearse,
            "claim": self._claim,
            "wake": self._wake,
            "pack": archives.pack,
            "unpack": self._unpack,
            "is_still": self._is_still,
            "relieve_memory": self._relieve_memory,
            "run_code": self._interpreters.run,
            "exec": commands.exec,
            "spawn": commands.spawn,
            "kill": commands.kill,
            "connect": _connect,
            "read": files.read,
            "write": files.write,
            "list": files.list_folder,
            "make_folder": files.make_folder,
            "remove": files.remove,
            "receive_input": inputs.receive,
            "publish_inputs": inputs.publish,
        }

    def accept(self, stream: Stream) -> None:
        task = self._loop.create_task(self._serve(stream))
        stream.on_peer_close = task.cancel
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: stream.close())

    async def _serve(self, stream: Stream) -> None:
        with stream, suppress(StreamClosed, ChannelBroken):
            try:
                request = await stream.receive_note()
                await self._handlers[request["op"]](stream, request)
            except (StreamClosed, ChannelBroken):
                raise
            except OSError as error:
                stream.write_note({"errno": error.errno or errno.EIO, "problem": str(error)})
            except Exception:
                stream.write_note({"errno": errno.EIO, "problem": traceback.format_exc()[-4096:]})
            await stream.drain()

    async def _preload(self, stream: Stream, request: Note) -> None:
        """Get ready to be the snapshot that every sandbox of this shape starts from."""
        self._set_disk_size(request["disk_mb"])
        reply = await self._interpreters.preload(request["modules"])
        gc.collect()
        gc.freeze()  # a collection would copy every page that the clones could share
        stream.write_note(reply)

    async def _rehearse(self, stream: Stream, request: Note) -> None:
        self._interpreters.claim({})
        stream.write_note({})

    async def _claim(self, stream: Stream, request: Note) -> None:
        """Turn a clone of that snapshot into one particular sandbox."""
        environment = self._settle_in(request)
        self._set_disk_size(request["disk_mb"])
        if volume := request["volume"]:
            await system.mount_inputs(volume["device"], volume["size"])
        self._processes.limit(request["max_processes"])
        if (allowed := request["allow_programs"]) is not None:
            interpreters = [LANGUAGES[name].argv[0] for name in ("python", "bash")]
            self._processes.hidden_interpreters = programs.restrict(allowed, interpreters)
            self._noexec_is_partial = programs.can_still_be_mapped()
        self._reporter.transcripts = Transcripts(request["transcript_bytes"])
        self._interpreters.claim(environment)
        stream.write_note({"noexec_is_partial": self._noexec_is_partial})

    async def _wake(self, stream: Stream, request: Note) -> None:
        """Go on as a fork, or after a load or a suspension."""
        await self._interpreters.wake(self._settle_in(request))
        stream.write_note({"noexec_is_partial": self._noexec_is_partial})

    def _settle_in(self, request: Note) -> dict[str, str]:
        """Returns the variables that have changed."""
        if self._own_kernel:
            system.refresh(request["time"], bytes.fromhex(request["entropy"]))
        wanted = request["env"]
        if request["network"]:
            wanted = self._network.configure(request["network"]) | wanted
        environment = self._processes.environment
        changed = {name: value for name, value in wanted.items() if environment.get(name) != value}
        environment |= changed
        return changed

    async def _unpack(self, stream: Stream, request: Note) -> None:
        await archives.unpack(stream, request)
        self._reporter.overlook_outputs()

    def _set_disk_size(self, disk_mb: int) -> None:
        """gVisor cannot resize a tmpfs, so another size than the snapshot's is a fresh mount."""
        if disk_mb != self._disk_mb:
            self._disk_mb = disk_mb
            system.mount_writable(disk_mb)
            self._reporter.watch_new_mount()

    async def _is_still(self, stream: Stream, request: Note) -> None:
        """Whether all that runs here is waiting for the host."""
        stream.write_note({"still": are_the_only_threads(self._interpreters.waiting())})

    async def _relieve_memory(self, stream: Stream, request: Note) -> None:
        self._processes.kill_largest()
        stream.write_note({})


async def _ping(stream: Stream, request: Note) -> None:
    stream.write_note({})


async def _connect(stream: Stream, request: Note) -> None:
    try:
        reader, writer = await asyncio.open_connection("127.0.0.1", request["port"])
    except OSError:
        reader, writer = await asyncio.open_connection("::1", request["port"])
    stream.on_peer_close = None  # what the host sent before it closed must still arrive
    stream.write_note({})
    await splice(stream, reader, writer)


async def serve(link: Link, *, own_kernel: bool) -> None:
    gone = asyncio.Event()
    channel = GuestChannel(link)
    channel.on_stream = Server(channel, own_kernel=own_kernel).accept
    channel.on_broken = lambda _: gone.set()
    channel.listen()
    await gone.wait()
