"""What a cluster needs before it can run sandboxes."""

from agent_sandbox._backends.kubernetes.pod_spec import PodSpec
from agent_sandbox._backends.kubernetes.resources import (
    FOR_PODS,
    FOR_WARM_POOLS,
    GUEST_LABEL,
    NETWORK_POLICIES,
    WARM_POOLS,
    Json,
)

_NAME = "agent-microvm"
_RBAC = "rbac.authorization.k8s.io"


def manifests(spec: PodSpec, account_namespace: str, account: str, warm: int) -> list[Json]:
    """`account` is the application's service account. With no `warm` pods there is no pool."""
    namespace = spec.settings.namespace

    def make(api_version: str, kind: str, name: str, **fields: object) -> Json:
        metadata = {"name": name, "namespace": namespace}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}

    # Whoever may create pods here may create only unprivileged ones.
    restricted = {"name": namespace, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    rules = [
        {"apiGroups": [each.group], "resources": [each.plural], "verbs": list(each.verbs)}
        for each in FOR_PODS + FOR_WARM_POOLS
    ]
    role = {"apiGroup": _RBAC, "kind": "Role", "name": _NAME}
    subject = {"kind": "ServiceAccount", "namespace": account_namespace, "name": account}
    deny_all = {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}
    objects = [
        {
            "apiVersion": "v1",
            "kind": "Namespace",
            "metadata": restricted,
        },
        make(f"{_RBAC}/v1", "Role", _NAME, rules=rules),
        make(
            f"{_RBAC}/v1",
            "RoleBinding",
            f"{account_namespace}.{account}",
            roleRef=role,
            subjects=[subject],
        ),
        make(NETWORK_POLICIES.api_version, "NetworkPolicy", _NAME, spec=deny_all),
    ]
    if warm:
        template = {
            # The controller's own policy would allow the internet.
            "networkPolicyManagement": "Unmanaged",
            "podTemplate": {"metadata": {"labels": {GUEST_LABEL: "true"}}, "spec": spec.as_json()},
        }
        pool = {"replicas": warm, "sandboxTemplateRef": {"name": spec.pool_name}}
        objects += [
            make(WARM_POOLS.api_version, "SandboxTemplate", spec.pool_name, spec=template),
            make(WARM_POOLS.api_version, "SandboxWarmPool", spec.pool_name, spec=pool),
        ]
    return objects
