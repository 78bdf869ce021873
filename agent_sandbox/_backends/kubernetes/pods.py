"""Gets a pod for a guest, by making one or by claiming one from a warm pool, and removes it."""

import asyncio
import os
from abc import ABC, abstractmethod
from contextlib import suppress
from datetime import timedelta

from agent_sandbox._backends.kubernetes.api import Api, ApiError
from agent_sandbox._backends.kubernetes.pod_spec import PodSpec
from agent_sandbox._backends.kubernetes.resources import (
    CLAIMS,
    GUEST_LABEL,
    OWNER_LABEL,
    PODS,
    SANDBOXES,
    WARM_POOLS,
    Json,
    Resource,
)

WAIT_ANNOTATION = "agent-microvm/wait-seconds"
_POD_NAME_ANNOTATION = "agents.x-k8s.io/pod-name"
_RENEWALS_PER_LEASE = 4
_CREATE_PAUSES = (0.1, 0.5, 2.0)


class Pod(ABC):
    resource: Resource
    """The kind of object that is created, and whose deletion removes the pod."""

    def __init__(self, api: Api, spec: PodSpec) -> None:
        self.api = api
        self.spec = spec
        self.settings = spec.settings
        self.name = ""
        """The pod's name. It is empty until a claim has been given a pod."""
        self.why_missing = "its pod was not made"
        self._object_name = f"sandbox-{os.urandom(8).hex()}"
        self._uid: str | None = None

    @property
    def path(self) -> str:
        return self.resource.path(self.settings.namespace, self._object_name)

    async def create(self, owner: str) -> None:
        body = self._body()
        body["apiVersion"] = self.resource.api_version
        metadata = body.setdefault("metadata", {})
        metadata["name"] = self._object_name
        metadata["labels"] = {GUEST_LABEL: "true", OWNER_LABEL: owner}
        collection = self.resource.path(self.settings.namespace)
        # Creations conflict over a quota's count, and an answer may be lost.
        for pause in (*_CREATE_PAUSES, None):
            try:
                await self.api.request("POST", collection, body)
                return
            except ApiError as error:
                if error.reason == "AlreadyExists":
                    return
                if pause is None or not error.is_transient:
                    raise
            await asyncio.sleep(pause)

    @property
    def has_existed(self) -> bool:
        return self._uid is not None

    async def read(self) -> Json | None:
        """None if there is no pod. Another that has taken its name does not count."""
        self.name = self.name or await self._find_name()
        if not self.name:
            return None
        pod = await self.api.find(PODS.path(self.settings.namespace, self.name))
        if pod is None:
            return None
        self._uid = self._uid or pod["metadata"]["uid"]
        return pod if pod["metadata"]["uid"] == self._uid else None

    async def delete(self, *, force: bool) -> None:
        """`force` is for a node that may never confirm that the pod has ended."""
        await self._delete(self.path)
        if force and self.name:
            await self._delete(PODS.path(self.settings.namespace, self.name), gracePeriodSeconds=0)

    async def keep_alive(self) -> None:  # noqa: B027
        """Runs until it is cancelled, where the cluster must hear that the pod is still wanted."""

    async def _delete(self, path: str, **query: int) -> None:
        try:
            await self.api.request("DELETE", path, None, **query)
        except ApiError as error:
            if error.status != 404:
                raise

    @abstractmethod
    def _body(self) -> Json: ...

    @abstractmethod
    async def _find_name(self) -> str: ...


class PlainPod(Pod):
    resource = PODS

    def _body(self) -> Json:
        return {
            "kind": "Pod",
            "metadata": {"annotations": {WAIT_ANNOTATION: f"{self.settings.wait_seconds:g}"}},
            "spec": self.spec.as_json(unclaimed_seconds=self.settings.lease_seconds),
        }

    async def _find_name(self) -> str:
        return self._object_name


class ClaimedPod(Pod):
    resource = CLAIMS

    async def keep_alive(self) -> None:
        while True:
            await asyncio.sleep(self.settings.lease_seconds / _RENEWALS_PER_LEASE)
            with suppress(ApiError):
                await self.api.request(
                    "PATCH", self.path, {"spec": {"lifecycle": self._lifecycle()}}
                )

    def _body(self) -> Json:
        spec = {"warmPoolRef": {"name": self.spec.pool_name}, "lifecycle": self._lifecycle()}
        return {"kind": "SandboxClaim", "spec": spec}

    def _lifecycle(self) -> Json:
        """The claim must outlast an outage that starts just before a renewal."""
        lease = timedelta(seconds=self.settings.lease_seconds)
        end = self.api.now() + lease + 2 * lease / _RENEWALS_PER_LEASE
        return {"shutdownPolicy": "Delete", "shutdownTime": f"{end:%Y-%m-%dT%H:%M:%SZ}"}

    async def _find_name(self) -> str:
        status = (await self.api.request("GET", self.path)).get("status", {})
        messages = "; ".join(each.get("message", "") for each in status.get("conditions", []))
        self.why_missing = f"its claim has no pod ({messages or 'no controller has answered'})"
        name: str = status.get("sandbox", {}).get("name", "")
        if not name:
            return ""
        sandbox = await self.api.find(SANDBOXES.path(self.settings.namespace, name))
        if sandbox is None:
            return ""
        return str(sandbox["metadata"].get("annotations", {}).get(_POD_NAME_ANNOTATION, name))


async def choose_pod(api: Api, spec: PodSpec, *, may_claim: bool) -> Pod:
    """Claim if a warm pool has pods of this very kind."""
    if may_claim and await api.find(WARM_POOLS.path(spec.settings.namespace, spec.pool_name)):
        return ClaimedPod(api, spec)
    return PlainPod(api, spec)
