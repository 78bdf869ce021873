"""The `sudo` command of a guest that has `allow_root`. root.py starts what it asks for."""

import getopt
import json
import os
import pwd
import re
import resource
import shlex
import signal
import socket
import sys

_SOCKET = "/run/sandbox/sudo"
# Those that concern passwords or the environment do nothing: none is asked for, and all is kept.
_SHORT_OPTIONS = "AEHKSiklnp:su:v"
_LONG_OPTIONS = ["login", "non-interactive", "preserve-env", "set-home", "shell", "stdin", "user="]
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGWINCH)


def _request(arguments: list[str]) -> dict[str, object]:
    arguments = [re.sub(r"^(--preserve-env)=.*", r"\1", argument) for argument in arguments]
    pairs, argv = getopt.getopt(arguments, _SHORT_OPTIONS, _LONG_OPTIONS)
    options = dict(pairs)
    user = options.get("-u") or options.get("--user") or "root"
    try:
        pwd.getpwnam(user)
    except KeyError:
        sys.exit(f"sudo: unknown user {user}")
    variables = dict(os.environ)
    while argv and re.match(r"\w+=", argv[0]):
        name, _, value = argv.pop(0).partition("=")
        variables[name] = value
    if options.keys() & {"-i", "--login", "-s", "--shell"}:
        argv = ["/bin/bash", "-c", shlex.join(argv)] if argv else ["/bin/bash"]
    if not argv or "-l" in options:
        sys.exit(0 if options else "usage: sudo [-u USER] [NAME=VALUE...] COMMAND")
    mark, _ = resource.getrlimit(resource.RLIMIT_RSS)
    return {"argv": argv, "cwd": os.getcwd(), "env": variables, "user": user, "mark": mark}


def main() -> int:
    try:
        request = _request(sys.argv[1:])
    except getopt.GetoptError as error:
        sys.exit(f"sudo: {error}")
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(_SOCKET)
        socket.send_fds(server, [b" "], [0, 1, 2])
        server.sendall(json.dumps(request).encode() + b"\n")
        for number in _PASSED_ON:
            signal.signal(number, lambda number, _: server.send(bytes([number])))
        exit_code, problem = json.loads(server.makefile().read())
    if problem:
        sys.stderr.write(f"sudo: {problem}")
    return int(exit_code)


if __name__ == "__main__":
    sys.exit(main())
