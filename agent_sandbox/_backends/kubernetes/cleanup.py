"""Removes what a process leaves in the cluster: its own pods when it ends, and any abandoned ones.

As a program, it deletes the pods and claims of one owner, for the supervisor.
"""

import asyncio
import os
import sys
import time
from contextlib import suppress
from datetime import datetime

from agent_sandbox._backends.kubernetes import pod_status
from agent_sandbox._backends.kubernetes.api import Api, ApiError
from agent_sandbox._backends.kubernetes.pods import WAIT_ANNOTATION
from agent_sandbox._backends.kubernetes.resources import CLAIMS, OWNER_LABEL, PODS, Json
from agent_sandbox._backends.kubernetes.settings import Settings
from agent_sandbox._bridge import after_fork, in_background
from agent_sandbox._supervisor.client import supervisor

_SWEEP_SECONDS = 60
_KEEP_ENDED_SECONDS = 20


class Owner:
    """This process's pods in one namespace. While it has any, the supervisor can remove them."""

    def __init__(self, api: Api, settings: Settings) -> None:
        self.id = os.urandom(8).hex()
        self._api = api
        self._settings = settings
        self._count = 0
        self._next_sweep_at = 0.0

    def add_pod(self) -> None:
        self._count += 1
        if self._count == 1:
            settings = self._settings
            cluster = (settings.kubeconfig or "", settings.context or "", settings.namespace)
            command = [sys.executable, "-P", "-m", __name__, *cluster, self.id]
            supervisor().add_cleanup_command(self.id, command)
        if time.monotonic() >= self._next_sweep_at:
            self._next_sweep_at = time.monotonic() + _SWEEP_SECONDS
            in_background(sweep(self._api, self._settings.namespace))

    def remove_pod(self) -> None:
        self._count -= 1
        if not self._count:
            supervisor().remove_cleanup_command(self.id)


_owners: dict[Settings, Owner] = {}
after_fork(_owners.clear)


def owner_for(api: Api, settings: Settings) -> Owner:
    if settings not in _owners:
        _owners[settings] = Owner(api, settings)
    return _owners[settings]


async def sweep(api: Api, namespace: str) -> None:
    """Delete plain pods that have ended or never started. Nothing else in a cluster does that."""
    with suppress(ApiError):
        selectors = {"labelSelector": OWNER_LABEL, "fieldSelector": "status.phase!=Running"}
        found = await api.request("GET", PODS.path(namespace), None, **selectors)
        for pod in found["items"]:
            if _is_abandoned(pod, api.now()):
                with suppress(ApiError):
                    await api.request("DELETE", PODS.path(namespace, pod["metadata"]["name"]))


def _is_abandoned(pod: Json, now: datetime) -> bool:
    """A living owner gives up on a pod by the end of its wait, and soon reads why one has ended."""
    metadata = pod["metadata"]
    if ended_at := pod_status.ended_at(pod):
        return (now - ended_at).total_seconds() > _KEEP_ENDED_SECONDS
    age = now - datetime.fromisoformat(metadata["creationTimestamp"])
    wait_seconds = float(metadata.get("annotations", {}).get(WAIT_ANNOTATION, "inf"))
    return age.total_seconds() > wait_seconds


async def _remove_all(kubeconfig: str, context: str, namespace: str, owner: str) -> None:
    api = Api(kubeconfig or None, context or None)
    for resource in (CLAIMS, PODS):
        with suppress(ApiError):
            await api.request(
                "DELETE", resource.path(namespace), labelSelector=f"{OWNER_LABEL}={owner}"
            )
    await api.close()


if __name__ == "__main__":
    asyncio.run(_remove_all(*sys.argv[1:]))
