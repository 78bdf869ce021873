"""`doctor --full` passes on a sound host, and each of its checks fails on an unsound one."""

import os
import subprocess
import sys
from contextlib import ExitStack, nullcontext
from pathlib import Path

import pytest

from agent_sandbox import Result, Sandbox
from agent_sandbox._cli import host_checks, host_report
from agent_sandbox._cli.anonymous import anonymous
from agent_sandbox._cli.host_checks import CHECKS, CheckFailed, Trial, first_start


def doctor(*arguments, **variables):
    argv = [Path(sys.executable).with_name("agent-sandbox"), "doctor", "--full", *arguments]
    done = subprocess.run(argv, env=os.environ | variables, capture_output=True, text=True)
    done.rows = {line[:16].strip(): line[16:] for line in done.stdout.splitlines()}
    return done


@pytest.mark.slow
@pytest.mark.contract
@pytest.mark.only_on("gvisor", "bubblewrap", "container", "kubernetes")
def test_every_check_passes_or_is_said_to_be_absent(backend):
    done = doctor("--backend", backend)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    absent = [name for name, row in done.rows.items() if row.startswith("absent")]
    no_kernel = ["kernel"] if "(shared-kernel)" in done.rows["backend"] else []
    assert absent == ([] if backend == "gvisor" else [*no_kernel, "pause", "fork", "save"])
    assert done.rows["result"].startswith(f"{1 + len(CHECKS) - len(absent)} passed, 0 failed")
    assert done.rows["backend"].startswith(backend)


def test_a_host_where_nothing_starts_gets_the_reason_and_is_not_named():
    gone = "/home/ada/gone"
    done = doctor(AGENT_SANDBOX_FIRECRACKER=gone, AGENT_SANDBOX_RUNSC=gone)
    assert (done.returncode, done.stderr) == (1, "")
    assert done.rows["first start"].startswith("FAILED")
    assert "/home/<user>/gone, which is not a file" in done.stdout
    assert done.rows["result"].startswith(f"0 passed, 1 failed, 0 absent, {len(CHECKS)} not run")


def test_names_and_secrets_are_removed(monkeypatch):
    monkeypatch.setenv("HOME", "/srv/lovelace")
    monkeypatch.setenv("LOGNAME", "ada")
    monkeypatch.setenv("AGENT_SANDBOX_HOME", "/data/acme")
    monkeypatch.setenv("SOME_TOKEN", "made-up-value")
    monkeypatch.setattr("platform.node", lambda: "build7")
    text = (
        r"ada@build7: /srv/lovelace/x /data/acme/y C:\Users\Bo\z http://a:b@p made-up-value adapt"
    )
    assert anonymous(text) == (
        r"<user>@<host>: ~/x <cache>/y C:\Users\<user>\z http://<login>@p <secret> adapt"
    )


class Unconfined:
    """Claims to be gVisor, and runs the checks' own code on the host, with no limit or state."""

    backend = "gvisor"
    isolation = "userspace-kernel"

    def __init__(self, folder):
        self.folder = folder
        self.variables = {}

    def run_code(self, code, timeout=None):
        argv = [sys.executable, "-I", "-S", "-c", code.replace("sleep(10)", "sleep(0)")]
        env = os.environ | self.variables
        done = subprocess.run(argv, cwd=self.folder, env=env, capture_output=True, text=True)
        assert done.stderr == ""
        return Result(stdout=done.stdout)

    def fork(self, *_, **__):
        return nullcontext(self)

    def pause(self, *_):
        pass

    resume = save = pause


@pytest.fixture
def unsound(tmp_path, monkeypatch):
    sandbox = Unconfined(tmp_path)
    monkeypatch.setattr(Trial, "new_sandbox", sandbox.fork)
    monkeypatch.setattr(Sandbox, "load", sandbox.fork)
    with ExitStack() as cleanup:
        yield Trial("gvisor", cleanup)


COMPLAINTS = {
    "first_start": "gave '41'",
    "calls": "gave '41'",
    "next_start": "has the first one's file",
    "kernel": "has the host's",
    "host_files": "sees a file",
    "host_variables": "has a variable",
    "privileges": "the code is user",
    "network": "reached a port",
    "gateway": "not reached: ConnectionRefusedError",
    "secret": "the guest read the value",
    "pause": "a variable was lost",
    "fork": "lacks its parent's variable",
    "save": "a variable was lost",
    "timeout": "ended with ok",
    "cpus": "given 41 processors",
    "disk": "gave no error",
    "processes": "20 of 20 started",
    "memory": "ended with ok",
}


@pytest.mark.parametrize("check", [first_start, *CHECKS], ids=lambda check: check.__name__)
def test_each_check_can_fail(check, unsound):
    complaint = COMPLAINTS[check.__name__]
    unsound.sandbox.variables["DOCTOR_KEY"] = unsound.secret
    if "41" in complaint:
        unsound.sandbox.run_code = lambda _: Result(stdout="41")
    if check is host_checks.gateway:
        unsound.allowed_server.shutdown()
        unsound.allowed_server.server_close()
    with pytest.raises(CheckFailed, match=complaint):
        check(unsound)


def test_one_failure_fails_the_report_and_the_other_checks_still_run(unsound, monkeypatch, capsys):
    monkeypatch.setattr(host_report, "CHECKS", (host_checks.host_files, host_checks.gateway))
    monkeypatch.setattr(host_report, "_backend", lambda _: "")
    assert not host_report.report("gvisor")
    assert "2 passed, 1 failed, 0 absent, 0 not run" in capsys.readouterr().out
