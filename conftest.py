"""The tiers, and fixtures for every test folder. CONTRIBUTING.md describes the tiers.

A test that takes `backend` runs once on each backend that `--backend` names.
"""

import os

# Before any framework is imported: the tests talk to nothing but loopback and package managers.
os.environ.update(
    AGENT_SANDBOX_DOWNLOADS="0",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    RAY_USAGE_STATS_ENABLED="0",
    AGENT_SANDBOX_CONTAINER_ENGINE="podman",  # never the daemon of whoever runs the tests
)
os.environ.pop("AGENT_SANDBOX_BACKEND", None)

import gc
import shutil
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from agent_sandbox import BackendUnavailableError, Image, Policy, Pool, Sandbox
from agent_sandbox._backends.capabilities import Capability
from agent_sandbox._backends.registry import backend_named, backend_names

# Each size of guest costs a boot, which is slow on an emulated host, so tests keep to these two.
MINIMAL_MB = 256
DATA_MB = 512

# A test that uses one of these fixtures starts a guest, so it needs no `guest` marker.
GUEST_FIXTURES = {"audited", "backend", "cli", "options", "running_guests"}
# These folders import whole agent frameworks, which takes too long for the unit tier.
GUEST_FOLDERS = ("cookbook/", "integrations/")


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=backend_names(),
        help="test this backend, and fail if it cannot start (default: gVisor, and Firecracker "
        "where there is KVM)",
    )
    parser.addoption("--guests-only", action="store_true", help="only tests that take `backend`")
    parser.addoption("--allow-root", action="store_true", help="give hostile guests allow_root")
    parser.addoption("--slow", action="store_true", help="also the tests that are marked slow")
    parser.addoption(
        "--fuzz",
        type=int,
        metavar="N",
        help="N random inputs for each property, in place of 20 fixed ones (100 with --slow)",
    )


def pytest_configure(config):
    if not config.getoption("--guests-only"):  # The import is slow on an emulated host.
        from hypothesis import HealthCheck, settings

        count = config.getoption("--fuzz")
        fixed_count = 100 if config.getoption("--slow") else 20
        settings.register_profile(
            "ours",
            max_examples=count or fixed_count,
            derandomize=not count,
            database=None,
            deadline=None,
            suppress_health_check=[HealthCheck.too_slow],
        )
        settings.load_profile("ours")


def _why_not_firecracker():
    try:
        backend_named("firecracker").check_host()
    except BackendUnavailableError as error:
        return str(error)
    return None


def _backends(config):
    if chosen := config.getoption("--backend"):
        return chosen
    return ["gvisor"] if _why_not_firecracker() else ["firecracker", "gvisor"]


def _missing_capabilities(backend):
    return set(Capability) - backend_named(backend).capabilities.supported


def _curl_is_left_out(config):
    """An image copies the host's curl, and a bare system has none. With --slow it must have one."""
    return not config.getoption("--slow") and not shutil.which("curl")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The frameworks' modules never become garbage, and searching them for it is slow."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", _backends(metafunc.config), scope="session")


def _tier_of(item):
    if item.get_closest_marker("contract"):
        return "contract"
    # The guest tier runs on gVisor alone, so it would never run a test that excludes gVisor.
    only_on = item.get_closest_marker("only_on")
    if only_on and "gvisor" not in only_on.args:
        return "contract"
    if item.get_closest_marker("guest") or item.get_closest_marker("slow"):
        return "guest"
    if GUEST_FIXTURES.intersection(item.fixturenames) or item.nodeid.startswith(GUEST_FOLDERS):
        return "guest"
    return "unit"


def pytest_itemcollected(item):
    item.add_marker(_tier_of(item))


def pytest_collection_modifyitems(config, items):
    leave_out_curl = _curl_is_left_out(config)

    def wanted(item):
        if leave_out_curl and item.get_closest_marker("uses_curl"):
            return False
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            return False
        # Where a backend lacks a feature, another test asserts that it is refused.
        needs = item.get_closest_marker("needs")
        if needs and _missing_capabilities(item.callspec.params["backend"]) & set(needs.args):
            return False
        only = item.get_closest_marker("only_on")
        if only and item.callspec.params["backend"] not in only.args:
            return False
        # A pod's processes are on another host. tests/backends/test_kubernetes.py has these cases.
        is_in_pod = (
            "backend" in item.fixturenames and item.callspec.params["backend"] == "kubernetes"
        )
        if is_in_pod and "running_guests" in item.fixturenames:
            return False
        return "backend" in item.fixturenames or not config.getoption("--guests-only")

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def pytest_terminal_summary(terminalreporter, config):
    if _curl_is_left_out(config):
        terminalreporter.write_line("The tests that use curl were left out: this host has none.")
    if config.getoption("--backend"):
        return
    if reason := _why_not_firecracker():
        terminalreporter.write_line(
            f"Firecracker was left out: {reason} `scripts/test --ci` runs it on an emulated host."
        )


@pytest.fixture(scope="session", autouse=True)
def _own_key_for_saves(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session", autouse=True)
def _unit_cache(request, tmp_path_factory):
    """Under `-m unit`, an empty cache, in which any guest would first have to build its image."""
    if request.config.getoption("markexpr") != "unit":
        return None
    cache = tmp_path_factory.mktemp("unit-cache")
    os.environ["AGENT_SANDBOX_HOME"] = str(cache)
    return cache


@pytest.fixture(autouse=True)
def _unit_test_builds_no_image(_unit_cache):
    """Looks at the cache and not at calls, so that it also sees what a child process does."""
    yield
    if _unit_cache and any(_unit_cache.glob("layers/*")):
        shutil.rmtree(_unit_cache / "layers")  # Otherwise the next test would be blamed too.
        pytest.fail("A unit test built an image or started a guest. Give it the `guest` marker.")


@pytest.fixture(scope="session")
def small(backend):
    """Arguments for a sandbox or a tool with the minimal image on this backend."""
    return {"policy": Policy(memory_mb=MINIMAL_MB), "image": Image.minimal(), "backend": backend}


@pytest.fixture(scope="session")
def coding(backend):
    """The coding image, built before any test points the host's installers elsewhere."""
    backend_named(backend).prepare(Image.coding())
    return Image.coding()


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
        while True:
            if value := condition():
                return value
            assert time.monotonic() < deadline, "it did not happen in time"
            time.sleep(0.05)

    return wait


@pytest.fixture(scope="session")
def running_guests():
    """Lists the process ids of a process's guests: each VMM, or a container's first process."""
    from agent_sandbox._supervisor import procfs

    def read(pid, name):
        try:
            return Path(f"/proc/{pid}/{name}").read_bytes()
        except OSError:
            return b""

    def running(program, pids):
        return [pid for pid in pids if program in read(pid, "cmdline")]

    def find(owner=None):
        children = procfs.children(owner or os.getpid())
        on_nodes = [pid for node in running(b"RayParams", children) for pid in procfs.family(node)]
        supervisors = running(b"_supervisor.main", children + on_nodes)
        guests = [pid for supervisor in supervisors for pid in procfs.children(supervisor)]
        # A container is no child of ours, but its inputs are in our supervisor's folder.
        for supervisor in supervisors:
            last_argument = read(supervisor, "cmdline").rstrip(b"\0").rpartition(b"\0")[2]
            folder = b"/%s/" % os.path.basename(last_argument)
            inits = running(b"sandbox-init\0pipes", filter(str.isdigit, os.listdir("/proc")))
            guests += [int(pid) for pid in inits if folder in read(pid, "mountinfo")]
        return guests

    return find


@pytest.fixture(scope="session")
def lacks(backend):
    """The capabilities that the backend does not declare. A test then asserts the refusal."""
    return _missing_capabilities(backend)


@pytest.fixture
def traces(monkeypatch):
    """An OpenTelemetry provider that keeps spans in memory, for this test alone."""
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider = TracerProvider(shutdown_on_exit=False)
    exporter = InMemorySpanExporter()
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
