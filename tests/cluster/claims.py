"""Claims from a warm pool. They need Agent Sandbox's controller, which no package provides.

So pytest collects this file only by name. CONTRIBUTING.md says how to run it.
"""

import os
import signal
import time

import pytest

from agent_sandbox import BackendUnavailableError
from agent_sandbox._supervisor import procfs
from tests.backends.test_kubernetes import owner_of_a_pod, pod_name, pod_names

pytestmark = pytest.mark.only_on("kubernetes")
LEASE = "AGENT_SANDBOX_KUBERNETES_LEASE_SECONDS"


@pytest.fixture(scope="module", autouse=True)
def warm_pool(backend, kubernetes, tmp_path_factory):
    policy = tmp_path_factory.mktemp("policy") / "policy.toml"
    policy.write_text("memory_mb = 256")
    kubernetes.apply_manifests("--warm", "1", "--minimal", "--policy", policy)
    (pool,) = kubernetes.get("sandboxwarmpools")["items"]
    yield pool["metadata"]["name"]
    kubernetes.kubectl("delete", "sandboxwarmpools,sandboxtemplates", "--all")


@pytest.fixture
def warm_pods(kubernetes, eventually):
    eventually(lambda: not claims(kubernetes), 120)
    eventually(
        lambda: (
            kubernetes.get("sandboxwarmpools")["items"][0].get("status", {}).get("readyReplicas")
        ),
        300,
    )
    return pod_names(kubernetes)


def claims(kubernetes):
    return kubernetes.get("sandboxclaims")["items"]


def test_a_sandbox_takes_a_warm_pod_and_keeps_it_past_its_lease(
    make_sandbox, kubernetes, warm_pods, monkeypatch, eventually
):
    monkeypatch.setenv(LEASE, "20")
    sandbox = make_sandbox(inputs={"a": b"given"}, env={"NAME": "set"}, max_processes=20)
    code = "import os, resource; open('/inputs/a').read(), os.environ['NAME'], resource.getrlimit(resource.RLIMIT_NPROC)"
    assert sandbox.run_code(code).value == "('given', 'set', (21, 21))"
    name = pod_name(sandbox)
    assert name in warm_pods
    time.sleep(45)
    result = sandbox.run_code("os.environ['NAME']")
    assert (result.value, result.state_lost) == ("'set'", False)
    sandbox.close()
    assert claims(kubernetes) == []
    eventually(lambda: name not in pod_names(kubernetes), 120)


def test_a_sandbox_of_another_size_gets_a_plain_pod(make_sandbox, kubernetes, warm_pods):
    sandbox = make_sandbox(disk_mb=8)
    assert sandbox.run_code("1").ok
    assert pod_name(sandbox) not in warm_pods
    assert claims(kubernetes) == []


def test_a_pod_that_the_controller_replaces_is_lost(sandbox, kubernetes, warm_pods):
    sandbox.run_code("x = 1")
    kubernetes.kubectl("delete", "pod", pod_name(sandbox))
    result = sandbox.run_code("x")
    assert (result.ok, result.state_lost) == (False, True)


def test_a_killed_owners_claim_is_deleted(kubernetes, warm_pods, eventually):
    with owner_of_a_pod() as (owner, name):
        assert name in warm_pods
        owner.kill()
    eventually(lambda: not claims(kubernetes) and name not in pod_names(kubernetes))


def test_a_claim_expires_when_its_owners_whole_host_is_lost(kubernetes, warm_pods, eventually):
    with owner_of_a_pod(**{LEASE: "20"}) as (owner, name):
        owner.send_signal(signal.SIGSTOP)
        for pid in procfs.family(owner.pid)[1:]:
            os.kill(pid, signal.SIGKILL)
    assert len(claims(kubernetes)) == 1
    eventually(lambda: not claims(kubernetes) and name not in pod_names(kubernetes), 120)


def test_a_template_that_was_weakened_is_refused(sandbox, kubernetes, warm_pool, eventually):
    path = "/spec/podTemplate/spec/automountServiceAccountToken"
    patch = f'[{{"op": "replace", "path": "{path}", "value": true}}]'
    kubernetes.kubectl("patch", "sandboxtemplate", warm_pool, "--type=json", "--patch", patch)
    kubernetes.kubectl("delete", "sandboxes", "--all")
    with pytest.raises(BackendUnavailableError, match="automountServiceAccountToken, volumes"):
        sandbox.run_code("1")
