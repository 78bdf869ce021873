"""The pod that a guest runs in, for a plain pod and for a warm pool's template alike."""

import math
import secrets
from dataclasses import dataclass

from agent_sandbox._backends.base import Resources
from agent_sandbox._backends.kubernetes.images import CLOSED_FOLDER
from agent_sandbox._backends.kubernetes.resources import Json
from agent_sandbox._backends.kubernetes.settings import Settings
from agent_sandbox._cache.cache import digest
from agent_sandbox._images.runtime import INIT

GUEST = "guest"
LINK = "link"
# The guest program ends a process at memory_mb. It needs this much room to be in time.
MEMORY_MARGIN_MB = 128
_LINK_MEMORY_MB = 96
_LINK_USER = 65532
# Without its last slash, gVisor's shim would replace /dev/shm by a folder of no set size.
_WRITABLE = {"workspace": "/workspace", "outputs": "/outputs", "tmp": "/tmp", "shm": "/dev/shm/"}
_USER_IDS = range(1 << 20, 1 << 30)
_NODE_FAULTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")


@dataclass(frozen=True)
class PodSpec:
    settings: Settings
    tag: str
    resources: Resources

    @property
    def reference(self) -> str:
        return f"{self.settings.repository}:{self.tag}"

    @property
    def pool_name(self) -> str:
        """The name of the warm pool whose pods are of this kind."""
        resources = self.resources
        sizes = (resources.cpus, resources.memory_mb, resources.disk_mb)
        return f"agent-microvm-{digest(self.reference, self.settings.runtime_class, sizes)[:12]}"

    def as_json(self, unclaimed_seconds: float = math.inf) -> Json:
        """The pod ends if no host has attached `unclaimed_seconds` after it is ready."""
        spec: Json = {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "hostname": "sandbox",
            "dnsPolicy": "None",
            "dnsConfig": {
                "nameservers": ["127.0.0.1"],
                "options": [{"name": "timeout", "value": "30"}, {"name": "attempts", "value": "1"}],
            },
            # The guest program listens on ports 53, 80 and 443 of the pod's loopback.
            "securityContext": {
                "sysctls": [{"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}]
            },
            "tolerations": [self._toleration(fault) for fault in _NODE_FAULTS],
            # The guest is a sidecar, which the kubelet kills when the link ends.
            "initContainers": [self._guest()],
            "containers": [self._link(unclaimed_seconds)],
            "volumes": [
                _in_memory("files", self.resources.disk_mb),
                _in_memory("run", self.resources.run_mb),
                _in_memory("link", 1),
                {"name": "inputs", "emptyDir": {}},
            ],
        }
        if self.settings.runtime_class is not None:
            spec["runtimeClassName"] = self.settings.runtime_class
        return spec

    def _guest(self) -> Json:
        cpus = self.resources.cpus
        memory_mb = self.resources.memory_mb
        mounts: list[Json] = [
            {"name": "files", "mountPath": path, "subPath": name}
            for name, path in _WRITABLE.items()
        ]
        mounts.append({"name": "run", "mountPath": "/run"})
        mounts.append({"name": "inputs", "mountPath": "/inputs", "readOnly": True})
        return {
            "name": GUEST,
            "restartPolicy": "Always",
            "command": [INIT, "pod", f"cpus={cpus}", f"memory_mb={memory_mb}"],
            "resources": _resources(cpus, memory_mb + MEMORY_MARGIN_MB),
            "volumeMounts": mounts,
            # A shared kernel counts processes by user, across all the pods of a node.
            **self._confined_as(secrets.choice(_USER_IDS)),
        }

    def _link(self, unclaimed_seconds: float) -> Json:
        node_address = {"fieldRef": {"fieldPath": "status.hostIP"}}
        return {
            "name": LINK,
            "command": [INIT, "link", f"unclaimed_seconds={unclaimed_seconds:g}"],
            "env": [{"name": "NODE_ADDRESS", "valueFrom": node_address}],
            "resources": _resources(1, _LINK_MEMORY_MB),
            "volumeMounts": [
                {"name": "link", "mountPath": "/run"},
                {"name": "inputs", "mountPath": "/inputs"},
            ],
            **self._confined_as(_LINK_USER),
        }

    def _confined_as(self, user_id: int) -> Json:
        return {
            "image": self.reference,
            "terminationMessagePath": f"{CLOSED_FOLDER}/termination-log",
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": {
                "runAsUser": user_id,
                "runAsGroup": user_id,
                "runAsNonRoot": True,
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        }

    def _toleration(self, fault: str) -> Json:
        seconds = math.ceil(self.settings.lease_seconds)
        return {
            "key": fault,
            "operator": "Exists",
            "effect": "NoExecute",
            "tolerationSeconds": seconds,
        }


def _resources(cpus: int, memory_mb: int) -> Json:
    """A sandbox is idle most of the time, so it reserves its memory but little of a processor."""
    memory = f"{memory_mb}Mi"
    return {
        "requests": {"cpu": "25m", "memory": memory},
        "limits": {"cpu": str(cpus), "memory": memory},
    }


def _in_memory(name: str, megabytes: int) -> Json:
    return {"name": name, "emptyDir": {"medium": "Memory", "sizeLimit": f"{megabytes}Mi"}}
