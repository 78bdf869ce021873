"""The host process's side of the supervisor."""

import atexit
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from agent_sandbox import _settings
from agent_sandbox._bridge import after_fork
from agent_sandbox._cache.cache import writing_cache
from agent_sandbox._protocol.codec import encode_message
from agent_sandbox._provision.tools import SYSTEM_PATH
from agent_sandbox._supervisor.handle import SupervisedProcess
from agent_sandbox._supervisor.messages import (
    AddCleanupCommand,
    Exit,
    HostMessage,
    RemoveCleanupCommand,
    StartProcess,
    StopSupervisor,
    WatchControlSocket,
)
from agent_sandbox._supervisor.private_folder import create_private_folder

__all__ = [
    "DETACHED",
    "Exit",
    "SupervisedProcess",
    "Supervisor",
    "host_is_exiting",
    "new_private_folder",
    "supervisor",
]

_CREATE_NEW_PROCESS_GROUP = 0x200
# With these arguments of Popen, Ctrl-C at the terminal reaches the host process alone.
DETACHED: dict[str, Any] = (
    {"creationflags": _CREATE_NEW_PROCESS_GROUP} if os.name == "nt" else {"start_new_session": True}
)
_STOP_SECONDS = 10
_STOP_SECONDS_WITH_COMMANDS = 30
# An empty module stands in for the package, whose `__init__` would import the whole library.
_BOOTSTRAP = (
    "import sys, types; "
    "package = sys.modules['agent_sandbox'] = types.ModuleType('agent_sandbox'); "
    f"package.__path__ = [{str(Path(__file__).parents[1])!r}]; "
    "from agent_sandbox._supervisor.main import main; main()"
)


class _Connection:
    """One supervisor process, and the pipe and the control socket that lead to it."""

    def __init__(self, folder: Path) -> None:
        self._control: socket.socket | None = None
        self._control_is_watched = False
        stdout = subprocess.DEVNULL
        environment = None
        with ExitStack() as stack:
            if sys.platform == "linux":
                self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                stdout = stack.enter_context(theirs).fileno()
                environment = _minimal_environment()
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _BOOTSTRAP, str(folder)],
                bufsize=0,
                cwd=folder.anchor,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=stdout,
                **DETACHED,
            )
        assert self._process.stdin is not None
        self._pipe = self._process.stdin

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send(self, message: HostMessage) -> None:
        unsent = encode_message(message) + b"\n"
        with suppress(OSError):  # If it has died, its replacement is told everything.
            while unsent:
                written = self._pipe.write(unsent)
                unsent = unsent[written:]

    def start_process(self, request: StartProcess, fds: list[int]) -> None:
        assert self._control is not None, "only Linux can supervise a process"
        if not self._control_is_watched:
            self._control_is_watched = True
            self.send(WatchControlSocket(host_pid=os.getpid()))
        with suppress(ConnectionError):  # A dead supervisor shows as the exit of the process.
            socket.send_fds(self._control, [encode_message(request)], fds)

    def stop(self, timeout: float) -> None:
        self.send(StopSupervisor())
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        self.close()

    def close(self) -> None:
        if self._process.returncode is None:
            self._process.returncode = 0  # Or Popen would warn that it is still running.
        self._pipe.close()
        if self._control is not None:
            self._control.close()


class Supervisor:
    """The private folder, the clean-up commands, and the process that sees to both."""

    def __init__(self) -> None:
        # Clean-up commands are also removed from threads other than the core loop's.
        self._lock = threading.Lock()
        self._is_stopped = False
        self._cleanup_commands: dict[str, AddCleanupCommand] = {}
        self._private_folder = create_private_folder()
        self._connection = self._connect()

    @property
    def folder(self) -> Path:
        return self._private_folder.path

    def repair(self) -> None:
        """Replace the folder if it was deleted, and the process if it was killed."""
        with self._lock:
            if not self.folder.is_dir():
                self._move_to_new_folder()
            self._restart_if_dead()

    def spawn(
        self,
        argv: Sequence[str | Path],
        cwd: Path,
        *,
        stdin: socket.socket | None = None,
        visible_cpus: int | None = None,
        without_network: bool = False,
        dies_with_supervisor: bool = False,
    ) -> SupervisedProcess:
        """Start a process, on Linux. `without_network` gives it an empty network, as root."""
        request = StartProcess(
            argv=list(map(str, argv)),
            cwd=str(cwd),
            visible_cpus=visible_cpus,
            without_network=without_network,
            dies_with_supervisor=dies_with_supervisor,
        )
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, self._lock:
            fds = [theirs.fileno()]
            if stdin is not None:
                fds.append(stdin.fileno())
            self._connection.start_process(request, fds)
        return SupervisedProcess(ours)

    def add_cleanup_command(self, name: str, argv: Sequence[str]) -> None:
        """Have a command run, in the present environment, when this process ends."""
        command = AddCleanupCommand(name=name, argv=list(argv), env=dict(os.environ))
        with self._lock:
            self._cleanup_commands[name] = command
            self._send(command)

    def remove_cleanup_command(self, name: str) -> None:
        with self._lock:
            self._cleanup_commands.pop(name, None)
            self._send(RemoveCleanupCommand(name=name))

    def stop(self) -> None:
        """Have it clean up now, and wait for that."""
        with self._lock:
            self._is_stopped = True
        timeout = _STOP_SECONDS_WITH_COMMANDS if self._cleanup_commands else _STOP_SECONDS
        self._connection.stop(timeout)
        self._private_folder.close_lock()

    def disown(self) -> None:
        """In a forked child, close the copies of the parent's descriptors."""
        self._is_stopped = True
        self._connection.close()
        self._private_folder.close_lock()

    def _connect(self) -> _Connection:
        connection = _Connection(self.folder)
        for command in self._cleanup_commands.values():
            connection.send(command)
        return connection

    def _send(self, message: HostMessage) -> None:
        if not self._is_stopped:
            self._restart_if_dead()
            self._connection.send(message)

    def _restart_if_dead(self) -> None:
        """The folder stays, as it holds the inputs of sandboxes, and those that are suspended."""
        if not self._connection.is_alive:
            dead = self._connection
            self._connection = self._connect()
            dead.close()

    def _move_to_new_folder(self) -> None:
        """The supervised processes end, since their files are gone. Containers run on."""
        old_folder = self._private_folder
        old_connection = self._connection
        self._private_folder = create_private_folder()
        self._connection = self._connect()
        for name in self._cleanup_commands:
            old_connection.send(RemoveCleanupCommand(name=name))
        old_connection.stop(_STOP_SECONDS)
        old_folder.close_lock()


_supervisors: dict[Path, Supervisor] = {}
_is_exiting = False


def supervisor() -> Supervisor:
    """Return the supervisor for the current cache. Call it on the core loop."""
    home = _settings.home()
    current = _supervisors.get(home)
    if current is None:
        current = _supervisors[home] = Supervisor()
    current.repair()
    return current


def new_private_folder() -> Path:
    """Make a folder that is removed when this process ends. Call it on the core loop."""
    parent = supervisor().folder
    with writing_cache():
        return Path(tempfile.mkdtemp(prefix="", dir=parent))


def host_is_exiting() -> bool:
    """The core's thread runs on for a moment after the supervisors have ended every guest."""
    return _is_exiting


def _minimal_environment() -> dict[str, str]:
    """Every supervised process inherits this, so it holds none of the application's secrets."""
    environment = {"PATH": SYSTEM_PATH}
    if "LD_LIBRARY_PATH" in os.environ:
        environment["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
    return environment


@atexit.register
def _stop_all() -> None:
    global _is_exiting
    _is_exiting = True
    while _supervisors:
        _, each = _supervisors.popitem()
        each.stop()


def _disown_all() -> None:
    while _supervisors:
        _, each = _supervisors.popitem()
        each.disown()


after_fork(_disown_all)
