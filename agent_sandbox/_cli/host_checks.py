"""The checks of `doctor --full`. Each returns what it saw, or raises.

Every trial is a small, bounded case, so a limit that does not hold cannot harm the host.
"""

import os
import platform
import secrets
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import TCPServer
from tempfile import TemporaryDirectory

from agent_sandbox._backends.base import Backend
from agent_sandbox._backends.capabilities import Capability
from agent_sandbox._backends.registry import backend_named
from agent_sandbox._images.image import Image
from agent_sandbox._policy import Policy, Secret
from agent_sandbox._sandbox.sandbox import Sandbox

_MEMORY_MB = 256
_DISK_MB = 8
_MAX_PROCESSES = 16
_TIMED_CALLS = 20
_HOST_VARIABLE = "DOCTOR_HOST_ONLY"
_FETCH = """
import http.client, os
def fetch(port):
    try:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        connection.request("GET", "/", headers={"Authorization": os.environ.get("DOCTOR_KEY", "")})
        return connection.getresponse().read().decode()
    except OSError as error:
        return type(error).__name__
"""


class CheckFailed(Exception):
    """The host did not do what is promised. The message says what happened instead."""


class NotOffered(Exception):
    """The backend does not claim this feature."""


class _Echo(BaseHTTPRequestHandler):
    server: "_Server"
    timeout = 30

    def do_GET(self) -> None:
        credential = self.headers.get("Authorization", "")
        self.server.credentials.append(credential)
        body = f"got {credential}".encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: object) -> None:
        """The report is all that is printed."""


class _Server(TCPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Echo)
        self.port = self.server_address[1]
        self.credentials: list[str] = []


class Trial:
    """What the checks share: a sandbox, and things on the host that it may and may not reach."""

    def __init__(self, backend_name: str, cleanup: ExitStack) -> None:
        self._backend_name = backend_name
        self._cleanup = cleanup
        self.folder = Path(cleanup.enter_context(TemporaryDirectory(prefix="doctor-")))
        self.allowed_server = cleanup.enter_context(_serving())
        self.other_server = cleanup.enter_context(_serving())
        self.secret = secrets.token_hex(16)
        self.host_value = secrets.token_hex(16)
        os.environ[_HOST_VARIABLE] = self.host_value
        cleanup.callback(os.environ.pop, _HOST_VARIABLE, None)
        allowed = f"127.0.0.1:{self.allowed_server.port}"
        self.policy = Policy(
            cpus=1,
            memory_mb=_MEMORY_MB,
            disk_mb=_DISK_MB,
            max_processes=_MAX_PROCESSES,
            network=(allowed,),
            secrets={"DOCTOR_KEY": Secret(self.secret, hosts=[allowed])},
        )

    def new_sandbox(self) -> Sandbox:
        return Sandbox(self.policy, image=Image.minimal(), backend=self._backend_name)

    @cached_property
    def sandbox(self) -> Sandbox:
        return self._cleanup.enter_context(self.new_sandbox())

    @property
    def backend(self) -> Backend:
        return backend_named(self.sandbox.backend)

    def require(self, capability: Capability) -> None:
        if capability not in self.backend.capabilities:
            raise NotOffered(f"the backend {self.backend.name} has no {capability}")


@contextmanager
def _serving() -> Iterator[_Server]:
    with _Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def _printed(sandbox: Sandbox, code: str) -> str:
    result = sandbox.run_code(code)
    if not result.ok:
        raise CheckFailed(f"its code ended with {result.status}: {result.text[-200:]}")
    return result.stdout.strip()[:200]


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise CheckFailed(otherwise)


def _expect_answer(sandbox: Sandbox) -> None:
    answer = _printed(sandbox, "print(6 * 7)")
    _expect(answer == "42", f"6 * 7 gave {answer!r}")


def first_start(trial: Trial) -> str:
    _expect_answer(trial.sandbox)
    return "a first result, with any building and booting"


def next_start(trial: Trial) -> str:
    _printed(trial.sandbox, "open('first', 'w').close()")
    with trial.new_sandbox() as second:
        shared = _printed(second, "import os; print(os.path.exists('first'))")
    _expect(shared == "False", "a second sandbox has the first one's file")
    return "a second sandbox has none of the first one's files"


def calls(trial: Trial) -> str:
    seconds = []
    for _ in range(_TIMED_CALLS):
        started = time.perf_counter()
        _expect_answer(trial.sandbox)
        seconds.append(time.perf_counter() - started)
    return f"the median of {_TIMED_CALLS} is {statistics.median(seconds) * 1000:.1f} ms"


def kernel(trial: Trial) -> str:
    if trial.sandbox.isolation == "shared-kernel":
        raise NotOffered("the guest has no kernel of its own")
    guest = _printed(trial.sandbox, "import os; print(*os.uname()[2:4])")
    _expect(guest != f"{platform.release()} {platform.version()}", "the guest has the host's")
    return f"the guest has its own, {guest.partition(' ')[0]}"


def host_files(trial: Trial) -> str:
    marker = trial.folder / "host-only"
    marker.touch()
    paths = [str(marker), __file__]
    seen = _printed(trial.sandbox, f"import os; print(any(map(os.path.exists, {paths!r})))")
    _expect(seen == "False", "the guest sees a file of the host's")
    return "the guest does not see them"


def host_variables(trial: Trial) -> str:
    seen = _printed(trial.sandbox, f"import os; print({trial.host_value!r} in str(os.environ))")
    _expect(seen == "False", "the guest has a variable of the host's")
    return "the guest does not have them"


def privileges(trial: Trial) -> str:
    code = (
        "import os; print(os.getuid(), 'read-only' if os.statvfs('/').f_flag & 1 else 'writable')"
    )
    user, _, root = _printed(trial.sandbox, code).partition(" ")
    seen = f"the code is user {user}, on a {root} root"
    # Each pod has a user id of its own.
    is_ours = user != "0" if trial.backend.name == "kubernetes" else user == "1000"
    _expect(is_ours and root == "read-only", seen)
    return seen


def network(trial: Trial) -> str:
    _printed(trial.sandbox, f"{_FETCH}\nfetch({trial.other_server.port})")
    _expect(not trial.other_server.credentials, "the guest reached a port that is not allowed")
    if trial.backend.name == "kubernetes":
        # A pod always has a network card. It would not have started if that led anywhere.
        return "the pod reaches neither its node nor the API server"
    code = "print(*(line.split(':')[0].strip() for line in open('/proc/net/dev') if ':' in line))"
    interfaces = _printed(trial.sandbox, code)
    _expect(interfaces == "lo", f"the guest has the interfaces {interfaces}")
    return "the guest has only loopback, and it is not the host's"


def gateway(trial: Trial) -> str:
    reply = _printed(trial.sandbox, f"{_FETCH}\nprint(fetch({trial.allowed_server.port}))")
    _expect(reply.startswith("got"), f"an allowed server was not reached: {reply}")
    return "an allowed server on the host's loopback answers"


def secret(trial: Trial) -> str:
    code = f"{_FETCH}\nprint(os.environ.get('DOCTOR_KEY'), fetch({trial.allowed_server.port}))"
    seen = _printed(trial.sandbox, code)
    _expect(trial.secret in trial.allowed_server.credentials, "the server did not get the value")
    _expect(trial.secret not in seen, "the guest read the value")
    return "the server gets the value, and the guest cannot read it"


def timeout(trial: Trial) -> str:
    status = trial.sandbox.run_code("import time; time.sleep(10)", timeout=1).status
    _expect(status == "timeout", f"a call of 10 s with a limit of 1 s ended with {status}")
    return "a call is stopped at 1 s"


def cpus(trial: Trial) -> str:
    count = _printed(trial.sandbox, "import os; print(len(os.sched_getaffinity(0)))")
    _expect(count == "1", f"the code was given {count} processors in place of 1")
    return "the code is given 1 processor"


def disk(trial: Trial) -> str:
    code = f"""
import errno, os
try:
    with open("filler", "wb") as file:
        file.write(b"x" * {_DISK_MB + 1} * 2**20)
except OSError as error:
    print(errno.errorcode[error.errno])
finally:
    os.remove("filler")
"""
    error = _printed(trial.sandbox, code)
    _expect(error == "ENOSPC", f"writing {_DISK_MB + 1} MiB gave {error or 'no error'}")
    return f"a write past {_DISK_MB} MiB fails"


def processes(trial: Trial) -> str:
    code = f"""
import contextlib, subprocess
children = []
with contextlib.suppress(BlockingIOError):
    for _ in range({_MAX_PROCESSES + 4}):
        children.append(subprocess.Popen(["sleep", "120"]))
for child in children:
    child.kill()
    child.wait()
print(len(children))
"""
    count = _printed(trial.sandbox, code)
    seen = f"{count} of {_MAX_PROCESSES + 4} started, with a limit of {_MAX_PROCESSES}"
    _expect(count.isdecimal() and 0 < int(count) <= _MAX_PROCESSES, seen)
    return seen


def memory(trial: Trial) -> str:
    wanted_mb = _MEMORY_MB + 44
    # Where the supervisor enforces the limit, it needs a moment to notice.
    code = f"import time; big = b'x' * {wanted_mb} * 2**20; time.sleep(10); del big"
    result = trial.sandbox.run_code(code)
    # Under some of an engine's runtimes the whole guest is killed, and not only the code.
    stopped = ("out_of_memory", "lost") if trial.backend.name == "container" else ("out_of_memory",)
    seen = f"taking {wanted_mb} MiB of {_MEMORY_MB} ended with {result.status}"
    _expect(result.status in stopped, seen)
    _expect_answer(trial.sandbox)
    return seen


def pause(trial: Trial) -> str:
    trial.require(Capability.PAUSE)
    _printed(trial.sandbox, "state = 'paused'")
    trial.sandbox.pause()
    trial.sandbox.resume()
    _expect(_state_of(trial.sandbox) == "paused", "a variable was lost")
    return "variables outlast a pause"


def fork(trial: Trial) -> str:
    trial.require(Capability.SNAPSHOTS)
    _printed(trial.sandbox, "state = 'parent'")
    with trial.sandbox.fork() as child:
        _expect(_state_of(child) == "parent", "the fork lacks its parent's variable")
        _printed(child, "state = 'child'")
        _expect(_state_of(trial.sandbox) == "parent", "the fork changed its parent's variable")
    return "a fork has its parent's variables, and its changes stay its own"


def save(trial: Trial) -> str:
    trial.require(Capability.SNAPSHOTS)
    _printed(trial.sandbox, "state = 'saved'; open('saved', 'w').close()")
    path = trial.folder / "save"
    trial.sandbox.save(path)
    with Sandbox.load(path, trial.policy, backend=trial.backend.name) as loaded:
        _expect(_state_of(loaded) == "saved", "a variable was lost")
        has_file = _printed(loaded, "import os; print(os.path.exists('saved'))")
        _expect(has_file == "True", "a file was lost")
    return "a save loads with its variables and files"


def _state_of(sandbox: Sandbox) -> str:
    return _printed(sandbox, "print(globals().get('state'))")


Check = Callable[[Trial], str]

# These follow `first_start`, without which none can run.
CHECKS: tuple[Check, ...] = (
    *(next_start, calls),
    *(kernel, host_files, host_variables, privileges, network),
    *(gateway, secret),
    *(pause, fork, save),
    *(timeout, cpus, disk, processes, memory),
)
