"""What the guest program and a language's driver send each other.

A driver is started with the paths of two pipes. It reads requests from the first. Each is a line
of words, the first of which is its type and the last a size, and then a body of that many bytes:

    run STDOUT_PATH STDERR_PATH SIZE    the code        answered by displays, and then a result
    preload SIZE                        a JSON list     answered by ready or problem; Python only
    configure SIZE                      a JSON object   answered by ready; Python only
    reconfigure SIZE                    a JSON object   answered by ready; Python only
    tools SIZE                          a folder        answered by ready; Python only
    threads 0                                           answered by threads; Python only
    warmup 0                                            answered by ready; Python only
    interrupt 0                                         not answered; most drivers get SIGINT

It writes replies to the second, starting with a ready. Each is a JSON object on one line, tagged by
its "type". The code can write to that pipe too, so a line that is not a proper reply is ignored.

The Python driver imports this module, which must therefore run on Python 3.9.
"""

from json import dumps, loads  # These are imported by name, since the code may patch the module.
from typing import BinaryIO, Literal, NamedTuple, TypedDict, Union


class Run(NamedTuple):
    stdout_path: str
    stderr_path: str
    code: bytes


class Preload(NamedTuple):
    modules: list[str]


class Configure(NamedTuple):
    """Set these variables, in an interpreter that has run no code."""

    environment: dict[str, str]


class Reconfigure(NamedTuple):
    """Set these variables, in an interpreter that may have run code."""

    environment: dict[str, str]


class LoadTools(NamedTuple):
    """Define the application's tools, from the module `host_tools` in this folder."""

    folder: str


class CheckThreads(NamedTuple):
    """Ask whether the code has left a thread at work."""


class WarmUp(NamedTuple):
    """Do what a `Run` does, but change nothing."""


class Interrupt(NamedTuple):
    """Stop the code that is running. Its `Run` is then answered."""


class Ready(TypedDict):
    type: Literal["ready"]


class Display(TypedDict):
    type: Literal["display"]
    mime: str
    base64: str


class Error(TypedDict, total=False):
    name: str
    message: str
    traceback: str


class _RequiredInResult(TypedDict):
    type: Literal["result"]
    exit_code: int


class Result(_RequiredInResult, total=False):
    value: str
    error: Error


class Threads(TypedDict):
    type: Literal["threads"]
    are_working: bool


class Problem(TypedDict):
    type: Literal["problem"]
    message: str


# Python 3.9 has no `|` for types.
Request = Union[Run, Preload, Configure, Reconfigure, LoadTools, CheckThreads, WarmUp, Interrupt]
Reply = Union[Result, Display, Ready, Threads, Problem]


def encode_request(request: Request) -> bytes:
    if isinstance(request, Run):
        return _with_header(f"run {request.stdout_path} {request.stderr_path}", request.code)
    if isinstance(request, Preload):
        return _with_header("preload", dumps(request.modules).encode())
    if isinstance(request, Configure):
        return _with_header("configure", dumps(request.environment).encode())
    if isinstance(request, Reconfigure):
        return _with_header("reconfigure", dumps(request.environment).encode())
    if isinstance(request, LoadTools):
        return _with_header("tools", request.folder.encode())
    if isinstance(request, CheckThreads):
        return _with_header("threads", b"")
    if isinstance(request, WarmUp):
        return _with_header("warmup", b"")
    return _with_header("interrupt", b"")


def _with_header(words: str, body: bytes) -> bytes:
    return b"%s %d\n%s" % (words.encode(), len(body), body)


def read_request(pipe: BinaryIO) -> "Request | None":
    """Wait for the next request. Returns None at the end of the pipe."""
    words = pipe.readline().decode().split()
    if not words:
        return None
    request_type = words[0]
    body = pipe.read(int(words[-1]))
    if request_type == "run":
        return Run(stdout_path=words[1], stderr_path=words[2], code=body)
    if request_type == "preload":
        return Preload(loads(body.decode()))
    if request_type == "configure":
        return Configure(loads(body.decode()))
    if request_type == "reconfigure":
        return Reconfigure(loads(body.decode()))
    if request_type == "tools":
        return LoadTools(body.decode())
    if request_type == "threads":
        return CheckThreads()
    if request_type == "warmup":
        return WarmUp()
    if request_type == "interrupt":
        return Interrupt()
    raise ValueError(f"There is no request of type {request_type!r}.")


def encode_reply(reply: Reply) -> bytes:
    """The first newline ends any line that an interruption left half written."""
    return f"\n{dumps(reply)}\n".encode()
