"""What confines Firecracker where namespaces are blocked. All that is aimed at is a test's own."""

import os
import platform
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from agent_sandbox._backends import host, namespaces
from agent_sandbox._backends.base import MachineFailed
from agent_sandbox._backends.firecracker import confinement, seccomp
from agent_sandbox._backends.firecracker.binary import Binaries
from agent_sandbox._bridge import run

# Stands in for a VMM that has been taken over. It has no filter of Firecracker's to help.
STAND_IN = """
import ctypes, os, runpy, socket, sys
libc = ctypes.CDLL(None, use_errno=True)
script, seccomp_filter, attempt = sys.argv[1:]
runpy.run_path(script)["confine"](bytes.fromhex(seccomp_filter), "listener", "")
try: print(eval(attempt))
except OSError as error: print(type(error).__name__)
"""


@pytest.fixture
def listen():
    with ExitStack() as stack:

        def at(folder, name):
            server = stack.enter_context(socket.socket(socket.AF_UNIX))
            fd = os.open(folder, os.O_PATH)  # The path of a socket must be short.
            server.bind(f"/proc/self/fd/{fd}/{name}")
            os.close(fd)
            server.listen()
            server.setblocking(False)
            return server

        yield at


@pytest.fixture
def confined(tmp_path):
    """Evaluates an expression in a confined process, whose folder is beside a file of ours."""
    (tmp_path / "vm").mkdir()
    (tmp_path / "secret").write_text("kept")
    (tmp_path / "vm/shared").write_text("kept")
    (tmp_path / "vm/shared").chmod(0o444)

    def evaluate(attempt):
        script = Path(seccomp.__file__).with_name("enter.py")
        argv = [sys.executable, "-I", "-S", "-c", STAND_IN, script]
        argv += [seccomp.program(platform.machine()).hex(), attempt]
        return subprocess.check_output(argv, cwd=tmp_path / "vm", text=True, timeout=60).strip()

    return evaluate


@pytest.mark.parametrize(
    "attempt",
    [
        "open('../secret', 'rb').read()",
        "open('../new', 'wb')",
        "os.open('../secret', 3 | os.O_TRUNC)",
        "os.open('shared', os.O_WRONLY | os.O_TRUNC)",
        "os.unlink('shared')",
        "os.symlink('../secret', 'link')",
        "open(f'/proc/{os.getppid()}/environ', 'rb')",
        "socket.socket(socket.AF_INET)",
        "socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)",
        "socket.socketpair(type=socket.SOCK_DGRAM)",
    ],
)
def test_a_confined_process_is_refused_what_is_not_its_own(confined, tmp_path, attempt):
    assert confined(attempt) == "PermissionError"
    assert (tmp_path / "secret").read_text() == (tmp_path / "vm/shared").read_text() == "kept"


def test_it_can_use_its_own_folder_and_has_no_io_uring(confined):
    assert confined("open('new', 'wb').write(open('shared', 'rb').read())") == "4"
    setup = "libc.syscall(425, 1, ctypes.create_string_buffer(120))"
    assert confined(f"{setup}, os.strerror(ctypes.get_errno())") == (
        "(-1, 'Function not implemented')"
    )


def test_whichever_socket_it_asks_for_it_gets_our_listener(confined, listen, tmp_path):
    ours, other = listen(tmp_path / "vm", "listener"), listen(tmp_path, "other")
    attempt = "(s := socket.socket(socket.AF_UNIX)).connect('../other') or s.send(b'hello')"
    assert confined(attempt) == "5"
    with pytest.raises(BlockingIOError):
        other.accept()
    with ours.accept()[0] as connection:
        assert connection.recv(9) == b"hello"


def test_it_signals_no_other_process_unless_the_warning_says_so(confined, no_namespaces, caplog):
    assert confinement.best_confinement(Binaries(Path(), None, "")) is confinement.Landlock
    can_signal = confined("os.kill(os.getppid(), 0)") != "PermissionError"
    assert "is confined by Landlock" in caplog.text
    assert ("end this user's other processes" in caplog.text) == can_signal


def test_a_host_that_cannot_do_that_is_told_so(no_namespaces, monkeypatch, caplog):
    monkeypatch.setattr(seccomp, "program", lambda _: bytes(8))  # The kernel refuses this.
    assert confinement.best_confinement(Binaries(Path(), None, "")) is confinement.SeccompOnly
    assert "only its seccomp filter" in caplog.text
    assert "(seccomp: Invalid argument). For a jail, they are blocked." in caplog.text


@pytest.fixture
def no_namespaces(monkeypatch):
    monkeypatch.setattr(host, "is_real_root", lambda: False)
    monkeypatch.setattr(namespaces, "user_namespace_problem", lambda: "they are blocked.")
    monkeypatch.setattr("agent_sandbox._templates.selection._templates", {})
    monkeypatch.setattr("agent_sandbox._warnings._warned", set())


@pytest.mark.only_on("firecracker")
def test_without_namespaces_the_vmm_reaches_no_other_file_or_socket(
    no_namespaces, make_sandbox, listen, tmp_path, caplog
):
    sandbox = make_sandbox(inputs={"a": b"in"})
    with sandbox.fork() as fork:
        assert fork.exec("cat /inputs/a").stdout == "in"
    assert "is confined by Landlock" in caplog.text
    machine = sandbox._session.running_guest.machine

    # The VMM's own API makes it open a file, as a guest that had taken it over would.
    (tmp_path / "secret").write_bytes(bytes(4096))
    swap = {"drive_id": "inputs", "path_on_host": str(tmp_path / "secret")}
    with pytest.raises(MachineFailed, match="Permission denied"):
        run(machine._api.call("PATCH", "/drives/inputs", **swap))

    # For the guest's port 5001 it connects to this name, which leads out of its folder.
    other = listen(tmp_path, "other")
    (machine._root / "vsock_5001").symlink_to(tmp_path / "other")
    dial = """
import ctypes, socket, struct
with socket.socket(40) as vsock:
    print(ctypes.CDLL(None).connect(vsock.fileno(), struct.pack("HxxII4x", 40, 5001, 2), 16))"""
    assert sandbox.run_code(dial).stdout == "0\n"
    with pytest.raises(BlockingIOError):
        other.accept()
