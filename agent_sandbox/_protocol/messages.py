"""Every message between the host and the guest program, with its bounds.

The first message on a stream is a request. The guest program may answer any request with
`Failure` instead of its reply. All that a guest sends is hostile, so those fields have bounds.
"""

from typing import Annotated, ClassVar, Generic, Literal, TypeVar, get_args

from .codec import Bound, Message, between, matching, max_length

MIB = 1024 * 1024
MAX_MESSAGE_BYTES_TO_HOST = 256 * 1024
MAX_MESSAGE_BYTES_TO_GUEST = 32 * MIB
MAX_BLOB_BYTES = 16 * MIB
MAX_PATH_LENGTH = 4096
MAX_NAME_LENGTH = 255
MAX_EXIT_CODE = 255
MAX_ERRNO = 255
MAX_PROCESSES = 2048
MAX_DOCUMENTS = 3
MAX_TIME_NS = 2**63 - 1
MAX_OUTPUT_FILES = 10_000
"""A call reports one more than this if there are more, so that the host can tell."""


def stays_inside_its_folder(path: str) -> bool:
    try:
        path.encode(errors="surrogateescape")
    except UnicodeError:
        return False
    if len(path) > MAX_PATH_LENGTH or "\0" in path:
        return False
    names = set(path.split("/"))
    return max(map(len, names)) <= MAX_NAME_LENGTH and names.isdisjoint({"", ".", ".."})


RelativePath = Annotated[str, Bound(stays_inside_its_folder, "a file name that no folder can hold")]
TranscriptPath = Annotated[
    str, matching(r"/run/sandbox/output/[0-9]{1,12}\.txt", "an output file in the wrong place")
]
Size = Annotated[int, between(0, 2**63 - 1, "a size that no file can have")]
ExitCode = Annotated[int, between(0, MAX_EXIT_CODE, "an exit code that no process has")]
Errno = Annotated[int, between(0, MAX_ERRNO, "an error number that no system has")]
Port = Annotated[int, between(1, 65535, "a port that no host has")]
Mode = Annotated[int, between(0, 0o177777, "a mode that no file has")]
"""As in `st_mode`: the kind of file, and its permissions."""
Nanoseconds = Annotated[int, between(-MAX_TIME_NS, MAX_TIME_NS, "a time that no file has")]
Pid = Annotated[int, between(1, 2**31 - 1, "an id that no process has")]
FileInfo = tuple[RelativePath, Size, Mode, Nanoseconds]
"""A path, and the size, mode and time of last change of what it names."""


class Hello(Message):
    """Starts the channel, or resumes it after a snapshot. Both ends send one."""

    version: int
    channel_id: Annotated[str, max_length(64, "a channel id that is too long")]


class ToGuest(Message):
    """What the host may send on a stream."""


class ToHost(Message):
    """What a guest may send on a stream."""


Reply = TypeVar("Reply", bound=ToHost)


class Request(ToGuest, Generic[Reply]):
    """Opens a stream of the host's. The type argument is the message that completes it."""

    _reply_type: ClassVar[type[ToHost]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for base in vars(cls).get("__orig_bases__", ()):
            (cls._reply_type,) = get_args(base)

    @property
    def reply_type(self) -> type[Reply]:
        return self._reply_type  # type: ignore[return-value]


class Done(ToHost):
    """The request succeeded, and there is nothing more to say."""


class Failure(ToHost):
    errno: Errno
    problem: str


# Starting a guest, and making it one particular sandbox.


class Ping(Request[Done]):
    """Answered as soon as the guest program runs."""


class Preloaded(ToHost):
    problem: str | None = None


class Preload(Request[Preloaded]):
    """Import these modules, and get ready to be the snapshot that sandboxes start from."""

    modules: list[str]


class WarmUpInterpreter(Request[Done]):
    """Bring in the pages that the next `RunCode` needs. The code can see no change."""


class Volume(Message):
    """All of a sandbox's inputs, in one of the machine's places for a drive or a folder."""

    slot: int
    size: int | None
    """That of the drive. None for a folder."""


class NetworkSettings(Message):
    listen: list[tuple[str, Port, str]]
    """Each address and port to listen on from the start, and the host that it stands for."""
    certificates: str


class GuestSettings(Message):
    """What is set again each time a guest is restored."""

    env: dict[str, str]
    network: NetworkSettings | None
    time: float
    entropy: str
    """Random bytes, in hexadecimal."""


class Configured(ToHost):
    noexec_is_partial: bool


class Configure(Request[Configured]):
    """Apply a sandbox's settings to a guest in which no code has run."""

    settings: GuestSettings
    inputs: Volume | None
    allow_programs: list[str] | None
    max_processes: int | None
    """None where the host enforces the limit."""
    transcript_bytes: int
    has_workspace: bool = False
    uses_apt: bool = False
    is_ahead: bool = False
    """Another `Configure` may follow. These settings hold if a different request comes first."""


class Reconfigure(Request[Configured]):
    """Go on after a fork, a load or a suspension. Mounts and limits stay as they are."""

    settings: GuestSettings


class ToolDefinition(Message):
    """What the code sees of one of the application's tools."""

    name: str
    parameters: list[str]
    doc: str


class Provide(Request[Done]):
    """Give the calls from now on these variables, and these tools in place of the earlier ones."""

    env: dict[str, str]
    tools: list[ToolDefinition]


# Housekeeping, which the application did not ask for.


class IdleStatus(ToHost):
    is_idle: bool


class CheckIdle(Request[IdleStatus]):
    """Ask whether every process in the guest is waiting for the host."""


class JobStatus(ToHost):
    has_jobs: bool


class CheckJobs(Request[JobStatus]):
    """Ask whether the code has left a process or a thread at work."""


class MemoryStatus(ToHost):
    used_mb: Size
    spare_mb: Size
    """How much a balloon may take."""


class CheckMemory(Request[MemoryStatus]):
    """Ask how much of the guest's memory is in use."""


class AwaitBalloon(Request[Done]):
    """Answer once the balloon has this size, or has stopped growing."""

    size_mb: int


class RelieveMemory(Request[Done]):
    """Kill the largest of the code's processes."""


# Calls. Output comes as DATA and STDERR frames, between any number of `CallText`, `CallDisplay`
# and `FileBatch` messages. Standard input goes as DATA frames.

TextField = Literal["value", "name", "message", "traceback"]


class CallText(ToHost):
    """The BLOB frames before this are the call's value, or a part of its exception."""

    field: TextField


class CallDisplay(ToHost):
    """The BLOB frames before this are a rich output, such as a plot."""

    mime: str


class FileBatch(ToHost):
    """Part of a listing. In a call, it names what has changed under /outputs."""

    files: list[FileInfo]


Documents = Annotated[list[RelativePath], max_length(MAX_DOCUMENTS, "too many documents")]


class CallEnded(ToHost):
    exit_code: ExitCode | None = None
    timed_out: bool = False
    died: bool = False
    """The interpreter ended, and not by design."""
    state_lost: bool = False
    killed_for_memory: bool = False
    memory_ran_out: bool = False
    """Some process was killed for memory, though perhaps not the call's own."""
    output_path: TranscriptPath | None = None
    documents: Documents | None = None
    """Some that it made at the top of /workspace, where the user does not get them."""
    lacks_setup: bool = False
    """Nothing ran, because the call needs a setup that this new interpreter has not had."""


class RunCode(Request[CallEnded]):
    language: str
    code: str
    timeout: float
    tools: int | None = None
    """The stream of its `ServeTools`."""
    setup_id: str | None = None
    """Names the application's own code, which each interpreter runs only until it succeeds."""
    needs_setup: bool = False


class Command(Message):
    args: str | list[str]
    """A script for bash, or a program and its arguments."""
    cwd: str | None
    env: dict[str, str]
    as_root: bool = False
    is_builtin: bool = False
    """`args` names one of the guest program's own commands, which reads JSON on standard input."""


class Exec(Request[CallEnded]):
    command: Command
    timeout: float
    tools: int | None = None
    """The stream of its `ServeTools`."""


class ReportOutputsAgain(Request[Done]):
    """Have the next call list the files that these calls listed, since nobody read that."""

    streams: list[int]


# The application's tools. The host opens a stream for them before a call, and closes it after.


class ServeTools(Request[Done]):
    """Never completed. The guest sends any number of `CallTool` on this stream."""


class CallTool(ToHost):
    """The BLOB frames before this are the arguments, as JSON: a list and an object in a list."""

    id: Size
    name: Annotated[str, max_length(MAX_NAME_LENGTH, "a name that no tool has")]


class ToolReturned(ToGuest):
    """The DATA frames after this are the tool's result as a pickle, or the words for a failure."""

    id: int
    has_failed: bool
    size: int
    stopped_seconds: float
    """For how long the call's clock has stood still so far."""


# Background processes and forwarded ports, whose streams stay open for as long as they last.


class TerminalSize(ToGuest):
    """Sent on a process's stream, it resizes that process's terminal."""

    rows: int
    columns: int


class ProcessId(ToHost):
    """Comes first on a process's stream, unless the process could not be started."""

    pid: Pid


class ProcessExited(ToHost):
    exit_code: ExitCode


class Spawn(Request[ProcessExited]):
    command: Command
    terminal: TerminalSize | None = None


class ProcessList(ToHost):
    processes: Annotated[
        list[tuple[Pid, bool]], max_length(MAX_PROCESSES, "a list of too many processes")
    ]
    """Each one's id, and whether it has a terminal."""


class ListProcesses(Request[ProcessList]):
    """Ask for the spawned processes that run without a stream, as they do in a clone."""


class Attach(Request[ProcessExited]):
    """Give such a process this stream, which then works as that of its `Spawn`."""

    pid: int


class Kill(Request[Done]):
    stream: int
    """The stream of the process's `Spawn` or `Attach`."""


class Connect(Request[Done]):
    """After the reply, the stream carries a connection to this port of the guest."""

    port: Port


# Files. Content goes as DATA frames. From the host, an empty frame ends it.


class FileSize(ToHost):
    """Comes before content from the guest. It is 0 where the size is not known yet."""

    size: Size


class ReadFile(Request[Done]):
    path: str


class WriteFile(Request[Done]):
    path: str
    is_delivered: bool = False
    """The host has this output already, so no call is to report it."""


class ListFolder(Request[Done]):
    """Answered by `FileBatch` messages, with at most one entry more than `max_entries`."""

    path: str
    recursive: bool
    max_entries: int


class FileStatus(ToHost):
    size: Size
    mode: Mode
    mtime_ns: Nanoseconds


class Stat(Request[FileStatus]):
    """A link is not followed."""

    path: str


class Move(Request[Done]):
    path: str
    target: str


class UnpackTree(Request[Done]):
    """Receive a stream in the format of trees.py, into this folder."""

    path: str


class Remove(Request[Done]):
    path: str


class UnpackWorkspace(Request[Done]):
    """Receive a tree into /workspace, and keep the version of each file as the base."""

    outer_rules: list[tuple[str, str]]
    """What git ignores there for files outside it, as `Rules.from_outside` takes them."""


class PackChanges(Request[Done]):
    """Send a tree of the files that differ from the base, each with its version in the base."""

    max_entries: int
    """One more is sent if there are more, so that the host can tell."""
    max_bytes: int


class MarkApplied(Request[Done]):
    """Receive a tree without content, whose versions enter the base. An empty one leaves it."""


class PackFiles(Request[Done]):
    """Send the writable folders as a tar stream."""

    max_bytes: int
    """The host takes no more, so the guest gives up at once on a huge sparse file."""


class UnpackFiles(Request[Done]):
    """Unpack such a stream, as the code's own user."""


class VolumesInUse(ToHost):
    slots: list[int]


class ListVolumes(Request[VolumesInUse]):
    """Ask which volumes are mounted, or held by a file that is still open."""


class MountVolume(Request[VolumesInUse]):
    """Show this volume at /inputs, in place of all that is there."""

    volume: Volume


class AddInputFile(Request[Done]):
    """Receive an input, which stays hidden until `PublishInputs`."""

    path: str
    executable: bool


class AddInputFolder(Request[Done]):
    path: str


class PublishInputs(Request[Done]):
    """Show the received inputs under /inputs, beside the earlier ones."""

    unchanged: list[str]
    """Files and folders within the received inputs that were not sent, since the guest has them."""
    removed: list[str]


# The gateway, whose streams the guest opens. It closes a stream to refuse it.


Installer = Literal["pip", "npm", "apt"]
INDEX_ADDRESSES: dict[Installer, str] = {
    "pip": "127.63.0.1",
    "npm": "127.63.0.2",
    "apt": "127.63.0.3",
}
"""Each has an address and not a path, since npm drops the path when it follows a lock file."""


class GatewayRequest(ToHost):
    """Opens a stream of the guest's."""


class ResolveHost(GatewayRequest):
    """Answered by `AllowedPorts`."""

    host: str


class AllowedPorts(ToGuest):
    ports: list[Port]


class OpenConnection(GatewayRequest):
    """The stream then carries a connection to that host."""

    host: str
    port: Port


class OpenPackageIndex(GatewayRequest):
    """The stream then carries that installer's requests."""

    installer: Installer = "pip"
