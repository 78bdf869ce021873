"""Every message between a host process and its supervisor. They travel in three ways:

- The supervisor's standard input is a pipe, with one `HostMessage` on each line.
- On Linux, its standard output is the control socket, which carries `StartProcess`.
- Each supervised process has a socket of its own, for `ProcessRequest` and `ProcessEvent`.
"""

from agent_sandbox._protocol.codec import Message

MAX_PACKET_BYTES = 65536


class HostMessage(Message):
    """A line on the pipe."""


class AddCleanupCommand(HostMessage):
    """Run this command when the host process ends."""

    name: str
    argv: list[str]
    env: dict[str, str]


class RemoveCleanupCommand(HostMessage):
    name: str


class WatchControlSocket(HostMessage):
    """Sent before the first `StartProcess`. Until then the supervisor uses nothing of Linux's."""

    host_pid: int


class StopSupervisor(HostMessage):
    """Clean up now. Closing the pipe says the same, unless a forked child holds it open."""


class StartProcess(Message):
    """It carries the descriptors of the process's own socket and, optionally, of its input."""

    argv: list[str]
    cwd: str
    visible_cpus: int | None
    without_network: bool
    dies_with_supervisor: bool


class ProcessRequest(Message):
    """A request about one supervised process. Shutting its socket down kills the process."""


class SetFrozen(ProcessRequest):
    """Stop or continue a kernel whose limits are enforced. It is not acknowledged."""

    frozen: bool


class SignalProcess(ProcessRequest):
    number: int


class EnforceKernelLimits(ProcessRequest):
    """The guest has a kernel in user space, which keeps the guest's memory in `memory_file`."""

    memory_file: str
    memory_mb: int
    cpus: int
    max_processes: int | None
    """None where the guest's kernel can be relied on for that."""


class EnforceDiskLimit(ProcessRequest):
    """The guest's disk is the sparse file at `path`."""

    path: str
    disk_mb: int


class EnforceProcessLimits(ProcessRequest):
    """The guest's processes run on the host's kernel. Files in `folders` count as its memory."""

    folders: list[str]
    memory_mb: int


class ProcessEvent(Message):
    """News of one supervised process."""


class ProcessStarted(ProcessEvent):
    pid: int


class Acknowledged(ProcessEvent):
    """The last request has been carried out."""


class MemoryPressure(ProcessEvent):
    """The guest is over its memory limit, and should end one of its processes."""


class Exit(ProcessEvent):
    """The process has ended, and so have all of its descendants."""

    exit_code: int | None = None
    log: str = ""
    """The end of what it printed."""
    out_of_memory: bool = False
    reason: str | None = None
    """Why it was killed, if that was for another limit than its memory."""
