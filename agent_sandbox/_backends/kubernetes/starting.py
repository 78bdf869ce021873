"""Waits for a pod to run, and says in the user's terms why it does not."""

import asyncio

from agent_sandbox._backends.base import MachineFailed
from agent_sandbox._backends.kubernetes import pod_status
from agent_sandbox._backends.kubernetes.api import ApiError
from agent_sandbox._backends.kubernetes.confinement import APPLY_MANIFESTS
from agent_sandbox._backends.kubernetes.pods import Pod
from agent_sandbox._backends.kubernetes.resources import EVENTS, Json
from agent_sandbox._backends.kubernetes.settings import (
    CONTEXT_VARIABLE,
    RUNTIME_CLASS_VARIABLE,
    WAIT_VARIABLE,
)
from agent_sandbox._errors import BackendUnavailableError

_FIRST_PAUSE_SECONDS = 0.02
_MAX_PAUSE_SECONDS = 0.5
_MAX_WARNING_LENGTH = 500


async def wait_until_running(pod: Pod) -> Json:
    """Polling needs no `watch` permission, and goes on by itself after the server has restarted."""
    wait_seconds = pod.settings.wait_seconds
    loop = asyncio.get_running_loop()
    give_up_at = loop.time() + wait_seconds
    pause = _FIRST_PAUSE_SECONDS
    while True:
        try:
            found = await pod.read()
        except ApiError as error:
            if not error.is_transient:
                raise
            obstacle = str(error)
        else:
            if _runs(pod, found):
                assert found is not None
                return found
            obstacle = pod.why_missing if found is None else pod_status.why_pending(found)
        if loop.time() > give_up_at:
            raise BackendUnavailableError(
                f"its pod was still pending after {wait_seconds:g} s, because {obstacle}."
                f"{await _latest_warning(pod)} If the cluster is only slow, raise {WAIT_VARIABLE}."
            )
        await asyncio.sleep(pause)
        pause = min(1.3 * pause, _MAX_PAUSE_SECONDS)


async def _latest_warning(pod: Pod) -> str:
    """Only the events tell of some faults, such as a runtime that the node does not have."""
    selector = f"type=Warning,involvedObject.kind=Pod,involvedObject.name={pod.name}"
    try:
        events = await pod.api.request(
            "GET", EVENTS.path(pod.settings.namespace), fieldSelector=selector
        )
    except ApiError:
        return ""
    if not events["items"]:
        return ""
    latest = max(events["items"], key=lambda event: event["metadata"]["creationTimestamp"])
    return f" The cluster warns: {latest.get('message', '')[:_MAX_WARNING_LENGTH]!r}."


def _runs(pod: Pod, found: Json | None) -> bool:
    """Raises if it never will."""
    if found is None and not pod.has_existed:
        return False
    if ended := pod_status.ending(found):
        cause = "it ran out of memory" if ended.out_of_memory else ended.reason
        raise MachineFailed(f"{cause}: {ended.log[-1000:]!r}" if ended.log.strip() else cause)
    assert found is not None
    if failure := pod_status.pull_failure(found):
        raise BackendUnavailableError(
            f"the cluster cannot pull {pod.spec.reference} ({failure}). Write the image with "
            "`agent-sandbox kubernetes image`, and push it. Each Image and each release of "
            "agent-microvm has its own tag."
        )
    return pod_status.is_running(found)


def explain(error: ApiError) -> BackendUnavailableError:
    message = str(error).rstrip(".")
    if error.status == 403 and "quota" in message:
        remedy = "Raise the namespace's quota, close other sandboxes, or lower memory_mb."
    elif "RuntimeClass" in message:
        remedy = f"Set {RUNTIME_CLASS_VARIABLE} to one that `kubectl get runtimeclass` lists."
    elif error.status == 401:
        remedy = f"Log in to the cluster, and check KUBECONFIG and {CONTEXT_VARIABLE}."
    elif error.status in (403, 404):
        remedy = APPLY_MANIFESTS
    else:
        remedy = "Check that `kubectl` works with the same credentials."
    subject = "" if error.status in (None, 401) else "the cluster refused: "
    return BackendUnavailableError(f"{subject}{message}. {remedy}")
