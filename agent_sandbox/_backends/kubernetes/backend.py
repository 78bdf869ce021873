"""The Kubernetes backend. Its client is slow to import, so that happens on a worker thread."""

from importlib.util import find_spec

from agent_sandbox._backends.base import Backend, Launcher
from agent_sandbox._backends.capabilities import (
    LIMITS,
    UNPRIVILEGED_REASONS,
    Capabilities,
    Capability,
)
from agent_sandbox._backends.kubernetes.settings import RUNTIME_CLASS_VARIABLE, VARIABLES, Settings
from agent_sandbox._bridge import run
from agent_sandbox._errors import BackendUnavailableError
from agent_sandbox._images.image import Image
from agent_sandbox._policy import Isolation, is_strong_enough


class Kubernetes(Backend):
    name = "kubernetes"
    title = "Kubernetes"
    isolation = None
    capabilities = Capabilities.of(*LIMITS, Capability.SHARED_DISK, reasons=UNPRIVILEGED_REASONS)
    variables = VARIABLES

    def check_host(self) -> None:
        require_extra()
        Settings.from_environment()

    def provision(self) -> str:
        self.check_host()
        from agent_sandbox._backends.kubernetes.access import check_cluster

        settings = Settings.from_environment()
        version, has_warm_pools = run(check_cluster(settings))
        agent_sandbox = "with" if has_warm_pools else "without"
        return f"{version}, {agent_sandbox} Agent Sandbox, in the namespace {settings.namespace}"

    def prepare(self, image: Image, min_isolation: Isolation | None = None) -> Launcher:
        from agent_sandbox._backends.kubernetes.access import serves_warm_pools
        from agent_sandbox._backends.kubernetes.images import tag_of
        from agent_sandbox._backends.kubernetes.machine import PodLauncher

        settings = Settings.from_environment()
        if settings.runtime_class is None and not is_strong_enough("shared-kernel", min_isolation):
            raise BackendUnavailableError(
                "a pod without a runtime class shares its node's kernel, and the policy's "
                f"min_isolation is {min_isolation!r}. Name a class in {RUNTIME_CLASS_VARIABLE}."
            )
        return PodLauncher(settings, tag_of(image), may_claim=run(serves_warm_pools(settings)))


def require_extra() -> None:
    if find_spec("kubernetes") is None:
        raise BackendUnavailableError(
            "its client is not installed. Install agent-microvm with its `kubernetes` extra."
        )


BACKEND = Kubernetes()
