"""The kinds of object that the backend uses, and the permissions that it needs on them."""

from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

GUEST_LABEL = "agent-microvm/guest"
OWNER_LABEL = "agent-microvm/owner"


@dataclass(frozen=True)
class Resource:
    group: str
    version: str
    plural: str
    verbs: tuple[str, ...]

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    def path(self, namespace: str, name: str | None = None) -> str:
        root = "apis" if self.group else "api"
        collection = f"/{root}/{self.api_version}/namespaces/{namespace}/{self.plural}"
        return collection if name is None else f"{collection}/{name}"


_EXTENSIONS = "extensions.agents.x-k8s.io"
PODS = Resource("", "v1", "pods", ("create", "get", "list", "delete", "deletecollection"))
# A WebSocket is a GET, and from Kubernetes 1.35 on it needs `create` as well.
EXEC = Resource("", "v1", "pods/exec", ("get", "create"))
EVENTS = Resource("", "v1", "events", ("list",))
NETWORK_POLICIES = Resource("networking.k8s.io", "v1", "networkpolicies", ("list",))
WARM_POOLS = Resource(_EXTENSIONS, "v1beta1", "sandboxwarmpools", ("get",))
CLAIMS = Resource(
    _EXTENSIONS,
    "v1beta1",
    "sandboxclaims",
    ("create", "get", "patch", "delete", "deletecollection"),
)
SANDBOXES = Resource("agents.x-k8s.io", "v1beta1", "sandboxes", ("get",))

FOR_PODS = (PODS, EXEC, EVENTS, NETWORK_POLICIES)
FOR_WARM_POOLS = (WARM_POOLS, CLAIMS, SANDBOXES)
