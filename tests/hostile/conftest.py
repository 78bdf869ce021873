"""A sandbox whose guest program is hostile, and what must hold on the host whatever it does."""

import gc
import json
import logging
import re
from pathlib import Path

import pytest

from agent_sandbox import Sandbox
from agent_sandbox._bridge import core_loop
from agent_sandbox._client.guest import Guest
from tests.hostile.image import HOSTILE

MAX_GROWTH_MB = 200


def megabytes(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


@pytest.fixture(scope="module")
def neighbour(small):
    """Shows that an ordinary sandbox of the same process still answers, and has its state."""
    with Sandbox(**small) as sandbox:

        def answers():
            assert sandbox.run_code("kept").value == "42"

        sandbox.run_code("kept = 42")
        yield answers


@pytest.fixture
def folder(tmp_path):
    """The one place on the host that the guest's files may go to."""
    around = tmp_path / "above/around"
    (around / "given").mkdir(parents=True)
    yield around / "given"
    outside = {path for path in tmp_path.rglob("*") if not path.is_relative_to(around / "given")}
    assert outside == {around, around.parent}


@pytest.fixture
def unharmed_host(neighbour, caplog, record_property):
    strays, loop = [], core_loop()
    loop.set_exception_handler(lambda _, context: strays.append(context))
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = megabytes("VmRSS")
    yield
    growth = megabytes("VmHWM") - before
    record_property("growth_mb", growth)
    gc.collect()  # A task's exception is reported only when the task is collected.
    neighbour()
    loop.set_exception_handler(None)
    assert strays == []
    assert [r.message for r in caplog.get_records("call") if r.levelno >= logging.ERROR] == []
    assert growth < MAX_GROWTH_MB


@pytest.fixture
def hostile(unharmed_host, folder, make_sandbox, pytestconfig):
    """Makes a sandbox with those traps, each a script in the words of double.py."""

    def make(traps, **arguments):
        env = {"TRAPS": json.dumps(traps)}
        if pytestconfig.getoption("--allow-root"):
            arguments["allow_root"] = True
        return make_sandbox(image=HOSTILE, memory_mb=256, env=env, outputs=folder, **arguments)

    return make


@pytest.fixture
def impatient(monkeypatch):
    """Shortens the host's wait for an answer that never comes: a request's, or a constant's."""

    def shorten(what):
        async def ask(guest, request, **options):
            if type(request).__name__ == what:
                options["seconds"] = 1
            return await patiently(guest, request, **options)

        patiently = Guest.ask
        if "." in what:
            monkeypatch.setattr(f"agent_sandbox.{what}", 1)
        else:
            monkeypatch.setattr(Guest, "ask", ask)

    return shorten
