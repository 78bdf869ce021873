"""The connection to a cluster, and what its nodes have. These functions block."""

import atexit
import logging
import os
import threading
from collections.abc import Mapping
from typing import Any

import ray

from agent_sandbox import _settings
from agent_sandbox._backends.base import Resources
from agent_sandbox._bridge import after_fork
from agent_sandbox._errors import BackendUnavailableError
from agent_sandbox._policy import MIB

_WAIT_VARIABLE = "AGENT_SANDBOX_RAY_WAIT"
_DEFAULT_WAIT_SECONDS = 120
_connecting = threading.Lock()
_inherited = False


def _disown_connection() -> None:
    """At a forked child's exit, Ray would end the connection that is also its parent's."""
    global _connecting, _inherited
    _connecting = threading.Lock()
    _inherited = ray.is_initialized()
    if _inherited:
        atexit.unregister(ray.shutdown)


after_fork(_disown_connection)


def connect() -> None:
    """Use the application's own connection, or else a cluster that runs. Never start one."""
    if _inherited:
        raise BackendUnavailableError(
            "its connection does not survive a fork. Start this process by `spawn`."
        )
    with _connecting:
        if ray.is_initialized():
            return
        try:
            ray.init(address="auto", log_to_driver=False, logging_level=logging.WARNING)
        except Exception as error:  # Ray raises whatever its transport did.
            raise BackendUnavailableError(
                f"no cluster can be reached ({str(error).strip()[:500]}). Call `ray.init(...)` "
                "first, set RAY_ADDRESS, or run `ray start --head`."
            ) from None


def nodes() -> dict[str, Mapping[str, Any]]:
    connect()
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}  # type: ignore[no-untyped-call]


def require_a_node(size: Resources, refusals: Mapping[str, str]) -> None:
    """Refuse at once what no node could ever take, unless more nodes are worth waiting for."""
    alive = nodes()
    for name, node in alive.items():
        cpus = node["Resources"].get("CPU", 0)
        memory = node["Resources"].get("memory", 0)
        if name not in refusals and cpus >= size.cpus and memory >= size.memory_mb * MIB:
            return
    if refusals:
        lines = ["every node that is large enough refused."]
        for name, reason in refusals.items():
            address = alive.get(name, {}).get("NodeManagerAddress", "gone")
            lines.append(f"Node {name[:8]} ({address}): {reason}")
        raise BackendUnavailableError("\n".join(lines))
    if not os.environ.get(_WAIT_VARIABLE):
        raise BackendUnavailableError(
            f"no node has {_describe(size)}. Lower the policy's, or add a larger node; if the "
            f"cluster scales up by itself, set {_WAIT_VARIABLE} to the seconds that may take."
        )


def wait_seconds() -> float:
    return _settings.seconds(_WAIT_VARIABLE, _DEFAULT_WAIT_SECONDS)


def no_capacity_error(size: Resources, seconds: float) -> BackendUnavailableError:
    return BackendUnavailableError(
        f"no node had {_describe(size)} free within {seconds:g} s. Close other sandboxes, add a "
        f"node, or raise {_WAIT_VARIABLE}."
    )


def _describe(size: Resources) -> str:
    return f"{size.cpus} CPU and {size.memory_mb} MiB"
