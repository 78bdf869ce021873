"""The variables that set the backend up."""

import os
import re
from dataclasses import dataclass
from typing import Self

from agent_sandbox import _settings
from agent_sandbox._errors import BackendUnavailableError, InvalidArgumentError

IMAGE_VARIABLE = "AGENT_SANDBOX_KUBERNETES_IMAGE"
NAMESPACE_VARIABLE = "AGENT_SANDBOX_KUBERNETES_NAMESPACE"
RUNTIME_CLASS_VARIABLE = "AGENT_SANDBOX_KUBERNETES_RUNTIME_CLASS"
CONTEXT_VARIABLE = "AGENT_SANDBOX_KUBERNETES_CONTEXT"
WAIT_VARIABLE = "AGENT_SANDBOX_KUBERNETES_WAIT_SECONDS"
LEASE_VARIABLE = "AGENT_SANDBOX_KUBERNETES_LEASE_SECONDS"
VARIABLES = (
    IMAGE_VARIABLE,
    NAMESPACE_VARIABLE,
    RUNTIME_CLASS_VARIABLE,
    CONTEXT_VARIABLE,
    WAIT_VARIABLE,
    LEASE_VARIABLE,
    "KUBECONFIG",
)
NAME = r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?"
_REPOSITORY = r"([A-Za-z0-9.-]+(:\d+)?/)?[a-z0-9][a-z0-9._-]*(/[a-z0-9][a-z0-9._-]*)*"
# A shorter lease could end between two heartbeats.
_MIN_LEASE_SECONDS = 15


@dataclass(frozen=True)
class Settings:
    repository: str
    namespace: str
    runtime_class: str | None
    context: str | None
    kubeconfig: str | None
    wait_seconds: float
    """How long a pod may take to be scheduled, pulled and started."""
    lease_seconds: float
    """How long a pod and its application may be out of touch."""

    @classmethod
    def from_environment(cls) -> Self:
        example = "'registry.example.com/team/sandbox'"
        repository = _matching(IMAGE_VARIABLE, _REPOSITORY, f"a name with no tag, like {example}")
        if repository is None:
            raise BackendUnavailableError(
                f"{IMAGE_VARIABLE} is not set. Set it to a repository that the cluster can pull "
                f"from, like {example}."
            )
        lease_seconds = _settings.seconds(LEASE_VARIABLE, 120)
        if lease_seconds < _MIN_LEASE_SECONDS:
            raise InvalidArgumentError(f"{LEASE_VARIABLE} must be at least {_MIN_LEASE_SECONDS}.")
        return cls(
            repository=repository,
            namespace=_matching(NAMESPACE_VARIABLE, NAME, "a namespace's name") or "agent-microvm",
            runtime_class=_matching(RUNTIME_CLASS_VARIABLE, NAME, "a runtime class's name"),
            context=os.environ.get(CONTEXT_VARIABLE) or None,
            kubeconfig=_kubeconfig(),
            wait_seconds=_settings.seconds(WAIT_VARIABLE, 300),
            lease_seconds=lease_seconds,
        )


def _kubeconfig() -> str | None:
    """The paths are made absolute, since the clean-up after a kill runs in another folder."""
    paths = filter(None, os.environ.get("KUBECONFIG", "").split(os.pathsep))
    return os.pathsep.join(os.path.abspath(os.path.expanduser(path)) for path in paths) or None


def _matching(variable: str, pattern: str, wanted: str) -> str | None:
    value = os.environ.get(variable) or None
    if value is not None and not re.fullmatch(pattern, value, re.ASCII):
        raise InvalidArgumentError(f"{variable} is {value!r}. Set it to {wanted}.")
    return value
