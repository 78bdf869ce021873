"""Fixtures for every test folder. A test that takes `backend` runs once on each backend."""

import os

# Before any framework is imported: the tests talk to nothing but loopback and package managers.
os.environ.update(
    AGENT_SANDBOX_DOWNLOADS="0",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    RAY_USAGE_STATS_ENABLED="0",
)
os.environ.pop("AGENT_SANDBOX_BACKEND", None)

import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from agent_sandbox import BackendUnavailableError, Image, Policy, Pool, Sandbox
from agent_sandbox._backends import NAMES, backend_named

# Each size of guest costs a boot, which is slow on an emulated host, so tests keep to these two.
MINIMAL_MB = 256
DATA_MB = 512


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=NAMES,
        help="test this backend, and fail if it cannot start (default: gVisor, and Firecracker "
        "where there is KVM)",
    )
    parser.addoption("--guests-only", action="store_true", help="only tests that take `backend`")
    parser.addoption("--slow", action="store_true", help="also the tests that are marked slow")


def _why_not_firecracker():
    try:
        backend_named("firecracker").check_host()
    except BackendUnavailableError as error:
        return str(error)
    return None


def _backends(config):
    default = ["gvisor"] if _why_not_firecracker() else ["firecracker", "gvisor"]
    return config.getoption("--backend") or default


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", _backends(metafunc.config), scope="session")


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            return False
        return "backend" in item.fixturenames or not config.getoption("--guests-only")

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("--backend") and (reason := _why_not_firecracker()):
        terminalreporter.write_line(
            f"Firecracker was left out: {reason} scripts/test runs it on an emulated host."
        )


@pytest.fixture(scope="session")
def small(backend):
    """Arguments for a sandbox or a tool with the minimal image on this backend."""
    return {"policy": Policy(memory_mb=MINIMAL_MB), "image": Image.minimal(), "backend": backend}


@pytest.fixture
def make_sandbox(backend):
    """Makes sandboxes that close with the test. Keywords that name a limit go to the policy."""
    with ExitStack() as stack:

        def make(**arguments):
            limits = {
                name: arguments.pop(name) for name in Policy.model_fields if name in arguments
            }
            image = arguments.pop("image", Image.minimal())
            limits.setdefault("memory_mb", MINIMAL_MB if image == Image.minimal() else DATA_MB)
            sandbox = Sandbox(Policy(**limits), image=image, backend=backend, **arguments)
            stack.callback(sandbox.close)
            return sandbox

        yield make


@pytest.fixture
def sandbox(make_sandbox):
    return make_sandbox()


@pytest.fixture
def pool():
    with Pool(warm=0) as pool:
        yield pool


@pytest.fixture
def options(request, pool):
    """A tool's arguments: on each backend if the test takes `backend`, else on gVisor."""
    backend = request.getfixturevalue("backend") if "backend" in request.fixturenames else "gvisor"
    policy = Policy(memory_mb=MINIMAL_MB)
    return {"policy": policy, "image": Image.minimal(), "backend": backend, "pool": pool}


@pytest.fixture(scope="session")
def eventually():
    """Waits for something that has no event to wait on, and returns it."""

    def wait(condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert time.monotonic() < deadline, "it did not happen in time"
            time.sleep(0.05)
        return value

    return wait


@pytest.fixture(scope="session")
def running_guests():
    """Lists the process ids of the VMMs that belong to a process, by default this one."""
    from agent_sandbox._warden import procfs

    def is_warden(pid):
        try:
            return b"_warden.main" in Path(f"/proc/{pid}/cmdline").read_bytes()
        except OSError:
            return False

    def find(owner=None):
        wardens = filter(is_warden, procfs.children(owner or os.getpid()))
        return [pid for warden in wardens for pid in procfs.children(warden)]

    return find


@pytest.fixture
def traces(monkeypatch):
    """An OpenTelemetry provider that keeps spans in memory, for this test alone."""
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr("opentelemetry.trace.get_tracer_provider", lambda: provider)
    monkeypatch.delenv("AGENT_SANDBOX_OTEL", raising=False)

    def ours():
        return [s for s in exporter.get_finished_spans() if s.name.startswith("agent_sandbox.")]

    def family():
        """Each of the library's spans and its parent, by name."""
        finished = exporter.get_finished_spans()
        names = {s.context.span_id: s.name.removeprefix("agent_sandbox.") for s in finished}
        return [(names[s.context.span_id], s.parent and names[s.parent.span_id]) for s in ours()]

    span = provider.get_tracer("tests").start_as_current_span
    return SimpleNamespace(provider=provider, span=span, ours=ours, family=family)
