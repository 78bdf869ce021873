"""The Kubernetes backend, on the real cluster of scripts/kubernetes-cluster."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from agent_sandbox import BackendUnavailableError, Pool, Sandbox, SandboxLostError
from agent_sandbox._agents.tool import CodeTool
from agent_sandbox._sandbox.states import State
from agent_sandbox._supervisor import procfs
from tests.cluster.driver import NAMESPACE
from tests.stores.conftest import Chat

pytestmark = pytest.mark.only_on("kubernetes")

OWNER = """
import time
from agent_sandbox import Image, Policy, Sandbox
sandbox = Sandbox(Policy(memory_mb=256), image=Image.minimal(), backend="kubernetes")
sandbox.spawn("sleep 3000")
print(sandbox._session.running_guest.machine.pod.name, flush=True)
time.sleep(3000)
"""


@pytest.fixture(autouse=True)
def _on_a_cluster(backend, kubernetes):
    """Each test here takes `backend`, which selects it."""


@pytest.fixture(scope="module")
def shared(small):
    with Sandbox(**small) as sandbox:
        yield sandbox


def pod_name(sandbox):
    return sandbox._session.running_guest.machine.pod.name


def pod_names(kubernetes):
    return [pod["metadata"]["name"] for pod in kubernetes.get("pods")["items"]]


def doctor(*options, **variables):
    argv = [Path(sys.executable).with_name("agent-sandbox"), "doctor", "--backend", "kubernetes"]
    environment = os.environ | {"COLUMNS": "2000"} | variables
    done = subprocess.run([*argv, *options], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, ""), done.stdout
    return done.stdout


@contextmanager
def applied(kubernetes, api_version, kind, name, **fields):
    kubernetes.apply(
        {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields}
    )
    try:
        yield
    finally:
        kubernetes.kubectl("delete", kind, name)


@contextmanager
def owner_of_a_pod(**variables):
    argv = [sys.executable, "-c", OWNER]
    with subprocess.Popen(argv, env=os.environ | variables, stdout=subprocess.PIPE) as owner:
        try:
            name = owner.stdout.readline().decode().strip()
            assert name
            yield owner, name
        finally:
            owner.kill()


def test_the_pod_has_no_token_and_no_capabilities_and_the_policys_limits(shared, kubernetes):
    status = dict(
        line.split(":\t", 1)
        for line in shared.exec("cat /proc/self/status").stdout.splitlines()
        if ":\t" in line
    )
    assert [int(status[name], 16) for name in ("CapPrm", "CapEff", "CapBnd")] == [0, 0, 0]
    assert shared.exec("ls /run").stdout == "sandbox\n"
    assert "KUBERNETES" not in shared.exec("env").stdout
    pod = kubernetes.get("pod", pod_name(shared))
    limits = pod["spec"]["initContainers"][0]["resources"]["limits"]
    assert limits == {"cpu": "1", "memory": "384Mi"}


def test_the_code_writes_nothing_to_its_nodes_disk(shared, kubernetes):
    assert shared.run_code("import os; os.write(2, b'to the log'); print('to the log')").ok
    for path in (
        "/dev/termination-log",
        "/sandbox-closed/termination-log",
        "/etc/hosts",
        "/proc/1/fd/2",
    ):
        assert not shared.exec(f"echo to the log >>{path}").ok, path
    assert kubernetes.kubectl("logs", pod_name(shared), "--all-containers") == ""


def test_the_code_can_reach_neither_the_link_nor_the_guest_programs_socket(shared):
    for address in ("/run/link", "\0agent-microvm-guest"):
        code = f"import socket; socket.socket(socket.AF_UNIX).connect({address!r})"
        assert shared.run_code(code).error.name in ("FileNotFoundError", "ConnectionRefusedError")
    assert "\0link\0" not in shared.exec("cat /proc/[0-9]*/cmdline").stdout


@pytest.mark.slow
def test_a_restart_of_the_api_server_in_mid_call_loses_nothing(shared, kubernetes, eventually):
    """The server is down for longer than the call's time limit and the host's grace together."""
    content = os.urandom(12 << 20)
    shared.run_code("import time; kept = 7")
    chunks = []
    counting = "for n in range(300):\n    print(n)\n    time.sleep(0.01)\nkept"
    with ThreadPoolExecutor() as threads:
        call = threads.submit(shared.run_code, counting, timeout=20, on_output=chunks.append)
        eventually(lambda: chunks)
        with kubernetes.api_server_down():
            upload = threads.submit(shared.files.write, "large", content)
            time.sleep(35)
            assert not call.done()
    result = call.result()
    assert (result.status, result.value, result.state_lost) == ("ok", "7", False)
    assert result.stdout == "".join(f"{n}\n" for n in range(300))
    upload.result()
    assert shared.files.read("large") == content


def test_an_evicted_pod_is_lost_and_a_store_brings_its_files_back(
    small, kubernetes, tmp_path, eventually
):
    earlier = set(pod_names(kubernetes))

    def evict(chunk):
        if "evict me" in chunk:
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": first}}
            path = f"/api/v1/namespaces/{NAMESPACE}/pods/{first}/eviction"
            kubernetes.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction))

    with Pool(warm=0) as pool:
        tool = CodeTool(**small, pool=pool, store=tmp_path / "store", on_output=evict)
        chat = Chat()

        def run(code):
            call = tool.parse({"code": code}, chat.caller())
            return call.finish(call.decide()).result

        assert run("x = 1; open('notes', 'w').write('kept')").ok
        (first,) = set(pod_names(kubernetes)) - earlier
        lost = run("import time; print('evict me'); time.sleep(100)")
        assert (lost.status, lost.stdout) == ("lost", "evict me\n")
        assert "evicted" in lost.error.message
        after = run("open('notes').read(), 'x' in dir()")
        assert (after.value, after.state_lost) == ("('kept', False)", True)
        assert "files are here" in after.render()
        (second,) = set(pod_names(kubernetes)) - earlier - {first}
        pod = kubernetes.get("pod", second)
        assert kubernetes.pids_on_node(pod)
    eventually(lambda: second not in pod_names(kubernetes), seconds=120)
    assert kubernetes.pids_on_node(pod) == []


def test_a_pod_that_has_a_network_of_its_own_is_refused(sandbox, kubernetes):
    refusal = r"network of its own: it reached '198\.51"
    with (
        kubernetes.network_policies_ignored(),
        pytest.raises(BackendUnavailableError, match=refusal),
    ):
        sandbox.run_code("1")


@pytest.mark.slow
def test_a_network_policy_that_allows_something_is_refused(sandbox, kubernetes):
    spec = {"podSelector": {}, "policyTypes": ["Egress"], "egress": [{"ports": [{"port": 53}]}]}
    with (
        applied(kubernetes, "networking.k8s.io/v1", "NetworkPolicy", "dns", spec=spec),
        pytest.raises(BackendUnavailableError, match="network policy 'dns' gives"),
    ):
        sandbox.run_code("1")


@pytest.mark.slow
def test_a_runtime_class_that_only_has_gvisors_name_shares_the_kernel(
    make_sandbox, kubernetes, monkeypatch
):
    monkeypatch.setenv("AGENT_SANDBOX_KUBERNETES_RUNTIME_CLASS", "gvisor-by-name")
    with (
        applied(kubernetes, "node.k8s.io/v1", "RuntimeClass", "gvisor-by-name", handler="runc"),
        pytest.raises(BackendUnavailableError, match=r"gives 'shared-kernel'.*min_isolation"),
    ):
        make_sandbox(min_isolation="userspace-kernel").run_code("1")


@pytest.mark.slow
def test_a_pod_that_dies_while_idle_says_so_and_the_next_has_the_inputs(
    make_sandbox, kubernetes, eventually
):
    sandbox = make_sandbox(inputs={"a": b"again"})
    sandbox.run_code("x = 1")
    pids = kubernetes.pids_on_node(kubernetes.get("pod", pod_name(sandbox)))
    kubernetes.on_node(f"kill -KILL {' '.join(pids)}; true")
    eventually(lambda: sandbox._session.state is State.LOST, seconds=120)
    result = sandbox.run_code("open('/inputs/a').read()")
    assert (result.value, result.state_lost) == ("'again'", True)


@pytest.mark.slow
def test_a_pod_on_a_lost_node_is_lost_and_removed(sandbox, kubernetes, monkeypatch, eventually):
    monkeypatch.setenv("AGENT_SANDBOX_KUBERNETES_LEASE_SECONDS", "20")
    sandbox.run_code("1")
    pod = kubernetes.get("pod", pod_name(sandbox))
    with kubernetes.node_cut_off():
        with pytest.raises(SandboxLostError, match="out of reach for 20 s"):
            sandbox.files.read("a")
        assert pod["metadata"]["name"] not in pod_names(kubernetes)
    eventually(lambda: not kubernetes.pids_on_node(pod), seconds=180)


@pytest.mark.slow
def test_a_connection_that_goes_silent_for_a_while_loses_nothing(shared, kubernetes):
    shared.run_code("kept = 8")
    with ThreadPoolExecutor() as threads, kubernetes.node_cut_off():
        call = threads.submit(shared.run_code, "kept", timeout=10)
        time.sleep(36)
        assert not call.done()
    assert call.result().value == "8"


@pytest.mark.slow
def test_a_killed_owners_pod_is_deleted(kubernetes, eventually):
    with owner_of_a_pod() as (owner, name):
        owner.kill()
    eventually(lambda: name not in pod_names(kubernetes))


def test_a_pod_ends_by_itself_when_its_owners_whole_host_is_lost(kubernetes, eventually):
    variables = {
        "AGENT_SANDBOX_KUBERNETES_LEASE_SECONDS": "20",
    }
    with owner_of_a_pod(**variables) as (owner, name):
        pod = kubernetes.get("pod", name)
        owner.send_signal(signal.SIGSTOP)
        for pid in procfs.family(owner.pid)[1:]:
            os.kill(pid, signal.SIGKILL)
    eventually(lambda: not kubernetes.pids_on_node(pod), seconds=120)
    eventually(lambda: kubernetes.get("pod", name)["status"]["phase"] == "Succeeded")
    # The next application to ask for a pod removes the record, once it is old enough.
    time.sleep(21)
    doctor(AGENT_SANDBOX_KUBERNETES_IMAGE="localhost/absent")
    eventually(lambda: name not in pod_names(kubernetes))


def test_doctor_names_each_missing_permission(kubernetes):
    said = doctor(KUBECONFIG=str(kubernetes.kubeconfig_for("stranger")))
    assert "create pods, get pods" in said
    assert "create pods/exec, list events, list networkpolicies" in said
    assert "agent-sandbox kubernetes manifests" in said


def test_the_manifests_allow_nothing_beyond_the_namespaces_pods(kubernetes):
    def may(*request):
        return subprocess.run(["kubectl", "auth", "can-i", "--quiet", *request]).returncode == 0

    assert may("create", "pods", "-n", NAMESPACE)
    assert not may("create", "pods", "-n", "default")
    assert not may("get", "secrets", "-n", NAMESPACE)
    assert not may("delete", "networkpolicies", "-n", NAMESPACE)
    argv = ["kubectl", "run", "root", "--image=localhost/pause:1", "-n", NAMESPACE]
    assert "violates PodSecurity" in subprocess.run(argv, capture_output=True, text=True).stderr


def test_doctor_explains_an_image_that_cannot_be_pulled():
    said = doctor("--image", "data-science")
    assert "cannot pull localhost/sandbox:" in said
    assert "agent-sandbox kubernetes image" in said


def test_doctor_explains_a_quota(kubernetes, eventually):
    with applied(
        kubernetes, "v1", "ResourceQuota", "small", spec={"hard": {"limits.memory": "100Mi"}}
    ):
        eventually(lambda: kubernetes.get("resourcequota", "small")["status"])
        said = doctor()
    assert "exceeded quota: small" in said
    assert "Raise the namespace's quota" in said


def test_doctor_explains_a_pending_pod(kubernetes):
    kubernetes.kubectl("cordon", "node")
    try:
        said = doctor(AGENT_SANDBOX_KUBERNETES_WAIT_SECONDS="5")
    finally:
        kubernetes.kubectl("uncordon", "node")
    assert "still pending after 5 s, because no node takes it" in said
    assert "unschedulable" in said


def test_doctor_explains_a_missing_runtime_class():
    said = doctor(AGENT_SANDBOX_KUBERNETES_RUNTIME_CLASS="absent")
    assert 'RuntimeClass "absent" not found' in said
    assert "kubectl get runtimeclass" in said


@pytest.mark.slow
def test_doctor_explains_a_runtime_that_the_node_lacks(kubernetes):
    with applied(kubernetes, "node.k8s.io/v1", "RuntimeClass", "kata", handler="kata"):
        said = doctor(
            AGENT_SANDBOX_KUBERNETES_RUNTIME_CLASS="kata",
            AGENT_SANDBOX_KUBERNETES_WAIT_SECONDS="30",
        )
    assert 'no runtime for "kata" is configured' in said


def test_an_application_in_a_pod_uses_its_own_token(kubernetes, tmp_path):
    token = json.loads(Path(os.environ["KUBECONFIG"]).read_text())["users"][0]["user"]["token"]
    folder = "/run/secrets/kubernetes.io/serviceaccount"
    as_in_a_pod = f"""
        mount -t tmpfs run /run && mkdir -p {folder} && printf %s {token} >{folder}/token &&
        cp $TEST_CLUSTER/ca.pem {folder}/ca.crt && exec "$@"
    """
    code = (
        "from agent_sandbox._backends.kubernetes.backend import BACKEND; print(BACKEND.provision())"
    )
    environment = os.environ | {"KUBECONFIG": "", "HOME": str(tmp_path)}
    environment |= {"KUBERNETES_SERVICE_HOST": "192.0.2.1", "KUBERNETES_SERVICE_PORT": "443"}
    argv = ["unshare", "--mount", "sh", "-c", as_in_a_pod, "sh", sys.executable, "-c", code]
    done = subprocess.run(argv, env=environment, capture_output=True, text=True)
    assert (done.stderr, done.stdout[:3]) == ("", "v1.")
