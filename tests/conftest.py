"""What the container, Ray and Kubernetes backends need around them: an image, or a cluster."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest

from agent_sandbox import Image
from agent_sandbox._backends.container.engine import find_engine
from agent_sandbox._backends.kubernetes.backend import Kubernetes
from agent_sandbox._cache.cache import digest
from agent_sandbox._images.base import base_layer
from agent_sandbox._images.programs import program_layers
from agent_sandbox._images.rootfs import build_rootfs
from agent_sandbox._supervisor import procfs
from tests.cluster.driver import REPOSITORY, KubernetesCluster
from tests.socks_proxy import socks_proxy  # noqa: F401

# Even with the dashboard and usage statistics off, Ray's API server asks for a cloud's metadata.
# Its nodes are made as `ray.cluster_utils` makes them, but each in a process of its own.
RAY_NODE = """
import json, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
Node.start_api_server = lambda *_, **__: None
settings = json.loads(sys.argv[1])
node = Node(RayParams(**settings), head="gcs_address" not in settings)
print(node.node_id, flush=True)
signal.pause()
"""
RAY_ADDRESS = "127.0.0.1:6379"


@pytest.fixture(scope="session", autouse=True)
def backend_services(request):
    """Sets up what the chosen backends need before any test uses them."""
    chosen = request.config.getoption("--backend") or ()
    fixtures = {"container": "container_base", "ray": "cluster", "kubernetes": "kubernetes"}
    for backend, fixture in fixtures.items():
        if backend in chosen:
            request.getfixturevalue(fixture)


@pytest.fixture(scope="session")
def container_base(request, tmp_path_factory):
    """Stands in for a Python image from a registry: a system with nothing of this library's."""
    programs = ("node", "Rscript") if request.config.getoption("--slow") else ()
    layers = [base_layer().name] + [layer.name for layer in program_layers(programs)]
    name = f"localhost/agent-microvm-test-base:{digest(layers)}"
    engine = find_engine()
    if engine.inspect(name) is None:
        tree = build_rootfs(Image([], programs=programs)).tree
        ours = ("usr/local/lib/sandbox", "usr/sbin/sandbox-init", "workspace", "outputs", "inputs")
        archive = tmp_path_factory.mktemp("base") / "base.tar"
        options = ["--owner=0", "--group=0"] + [f"--exclude=./{path}" for path in ours]
        subprocess.run(["tar", "-C", tree, *options, "-cf", archive, "."], check=True)
        engine.call("import", "--change=ENV PATH=/usr/local/bin:/usr/bin", archive, name)
        archive.unlink()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AGENT_SANDBOX_CONTAINER_BASE", name)
        yield name


class Cluster:
    """A head that takes no work, and nodes that do."""

    def __init__(self, folder):
        self._folder = folder
        self._processes = []
        self.nodes = {}

    def start_head(self):
        self._start({"gcs_server_port": 6379, "num_cpus": 0, "no_monitor": True}, {})

    def add_node(self, cpus=16, memory_mb=8192, **variables):
        """Returns Ray's id for it. The keywords set AGENT_SANDBOX_ variables there."""
        settings = {"gcs_address": RAY_ADDRESS, "num_cpus": cpus, "memory": memory_mb << 20}
        variables = {"BACKEND": "gvisor"} | variables
        node = self._start(settings, {f"AGENT_SANDBOX_{k}": str(v) for k, v in variables.items()})
        self.nodes[node] = self._processes[-1]
        self._wait_until_known(node)
        return node

    def _wait_until_known(self, node):
        """On older releases a node starts before it has joined the cluster."""
        import ray

        deadline = time.monotonic() + 60
        while node not in {each["NodeID"] for each in ray.nodes()}:
            assert time.monotonic() < deadline, "a node did not join"
            time.sleep(0.1)

    def node_of(self, pid):
        (node,) = [n for n, process in self.nodes.items() if pid in procfs.family(process.pid)]
        return node

    def kill_node(self, node):
        """Kills all of its processes at once, as a power cut would."""
        self._kill(self.nodes.pop(node))

    def stop(self):
        for process in reversed(self._processes):
            self._kill(process)

    def _start(self, settings, variables):
        settings |= {"node_ip_address": "127.0.0.1", "temp_dir": str(self._folder)}
        settings |= {"object_store_memory": 10**8, "include_dashboard": False}
        settings |= {"include_log_monitor": False, "min_worker_port": 0, "max_worker_port": 0}
        argv = [sys.executable, "-c", RAY_NODE, json.dumps(settings)]
        for _ in range(3):  # Ray gives a node a fixed 30 s to start, which a busy host may miss.
            env = os.environ | variables
            process = subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, text=True)
            self._processes.append(process)
            if node := process.stdout.readline().strip():
                return node
            self._kill(process)
        pytest.fail("a node did not start")

    def _kill(self, process):
        if process.poll() is None:
            for pid in procfs.family(process.pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            process.wait()
            process.stdout.close()


@pytest.fixture(scope="session")
def cluster():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], (
        "Ray is tested only where it can reach nothing: run pytest by scripts/loopback-only."
    )
    folder = Path(tempfile.mkdtemp(prefix="ray"))  # The path of a Unix socket must be short.
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "RAY_ADDRESS": RAY_ADDRESS,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            # Despite its name, this keeps Ray from dialling a public address to learn its own.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_num_workers_soft_limit": "1",
            "RAY_health_check_initial_delay_ms": "10000",
            "RAY_health_check_period_ms": "1000",
        }.items():
            patch.setenv(name, value)
        import ray

        cluster = Cluster(folder)
        try:
            cluster.start_head()
            ray.init(log_to_driver=False)
            for _ in range(2):
                cluster.add_node()
            yield cluster
        finally:
            ray.shutdown()
            cluster.stop()
            shutil.rmtree(folder)


@pytest.fixture(scope="session")
def kubernetes():
    """The tests have only the permissions that the manifests give, and every image is pushed."""
    cluster = KubernetesCluster()
    prepare = Kubernetes.prepare

    def push_and_prepare(backend, image, min_isolation=None):
        cluster.push(image)
        return prepare(backend, image, min_isolation)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AGENT_SANDBOX_KUBERNETES_IMAGE", REPOSITORY)
        patch.setenv("KUBECONFIG", str(cluster.kubeconfig_for("app")))
        patch.setattr(Kubernetes, "prepare", push_and_prepare)
        cluster.apply_manifests()
        cluster.push(Image.minimal())
        yield cluster
