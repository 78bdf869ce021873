"""The owner's side of the supervisor."""

import asyncio
import atexit
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from agent_sandbox import _settings
from agent_sandbox._bridge import after_fork, first_of
from agent_sandbox._cache.cache import section, writing_cache
from agent_sandbox._provision.tools import SYSTEM_PATH

_MESSAGE_BYTES = 65536
# Started as a package of its own, so that it imports nothing else of this library.
_START = (
    f"import sys; sys.path.append({str(Path(__file__).parent.parent)!r}); "
    "from _supervisor.main import main; main()"
)


@dataclass(frozen=True)
class Exit:
    exit_code: int | None = None
    log: str = "the process that watches over it was killed"
    out_of_memory: bool = False


class Ward:
    """A process that the supervisor runs. It and its descendants never outlive this process."""

    def __init__(self, events: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        self._events = events
        self._pid: int | None = None
        self._obeyed: asyncio.Future[None] = self._loop.create_future()
        self.exited: asyncio.Future[Exit] = self._loop.create_future()
        self.on_memory_pressure: Callable[[], object] = lambda: None
        events.setblocking(False)
        self._loop.add_reader(events.fileno(), self._read)

    async def limit(self, kind: Literal["kernel", "processes"], **limits: object) -> bool:
        """Have the limits held from now on. False if the process has ended instead.

        The guest is a kernel in user space, or processes of the host's; see `limits.KINDS`.
        """
        await self._order(kind=kind, limits=limits)
        return not self.exited.done()

    async def signal(self, number: int) -> None:
        await self._order(signal=number)

    def set_frozen(self, frozen: bool) -> None:
        """Stop or continue the kernel whose limits are held."""
        with suppress(OSError):
            self._events.send(json.dumps({"frozen": frozen}).encode())

    async def _order(self, **order: object) -> None:
        """One at a time."""
        self._obeyed = self._loop.create_future()
        with suppress(OSError):
            self._events.send(json.dumps(order).encode())
        await first_of(self._obeyed, self.exited)

    def kill(self) -> None:
        with suppress(OSError):
            self._events.shutdown(socket.SHUT_WR)

    async def wait(self) -> Exit:
        return await asyncio.shield(self.exited)

    def _read(self) -> None:
        try:
            event = json.loads(self._events.recv(_MESSAGE_BYTES) or b"{}")
        except (BlockingIOError, ConnectionResetError):
            return  # after a reset, what was sent before it is still there to read
        if "relieve" in event:
            self.on_memory_pressure()
        elif "obeyed" in event:
            self._obeyed.set_result(None)
        elif "started" in event:
            self._pid = event["started"]
        else:
            if not event and self._pid is not None:
                _end_orphan(self._pid)
            self._loop.remove_reader(self._events.fileno())
            self._events.close()
            self.exited.set_result(Exit(**event))


def _end_orphan(root: int) -> None:
    """Its supervisor is dead. A paused guest would never see that its channel has closed."""
    from agent_sandbox._supervisor import procfs

    for pid in procfs.family(root):
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)


class Supervisor:
    def __init__(self) -> None:
        self.folder, self._folder_lock = _claim_run_folder()
        self._start()

    def revive(self) -> None:
        """The folder stays, as it holds sandboxes' inputs and those that are suspended."""
        if self._process.poll() is not None:
            self._control.close()
            self._start()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _START, str(os.getpid()), str(self.folder)],
                cwd="/",
                env={"PATH": SYSTEM_PATH, **_loader_settings()},
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C at the terminal is for the owner to handle
            )

    def new_folder(self) -> Path:
        """A private folder that goes when the owner does, if not before."""
        with writing_cache():
            return Path(tempfile.mkdtemp(prefix="", dir=self.folder))

    def spawn(
        self,
        argv: Sequence[str | Path],
        cwd: Path,
        *,
        stdin: socket.socket | None = None,
        visible_cpus: int | None = None,
        without_network: bool = False,
        dies_with_supervisor: bool = False,
    ) -> Ward:
        """`without_network` puts it in an empty network namespace, which needs root."""
        request = {
            "argv": list(map(str, argv)),
            "cwd": str(cwd),
            "visible_cpus": visible_cpus,
            "without_network": without_network,
            "dies_with_supervisor": dies_with_supervisor,
        }
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, suppress(ConnectionError):  # a dead supervisor shows as the ward's exit
            fds = [theirs.fileno(), *([stdin.fileno()] if stdin else [])]
            socket.send_fds(self._control, [json.dumps(request).encode()], fds)
        return Ward(ours)

    def stop(self) -> None:
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=10)
        self.disown()

    def disown(self) -> None:
        self._process.returncode = self._process.returncode or 0
        self._control.close()
        os.close(self._folder_lock)


_supervisors: dict[Path, Supervisor] = {}
_exiting = False


def supervisor() -> Supervisor:
    """The supervisor of the current cache. Call it on the core loop."""
    home = _settings.home()
    if home in _supervisors and not _supervisors[home].folder.is_dir():
        _supervisors.pop(home).stop()
    if home not in _supervisors:
        _supervisors[home] = Supervisor()
    _supervisors[home].revive()
    return _supervisors[home]


def new_private_folder() -> Path:
    """A folder that goes when this process does, if not before. Call it on the core loop."""
    return supervisor().new_folder()


def _loader_settings() -> dict[str, str]:
    return {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}


def _claim_run_folder() -> tuple[Path, int]:
    """Make this owner's folder and hold its lock; remove those whose locks nobody holds."""
    import fcntl

    runs = section("run")
    with writing_cache():
        turn = os.open(runs, os.O_RDONLY)
        try:
            fcntl.flock(turn, fcntl.LOCK_EX)
            for other in runs.iterdir():
                with suppress(OSError):
                    os.close(_lock(other))
                    shutil.rmtree(other)
            folder = Path(tempfile.mkdtemp(prefix="", dir=runs))
            return folder, _lock(folder)
        finally:
            os.close(turn)


def _lock(folder: Path) -> int:
    import fcntl

    fd = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(fd)
        raise
    return fd


def host_is_exiting() -> bool:
    """The core's thread runs on for a moment after the supervisors have ended every guest."""
    return _exiting


@atexit.register
def _stop_all() -> None:
    global _exiting
    _exiting = True
    while _supervisors:
        _supervisors.popitem()[1].stop()


def _disown_all() -> None:
    while _supervisors:
        _supervisors.popitem()[1].disown()


after_fork(_disown_all)
