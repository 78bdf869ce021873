import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from agent_sandbox import SandboxError
from agent_sandbox._audit.audit_log import AuditLog
from agent_sandbox._audit.events import Actor
from agent_sandbox._cli.main import app

# Every later release must read this file as it is.
SAMPLE = Path(__file__).with_name("version-1.jsonl")
LINES = SAMPLE.read_bytes().splitlines(keepends=True)


@pytest.fixture
def audit(tmp_path):
    """Runs the command on a file of this content. Gives what it printed, and then any error."""

    def run(content, *options):
        path = tmp_path / "log"
        path.write_bytes(b"".join(content))
        done = CliRunner().invoke(app, ["audit", str(path), *options])
        assert done.exit_code == 0 or isinstance(done.exception, SandboxError), done.exception
        return done.output + (f"error: {done.exception}" if done.exit_code else "")

    return run


def test_a_version_1_log_is_shown_as_a_tree(audit):
    assert audit(LINES).splitlines() == [
        "user-42",
        "└─ lead (run 6fefc725)",
        "   ├─ 2026-12-25 12:09:11 start gvisor (sandbox 2c329416a9b6a128)",
        "   ├─ 2026-12-25 12:09:11 call code python `x = 21` -> ok duration=0.043s",
        "   ├─ worker (run a1640b11)",
        "   │  ├─ 2026-12-25 12:09:12 start gvisor (sandbox f5542fda1315b5a8)",
        "   │  ├─ 2026-12-25 12:09:12 call code python `1 / 0` -> error ZeroDivisionError duration=0.022s exit_code=1",
        "   │  └─ 2026-12-25 12:09:12 end it was closed",
        "   ├─ worker (run b4016b74)",
        "   │  └─ 2026-12-25 12:09:12 denial code `import shutil\\nshutil.rmtree('.')` Denied: no deleting",
        "   └─ 2026-12-25 12:09:12 end it was closed",
    ]
    assert "> shutil.rmtree('.')\n" in audit(LINES, "--full")


@pytest.mark.parametrize(
    "content",
    [LINES, [b"\xef\xbb\xbf", *(line.replace(b"\n", b"\r\n") for line in LINES), b"\r\n"]],
    ids=["as written", "saved on Windows"],
)
def test_a_version_1_log_verifies(audit, content):
    last = json.loads(LINES[-1])["hash"]
    assert audit(content, "--verify") == f"The chain holds: 12 events. The last hash is {last}.\n"


@pytest.mark.parametrize(
    ("content", "verdict"),
    [
        ([*LINES[:2], LINES[2].replace(b"21", b"22"), *LINES[3:]], "line 3: it was changed"),
        ([*LINES[:-1], LINES[-1].replace(b"closed", b"opened")], "line 12: it was changed"),
        (LINES[:4] + LINES[5:], "line 5: it does not follow"),
        ([*LINES[:4], LINES[5], LINES[4], *LINES[6:]], "line 5: it does not follow"),
        (LINES + LINES, "line 13: it does not follow"),
        (LINES[1:], "line 1: the lines that came before it are missing"),
        ([*LINES[:6], b"\xff\0\n", *LINES[6:]], "line 7: it is not an event"),
        ([*LINES[:6], b"[" * 100_000 + b"\n"], "line 7: it is not an event"),
        ([LINES[0], LINES[1].replace(b'"scope":[', b'"scope":[{},')], "line 2: it is not an event"),
        ([*LINES[:-1], LINES[-1][:50]], "line 12: it is incomplete"),
        ([LINES[0], LINES[1].replace(b'"version":1', b'"version":2')], "Upgrade agent-microvm"),
        ([], "holds no events"),
        ([b"month,total\n"], "is not an audit log"),
        ([b'{"level": "info"}\n'], "is not an audit log"),
        ([gzip.compress(LINES[0])], "is not an audit log"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_verify_names_the_first_bad_line(audit, content, verdict):
    assert verdict in audit(content, "--verify").partition("error: ")[2]


def test_what_can_be_read_of_a_damaged_log_is_shown_before_the_error(audit):
    tree, _, error = audit([*LINES[:3], b"garbage\n", *LINES[4:]]).partition("error: ")
    assert "`x = 21` -> no result" in tree and "no deleting" in tree
    assert "line 4: it is not an event" in error


def test_an_excerpt_is_shown_with_a_warning(audit):
    shown = audit([line for line in LINES if b'"denial"' in line])
    assert "no deleting" in shown and "breaks at line 1" in shown and "error: " not in shown


async def test_requests_and_unknown_events_are_shown_under_their_call(audit, log):
    audit_log = AuditLog("abc", log.path)
    async with audit_log.operation("call", code="fetch()"):
        await audit_log.record("request", method="GET", host="a.example", path="/x", status=200)
        await audit_log.record("novelty", size=3)
    top, call, request, novelty = audit([log.path.read_bytes()]).splitlines()
    assert top == "sandbox abc" and call.startswith("└─ ")
    assert request.startswith("   ├─ ") and request.endswith("request GET a.example /x status=200")
    assert novelty.startswith("   └─ ") and novelty.endswith("novelty size=3")


@pytest.mark.parametrize(("options", "encoding"), [([], "utf-8"), (["--full"], "ascii")])
async def test_no_text_in_a_log_reaches_the_terminal_as_a_control_code(log, options, encoding):
    evil = "\x1b]0;t\x07\x9b2J\r\x08\x7f\u202e\u2066\u2028[blink]:smile:é"
    audit_log = AuditLog(evil, log.path, Actor((evil,), (evil,)))
    async with audit_log.operation("call", code=evil, path=evil, files=[{"path": evil}]) as result:
        await audit_log.record(evil, **{evil: {evil: [evil]}})
        result["error"] = evil
    command = [Path(sys.executable).with_name("agent-sandbox"), "audit", log, *options]
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONIOENCODING": encoding}
    shown = subprocess.check_output(command, env=variables).decode(encoding)
    assert shown.replace("\n", "").isprintable()
    assert r"\x1b]0;t\x07\x9b2J\r\x08\x7f\u202e\u2066\u2028[blink]:smile:" in shown
