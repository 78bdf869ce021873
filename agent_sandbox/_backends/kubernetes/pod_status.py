"""Reads from a pod's status whether it runs, why it waits, and why it has ended."""

from collections.abc import Iterator
from datetime import datetime

from agent_sandbox._backends.kubernetes.pod_spec import LINK
from agent_sandbox._backends.kubernetes.resources import Json
from agent_sandbox._supervisor.client import Exit

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_MAX_MESSAGE_LENGTH = 500


def is_running(pod: Json) -> bool:
    return any(each["name"] == LINK and "running" in each["state"] for each in _containers(pod))


def pull_failure(pod: Json) -> str | None:
    for waiting in _states(pod, "waiting"):
        if waiting.get("reason") in _PULL_FAILURES:
            return _described(waiting)
    return None


def why_pending(pod: Json) -> str:
    for condition in pod["status"].get("conditions", []):
        if condition["type"] == "PodScheduled" and condition["status"] != "True":
            return f"no node takes it ({_described(condition)})"
    if "nodeName" not in pod["spec"]:
        return "no scheduler has looked at it"
    states = ", ".join(dict.fromkeys(map(_described, _states(pod, "waiting"))))
    return f"its node has not started it ({states or 'the node has reported nothing'})"


def ending(pod: Json | None) -> Exit | None:
    """How the pod has ended, or None if it has not. A missing pod has."""
    if pod is None:
        return Exit(reason="its pod was evicted or deleted")
    status = pod["status"]
    terminated = list(_states(pod, "terminated"))
    if any(each.get("reason") == "OOMKilled" for each in terminated):
        return Exit(out_of_memory=True)
    for condition in status.get("conditions", []):
        if condition["type"] == "DisruptionTarget" and condition["status"] == "True":
            return Exit(reason=f"its pod was evicted ({_described(condition)})")
    if "deletionTimestamp" in pod["metadata"]:
        return Exit(reason="its pod was deleted")
    if status.get("phase") == "Failed" and "reason" in status:
        return Exit(reason=f"its node ended its pod ({_described(status)})")
    if terminated or status.get("phase") in ("Failed", "Succeeded"):
        # A guest may have written these messages, so they are a log and no part of the reason.
        log = "\n".join(each.get("message", "") for each in terminated)
        return Exit(reason="its pod ended", log=log)
    return None


def ended_at(pod: Json) -> datetime | None:
    times = [each["finishedAt"] for each in _states(pod, "terminated") if each.get("finishedAt")]
    return max(map(datetime.fromisoformat, times), default=None)


def _containers(pod: Json) -> list[Json]:
    status = pod["status"]
    return [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]


def _states(pod: Json, kind: str) -> Iterator[Json]:
    for container in _containers(pod):
        for state in (container.get("state", {}), container.get("lastState", {})):
            if kind in state:
                yield state[kind]


def _described(state: Json) -> str:
    parts = (state.get("reason"), state.get("message"))
    return ": ".join(part for part in parts if part)[:_MAX_MESSAGE_LENGTH]
