"""Checks that a pod is as confined as it was asked to be. A webhook or a template can change it."""

from collections.abc import Iterator, Mapping
from decimal import Decimal

from kubernetes.utils import parse_quantity

from agent_sandbox._backends.kubernetes.pod_spec import GUEST
from agent_sandbox._backends.kubernetes.resources import Json
from agent_sandbox._errors import BackendUnavailableError

_SHARING = ("hostNetwork", "hostPID", "hostIPC", "shareProcessNamespace")
_SAME_IN_POD = ("runtimeClassName", "automountServiceAccountToken", "restartPolicy")
_SAME_IN_CONTAINER = (
    "restartPolicy",
    "args",
    "lifecycle",
    "volumeMounts",
    "terminationMessagePath",
)
_SAME_IN_SECURITY_CONTEXT = (
    "privileged",
    "procMount",
    "runAsNonRoot",
    "allowPrivilegeEscalation",
    "readOnlyRootFilesystem",
    "capabilities",
    "seccompProfile",
)
_FURTHER_NETWORKS = "k8s.v1.cni.cncf.io/networks"
APPLY_MANIFESTS = "Apply what `agent-sandbox kubernetes manifests` prints."


def require_confinement(actual: Json, wanted: Json) -> None:
    """Both are the `spec` of a pod."""
    differences = ", ".join(_differences(actual, wanted))
    if differences:
        raise BackendUnavailableError(
            f"its pod differs from the one that was asked for, in {differences}. Exempt the "
            "namespace from the webhook that changes pods, or restore the warm pool's template."
        )


def require_one_network(annotations: Mapping[str, str]) -> None:
    """Network policies do not cover the further networks that Multus attaches."""
    if _FURTHER_NETWORKS in annotations:
        raise BackendUnavailableError(
            f"the annotation {_FURTHER_NETWORKS} gives its pod a network of its own. Remove it."
        )


def require_no_traffic(policies: list[Json], labels: Mapping[str, str]) -> None:
    """Network policies add up, so one that allows something undoes one that denies all."""
    denied = set()
    for policy in policies:
        spec = policy["spec"]
        if not _selects(spec.get("podSelector", {}), labels):
            continue
        for direction in spec["policyTypes"]:
            if spec.get(direction.lower()):
                raise BackendUnavailableError(
                    f"the network policy {policy['metadata']['name']!r} gives its pod a network of "
                    "its own. Remove that policy, or give sandboxes a namespace to themselves."
                )
            denied.add(direction)
    if denied != {"Ingress", "Egress"}:
        raise BackendUnavailableError(
            f"no network policy denies all traffic to and from its pod. {APPLY_MANIFESTS}"
        )


def _differences(actual: Json, wanted: Json) -> Iterator[str]:
    yield from (name for name in _SHARING if actual.get(name))
    yield from _differing(actual, wanted, _SAME_IN_POD)
    if _volumes(actual) != _volumes(wanted):
        yield "volumes"
    containers = _containers(actual)
    if containers.keys() != _containers(wanted).keys():
        yield "containers"
        return
    for name, ours in _containers(wanted).items():
        theirs = containers[name]
        fields = list(_differing(theirs, ours, _SAME_IN_CONTAINER))
        context = theirs.get("securityContext", {})
        fields += _differing(context, ours["securityContext"], _SAME_IN_SECURITY_CONTEXT)
        if _limits(theirs) != _limits(ours):
            fields.append("limits")
        if _is_given_a_secret(theirs):
            fields.append("env")
        if name == GUEST and theirs.get("command") != ours["command"]:
            fields.append("command")
        yield from (f"the {name} container's {field}" for field in fields)


def _is_given_a_secret(container: Json) -> bool:
    sources = [variable.get("valueFrom", {}) for variable in container.get("env", [])]
    return "envFrom" in container or any("secretKeyRef" in source for source in sources)


def _differing(actual: Json, wanted: Json, fields: tuple[str, ...]) -> Iterator[str]:
    return (field for field in fields if actual.get(field) != wanted.get(field))


def _containers(spec: Json) -> dict[str, Json]:
    kinds = ("initContainers", "containers", "ephemeralContainers")
    return {each["name"]: each for kind in kinds for each in spec.get(kind, [])}


def _limits(container: Json) -> list[Decimal]:
    limits = container.get("resources", {}).get("limits", {})
    return [_amount(limits.get(name)) for name in ("cpu", "memory")]


def _volumes(spec: Json) -> dict[str, object]:
    sizes: dict[str, object] = {}
    for volume in spec.get("volumes", []):
        folder = volume.get("emptyDir")
        if folder is None:
            sizes[volume["name"]] = None
        else:
            sizes[volume["name"]] = (folder.get("medium"), _amount(folder.get("sizeLimit")))
    return sizes


def _amount(quantity: str | None) -> Decimal:
    """The server rewrites quantities, such as 1024Mi to 1Gi."""
    return Decimal(parse_quantity(quantity or "0"))  # type: ignore[no-untyped-call]


def _selects(selector: Json, labels: Mapping[str, str]) -> bool:
    has_labels = selector.get("matchLabels", {}).items() <= labels.items()
    return has_labels and all(_holds(each, labels) for each in selector.get("matchExpressions", []))


def _holds(expression: Json, labels: Mapping[str, str]) -> bool:
    value = labels.get(expression["key"])
    is_listed = value in expression.get("values", [])
    outcomes = {
        "In": is_listed,
        "NotIn": not is_listed,
        "Exists": value is not None,
        "DoesNotExist": value is None,
    }
    return outcomes[expression["operator"]]
