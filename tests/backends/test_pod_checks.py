"""What the Kubernetes backend decides without a cluster: settings, confinement, and the commands."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import yaml

from agent_sandbox import BackendUnavailableError, Image, InvalidArgumentError, Policy, Sandbox
from agent_sandbox._backends.base import Resources
from agent_sandbox._backends.kubernetes.confinement import require_confinement, require_no_traffic
from agent_sandbox._backends.kubernetes.images import tag_of
from agent_sandbox._backends.kubernetes.pod_spec import PodSpec
from agent_sandbox._backends.kubernetes.settings import Settings

PREFIX = "AGENT_SANDBOX_KUBERNETES_"
DENY_ALL = {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}
ALLOW_OUT = {"policyTypes": ["Egress"], "egress": [{}]}


@pytest.fixture(autouse=True)
def _settings(monkeypatch, tmp_path):
    monkeypatch.setenv(f"{PREFIX}IMAGE", "localhost:5000/team/sandbox")
    monkeypatch.setenv(f"{PREFIX}RUNTIME_CLASS", "gvisor")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))


def pod():
    return PodSpec(Settings.from_environment(), "tag", Resources(1, 896, 128)).as_json()


def guest(spec):
    return spec["initContainers"][0]


def command(*arguments):
    argv = [Path(sys.executable).with_name("agent-sandbox"), "kubernetes", *arguments]
    return subprocess.run(argv, capture_output=True, text=True)


def test_a_pod_is_asked_for_with_no_token_no_capabilities_and_every_limit():
    spec = pod()
    assert spec["automountServiceAccountToken"] is False
    for container in (*spec["initContainers"], *spec["containers"]):
        assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert guest(spec)["resources"]["limits"] == {"cpu": "1", "memory": "1024Mi"}
    assert spec["volumes"][0]["emptyDir"] == {"medium": "Memory", "sizeLimit": "128Mi"}


def test_a_pod_may_differ_in_what_does_not_confine_it():
    actual = pod() | {"nodeSelector": {"pool": "sandboxes"}}
    guest(actual)["image"] = "localhost/mirror/sandbox:tag"
    guest(actual)["resources"] = {"limits": {"cpu": "1000m", "memory": "1Gi"}}
    assert guest(actual) != guest(pod())
    assert require_confinement(actual, pod()) is None


CHANGES = {
    "hostNetwork": lambda spec: spec.update(hostNetwork=True),
    "shareProcessNamespace": lambda spec: spec.update(shareProcessNamespace=True),
    "runtimeClassName": lambda spec: spec.pop("runtimeClassName"),
    "automountServiceAccountToken": lambda spec: spec.pop("automountServiceAccountToken"),
    "volumes": lambda spec: spec["volumes"].append({"name": "token", "projected": {}}),
    "containers": lambda spec: spec["containers"].append({"name": "mesh-proxy"}),
    "limits": lambda spec: guest(spec)["resources"]["limits"].pop("memory"),
    "capabilities": lambda spec: guest(spec)["securityContext"]["capabilities"].update(
        add=["NET_RAW"]
    ),
    "privileged": lambda spec: guest(spec)["securityContext"].update(privileged=True),
    "volumeMounts": lambda spec: guest(spec)["volumeMounts"][-1].pop("readOnly"),
    "env": lambda spec: guest(spec).update(envFrom=[{"secretRef": {"name": "keys"}}]),
    "lifecycle": lambda spec: guest(spec).update(lifecycle={"postStart": {}}),
    "restartPolicy": lambda spec: guest(spec).pop("restartPolicy"),
}


@pytest.mark.parametrize("field", CHANGES)
def test_a_pod_that_was_changed_is_refused(field):
    actual = pod()
    CHANGES[field](actual)
    with pytest.raises(BackendUnavailableError, match=field):
        require_confinement(actual, pod())


def refusal_for(*specs):
    policies = [{"metadata": {"name": "some"}, "spec": spec} for spec in specs]
    try:
        require_no_traffic(policies, {"role": "guest"})
    except BackendUnavailableError as error:
        return str(error)
    return ""


def test_all_traffic_must_be_denied_in_both_directions():
    assert refusal_for(DENY_ALL) == ""
    assert "no network policy denies" in refusal_for()
    assert "no network policy denies" in refusal_for(DENY_ALL | {"policyTypes": ["Ingress"]})
    assert "'some' gives" in refusal_for(DENY_ALL | {"ingress": [{}]})


@pytest.mark.parametrize(
    ("selector", "applies"),
    [
        ({}, True),
        ({"matchLabels": {"role": "guest"}}, True),
        ({"matchLabels": {"role": "web"}}, False),
        ({"matchExpressions": [{"key": "role", "operator": "In", "values": ["guest"]}]}, True),
        ({"matchExpressions": [{"key": "role", "operator": "NotIn", "values": ["guest"]}]}, False),
        ({"matchExpressions": [{"key": "other", "operator": "NotIn", "values": ["a"]}]}, True),
        ({"matchExpressions": [{"key": "other", "operator": "Exists"}]}, False),
        ({"matchExpressions": [{"key": "other", "operator": "DoesNotExist"}]}, True),
    ],
)
def test_a_policy_that_allows_traffic_counts_if_it_selects_the_pod(selector, applies):
    assert bool(refusal_for(DENY_ALL, ALLOW_OUT | {"podSelector": selector})) == applies


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("IMAGE", "localhost/sandbox:latest"),
        ("IMAGE", "localhost/sandbox "),
        ("NAMESPACE", "../default"),
        ("RUNTIME_CLASS", "gVisor"),
        ("WAIT_SECONDS", "soon"),
        ("LEASE_SECONDS", "1"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(PREFIX + name, value)
    with pytest.raises(InvalidArgumentError, match=PREFIX + name):
        Sandbox(backend="kubernetes").run_code("1")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "missing"),
        ("", "no current-context"),
        ("token: [made-up", "line 1"),
        ("current-context: gone", "contexts"),
    ],
)
def test_a_bad_kubeconfig_is_named_and_not_quoted(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "kubeconfig").write_text(content)
    with pytest.raises(BackendUnavailableError, match=f"no credentials from {tmp_path}") as caught:
        Sandbox(backend="kubernetes").run_code("1")
    assert cause in str(caught.value)
    assert "made-up" not in str(caught.value)


@pytest.mark.parametrize(
    "limits",
    [{"allow_root": True}, {"allow_programs": ["ls"]}, {"disk_mb": 8192, "memory_mb": 512}],
)
def test_what_a_pod_cannot_do_is_refused(limits):
    with pytest.raises(BackendUnavailableError, match=next(iter(limits))):
        Sandbox(Policy(**limits), backend="kubernetes").run_code("1")


def test_the_tag_follows_the_description(tmp_path):
    images = [Image(), Image.minimal(), Image.debian(), Image.debian(["jq"]), Image(preload=[])]
    images += [Image(files={"/opt/a": content}) for content in (b"1", b"2")]
    assert len(set(map(tag_of, images))) == len(images)
    assert tag_of(Image(["a", "b"])) == tag_of(Image(["b", "a"]))


def test_the_manifests_have_a_warm_pool_only_if_asked():
    def kinds(*options):
        printed = command("manifests", "--service-account", "shop:backend", *options).stdout
        return [each["kind"] for each in yaml.safe_load_all(printed)]

    plain = ["Namespace", "Role", "RoleBinding", "NetworkPolicy"]
    assert kinds() == plain
    assert kinds("--warm", "2") == [*plain, "SandboxTemplate", "SandboxWarmPool"]


@pytest.mark.parametrize(
    ("account", "cause"), [("backend", "namespace first"), ("agent-microvm:app", "off the network")]
)
def test_a_wrong_service_account_prints_no_manifests(account, cause):
    done = command("manifests", "--service-account", account)
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in " ".join(done.stderr.split())


@pytest.mark.slow
def test_skopeo_takes_the_archive(tmp_path):
    done = command("image", "--minimal", tmp_path / "image.tar")
    assert done.stdout == f"localhost:5000/team/sandbox:{tag_of(Image.minimal())}\n"
    copy = ["copy", "--quiet", f"oci-archive:{tmp_path}/image.tar", f"dir:{tmp_path}/copy"]
    subprocess.run(["skopeo", "--insecure-policy", *copy], check=True)
    (layer,) = json.loads((tmp_path / "copy/manifest.json").read_text())["layers"]
    with tarfile.open(tmp_path / "copy" / layer["digest"].removeprefix("sha256:")) as files:
        assert {member.uid for member in files} == {0}
        assert files.getmember("./usr/sbin/sandbox-attach").mode == 0o755


def test_an_image_can_be_named_in_the_applications_code(tmp_path, monkeypatch):
    (tmp_path / "shop.py").write_text(
        "from agent_sandbox import Image\nIMAGE = Image(preload=['json'])\nNAME = 'x'"
    )
    monkeypatch.chdir(tmp_path)
    options = ["manifests", "--service-account=shop:backend", "--warm=1", "--from-python"]
    assert f":{tag_of(Image(preload=['json']))}\n" in command(*options, "shop:IMAGE").stdout
    for wrong in (["shop:NAME"], ["shop:ABSENT"], ["absent:IMAGE"], ["shop:IMAGE", "--minimal"]):
        done = command(*options, *wrong)
        assert (done.returncode, done.stdout) == (1, "")
        assert "--from-python" in done.stderr and "Traceback" not in done.stderr
