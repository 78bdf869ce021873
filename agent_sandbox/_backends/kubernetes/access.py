"""Asks the cluster what it is, and whether this process may do all that the backend needs."""

import asyncio
import re

from agent_sandbox._backends.kubernetes.api import Api, ApiError, shared_api
from agent_sandbox._backends.kubernetes.confinement import APPLY_MANIFESTS
from agent_sandbox._backends.kubernetes.resources import (
    FOR_PODS,
    FOR_WARM_POOLS,
    WARM_POOLS,
    Resource,
)
from agent_sandbox._backends.kubernetes.settings import Settings
from agent_sandbox._backends.kubernetes.starting import explain
from agent_sandbox._errors import BackendUnavailableError

# From this release on, sidecars and the size of a volume in memory cannot be turned off.
_MIN_VERSION = (1, 33)
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


async def check_cluster(settings: Settings) -> tuple[str, bool]:
    """Return the server's version, and whether it has Agent Sandbox's warm pools."""
    api = shared_api(settings.kubeconfig, settings.context)
    try:
        version = (await api.request("GET", "/version"))["gitVersion"]
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _MIN_VERSION:
            oldest = ".".join(map(str, _MIN_VERSION))
            raise BackendUnavailableError(f"the cluster is {version}. Upgrade it to {oldest}.")
        has_warm_pools = await serves_warm_pools(settings)
        needed = FOR_PODS + FOR_WARM_POOLS if has_warm_pools else FOR_PODS
        await _require_permissions(api, settings.namespace, needed)
    except ApiError as error:
        raise explain(error) from None
    return version, has_warm_pools


async def serves_warm_pools(settings: Settings) -> bool:
    api = shared_api(settings.kubeconfig, settings.context)
    try:
        return await api.find(f"/apis/{WARM_POOLS.api_version}") is not None
    except ApiError as error:
        raise explain(error) from None


async def _require_permissions(api: Api, namespace: str, resources: tuple[Resource, ...]) -> None:
    needs = [(verb, resource) for resource in resources for verb in resource.verbs]
    answers = await asyncio.gather(*(_is_allowed(api, namespace, *need) for need in needs))
    missing = [
        f"{verb} {resource.plural}"
        for (verb, resource), is_allowed in zip(needs, answers, strict=True)
        if not is_allowed
    ]
    if missing:
        raise BackendUnavailableError(
            f"its credentials lack these permissions in the namespace {namespace}: "
            f"{', '.join(missing)}. {APPLY_MANIFESTS}"
        )


async def _is_allowed(api: Api, namespace: str, verb: str, resource: Resource) -> bool:
    plural, _, subresource = resource.plural.partition("/")
    attributes = {
        "namespace": namespace,
        "verb": verb,
        "group": resource.group,
        "resource": plural,
        "subresource": subresource,
    }
    review = await api.request("POST", _REVIEWS, {"spec": {"resourceAttributes": attributes}})
    return bool(review["status"]["allowed"])
