"""The caller gives up at each await in turn. Nothing is left, and the sandbox keeps its state."""

import os
import zipfile

import pytest
from leaks import Leaks

from agent_sandbox import Pool, Sandbox

from .steps import steps, strike

pytestmark = pytest.mark.slow


@pytest.fixture
def cancel_everywhere(backend, leaks):
    """Yields after each cancellation, and at last after a run that was not reached by one."""

    def attempts(operation, stride=1):
        for step in steps(backend, stride):
            caller, struck = strike(operation, step, lambda caller: caller.cancel())
            if not caller.cancelled():
                caller.result()
            del caller  # and with it whatever the operation made
            yield
            if not struck:
                assert step > 1
                return

    return attempts


@pytest.fixture
def in_use(leaks, small, tmp_path):
    with Sandbox(**small, inputs={"a": b"a"}, outputs=tmp_path / "outputs") as sandbox:
        sandbox.run_code("x = 42; open('large', 'wb').write(bytes(1 << 20))")
        yield sandbox
        result = sandbox.run_code("x")
        assert (result.value, result.state_lost) == ("42", False)


def test_start(cancel_everywhere, small, leaks, tmp_path):
    for number in range(100):  # so that copying them is under way at some of the steps
        (tmp_path / str(number)).touch()

    async def start():
        async with Sandbox(**small, inputs=dict.fromkeys("abc", tmp_path)):
            pass

    for _ in cancel_everywhere(start):
        assert leaks.found() == []


@pytest.mark.only_on("gvisor")
def test_acquire(cancel_everywhere, small, leaks, eventually):
    with Pool(warm=0, max_live=1) as pool:
        for _ in cancel_everywhere(lambda: pool.aacquire(**small)):
            assert leaks.found() == []
            eventually(lambda: pool.stats().live == 0)


def test_call(cancel_everywhere, in_use, tmp_path, eventually):
    code = "print(1); open('/outputs/a', 'w').write('whole' * 100_000)"
    for _ in cancel_everywhere(lambda: in_use.arun_code(code, on_output=lambda _: None)):
        assert in_use.run_code("import os; os.system('rm -f /outputs/a'); x").text == "42"
    eventually(lambda: os.listdir(tmp_path / "outputs") == ["a"])
    assert (tmp_path / "outputs/a").read_text() == "whole" * 100_000


def test_call_with_tools(cancel_everywhere, small, eventually):
    began, events = [], []

    def write(attempt: int):
        began.append(attempt)

    async def awrite(attempt: int):
        began.append(attempt)

    def ended():
        ends = {e["operation"] for e in events if e["event"] == "result"}
        return {e["operation"] for e in events if e["event"] == "tool"} <= ends

    attempt = 0
    with Sandbox(**small, tools=[write, awrite], audit=events.append) as sandbox:

        def call():
            return sandbox.arun_code(f"write({attempt}); awrite({attempt})")

        for _ in cancel_everywhere(call, stride=3):
            eventually(lambda: sandbox._session.activity.is_idle and ended())
            ends = [e for e in events if e["event"] == "result"]
            was_cut_short = bool(ends) and ends[-1]["status"] == "cancelled"
            result = sandbox.run_code("1")
            assert not result.state_lost
            audited = [e["arguments"]["attempt"] for e in events if e["event"] == "tool"]
            assert audited.count(attempt) >= began.count(attempt)
            if was_cut_short and attempt in began:
                assert f"write(attempt={attempt})" in result.render()
            attempt += 1
    assert began


def test_transfer(cancel_everywhere, in_use, tmp_path, eventually):
    async def there_and_back():
        await in_use.files.adownload("large", tmp_path / "large")
        await in_use.files.aupload(tmp_path / "large", "large")

    for _ in cancel_everywhere(there_and_back):
        eventually(lambda: set(os.listdir(tmp_path)) <= {"large"})
        assert all(path.stat().st_size == 1 << 20 for path in tmp_path.iterdir())
        eventually(lambda: [(e, e.size) for e in in_use.files.list()] == [("large", 1 << 20)])


def test_spawn(cancel_everywhere, in_use, eventually):
    async def spawn():
        started.append(await in_use.aspawn("sleep 600"))

    started = []
    for _ in cancel_everywhere(spawn):
        while started:
            started.pop().kill()
        eventually(lambda: in_use._session.activity.is_idle)
    eventually(lambda: "sleep" not in in_use.exec("cat /proc/[0-9]*/comm").stdout)


def test_pause(cancel_everywhere, in_use):
    for _ in cancel_everywhere(in_use.apause):
        assert in_use.run_code("x").value == "42"


def test_fork(cancel_everywhere, in_use):
    others = Leaks()
    for _ in cancel_everywhere(in_use.afork):
        assert others.found() == []
    assert in_use.run_code("x").value == "42"


@pytest.mark.only_on("gvisor")
def test_save_and_load(cancel_everywhere, in_use, backend, tmp_path):
    others, path = Leaks(), tmp_path / "saves/sandbox.save"
    for _ in cancel_everywhere(lambda: in_use.asave(path), stride=3):
        assert others.found() == []
        if path.exists():
            assert (os.listdir(path.parent), zipfile.is_zipfile(path)) == ([path.name], True)
    Sandbox.load(path, backend=backend).close()
    for _ in cancel_everywhere(lambda: Sandbox.aload(path, backend=backend), stride=3):
        assert others.found() == []


def test_close(backend, small, leaks):
    for step in steps(backend):
        sandbox = Sandbox(**small, inputs={"a": b"a"})
        sandbox.run_code("1")
        _, struck = strike(sandbox.aclose, step, lambda caller: caller.cancel())
        assert leaks.found() == []
        if not struck:
            break
