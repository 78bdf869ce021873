"""The spawner itself: a script that runs as root, with the code's user id as its argument.

Its standard input is a socket. Each request there is a size with three descriptors, and then a
`Launch` of that size. It replies with `RECEIPT`, and then with a process id. Its standard output
gets each command's end.
"""

import marshal
import os
import resource
import select
import signal
import socket
import struct
import subprocess
import sys

NUMBER = struct.Struct("i")
EXIT = struct.Struct("ii")
NO_PROCESS = 0
RECEIPT = b"."
_READ_BYTES = 4096
_IGNORED_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


def _serve(user_id: int) -> None:
    requests = socket.socket(fileno=0)
    signals, signal_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(signal_writer)
    # Commands would inherit SIG_IGN, but not a handler.
    for number in (signal.SIGCHLD, *_IGNORED_SIGNALS):
        signal.signal(number, lambda *_: None)
    os.setgroups([])
    os.setgid(user_id)
    os.write(1, EXIT.pack(NO_PROCESS, 0))  # This says that it is ready.
    while True:
        readable, _, _ = select.select([requests.fileno(), signals], [], [])
        if signals in readable:
            os.read(signals, _READ_BYTES)
            _report_exits()
        if requests.fileno() in readable:
            _answer(requests, user_id)


def _answer(requests: socket.socket, user_id: int) -> None:
    header, stdio, _, _ = socket.recv_fds(requests, NUMBER.size, 3)
    if not header:
        raise SystemExit
    (size,) = NUMBER.unpack(header)
    request = b""
    while len(request) < size:
        part = requests.recv(size - len(request))
        if not part:
            raise SystemExit
        request += part
    requests.sendall(RECEIPT)
    try:
        pid = _start(request, stdio, user_id)
    except (OSError, ValueError):
        pid = NO_PROCESS
    for fd in stdio:
        os.close(fd)
    requests.sendall(NUMBER.pack(pid))


def _start(request: bytes, stdio: list[int], user_id: int) -> int:
    argv, executable, cwd, env, mark = marshal.loads(request)
    resource.setrlimit(resource.RLIMIT_RSS, (mark, resource.RLIM_INFINITY))
    # The saved id lets us return to root. An exec replaces it, so the command cannot.
    os.setresuid(user_id, user_id, 0)
    try:
        process = subprocess.Popen(
            argv,
            executable=executable,
            cwd=cwd,
            env=env,
            stdin=stdio[0],
            stdout=stdio[1],
            stderr=stdio[2],
            start_new_session=True,
        )
    finally:
        os.setresuid(0, 0, 0)
    process.returncode = 0  # `_report_exits` waits for every child, so Popen must not.
    return process.pid


def _report_exits() -> None:
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return
        if pid == 0:
            return
        os.write(1, EXIT.pack(pid, status))


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
